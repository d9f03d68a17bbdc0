"""Edge cases of routing, load balancing and expert parallelism."""

import numpy as np
import pytest
from comparison import (
    BOUNDS,
    EXPERIMENT,
    assert_equals_one_rank,
    assert_steps_close,
    assert_tensors_close,
)
from harness import EMULATED, LONGSHIP, Job, make_random_documents, write_tokens
from hf_files import make_import_job, make_random_model, write_model

MOE = {"model.moe.experts": 8, "model.moe.ffn_dim": 12, "model.moe.aux_weight": 0.3}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def make_moe_job(directory, settings=None):
    return Job(directory, {**EXPERIMENT, **MOE, **(settings or {})})


@pytest.mark.parametrize(
    ("program", "settings"),
    [
        (LONGSHIP, {}),
        pytest.param(LONGSHIP, {"memory.recompute": "full"}, marks=pytest.mark.sanitize),
        pytest.param(EMULATED, {"run.device": "cuda"}, marks=pytest.mark.emulated),
    ],
)
def test_routing_all_tokens_to_one_rank_does_not_increase_peak_memory(tmp_path, program, settings):
    mesh = {**MOE, "parallel.dp": 2, "parallel.cp": 2, "parallel.ep": 4, **settings}
    job = assert_equals_one_rank(tmp_path, mesh, program, {"FIXED_ROUTING": "first"})
    balanced_job = Job(tmp_path / "even", {**EXPERIMENT, **mesh}, program)
    balanced_job.train(ranks=4)
    assert job.read_metrics()[0]["expert_imbalance"] == 4
    assert job.read_metrics()[0]["peak_bytes"] == balanced_job.read_metrics()[0]["peak_bytes"]
    for name, gradient in job.read_gradients().items():
        if ".experts." in name:
            assert gradient.any() == (int(name.split(".")[5]) < 2), name


def test_padding_is_neither_routed_nor_counted(tmp_path):
    tokens = write_tokens(tmp_path / "eight.h5", make_random_documents([9]), vocab_size=67)
    data = {"data.train": tokens, "data.valid_fraction": 0, "train.rows": 1}
    unpadded, padded = (
        make_moe_job(tmp_path / str(n), {**data, "data.seq_len": n}) for n in (8, 32)
    )
    unpadded.train()
    padded.train()
    assert_steps_close(padded.read_metrics(), unpadded.read_metrics(), BOUNDS["fp32"])
    assert_tensors_close(padded.read_gradients(), unpadded.read_gradients(), BOUNDS["fp32"])


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_zero_router_selects_first_experts_and_counts_load_once(tmp_path, recompute):
    settings = {"model.init_std": 0, "train.steps": 1, "memory.recompute": recompute}
    job = make_moe_job(tmp_path, {**settings, "model.moe.bias_rate": 0.25, "checkpoint.save": True})
    job.train()
    assert job.read_metrics()[0]["expert_imbalance"] == 4
    assert job.read_metrics()[0]["aux_loss"] == pytest.approx(1, rel=1e-6)
    assert job.read_tensors()[BIAS].tolist() == [-0.25] * 2 + [0.25] * 6


def test_aux_loss_is_computed_per_sequence_not_per_shard(tmp_path):
    """Two CP shards favour opposite experts at 0.9, so the sequence's loss is 1.0, not 1.8."""
    sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    config, weights = make_random_model("mixtral", **sizes)
    for name, tensor in weights.items():
        tensor[:] = name.endswith("norm.weight")
    weights["model.embed_tokens.weight"][:2] = [[1], [-1]]
    router = next(tensor for name, tensor in weights.items() if name.endswith(".gate.weight"))
    router[0] = np.log(9) / config["hidden_size"]
    model = write_model(tmp_path / "model", config, weights)

    def compute_aux_loss(name, ids):
        tokens = write_tokens(tmp_path / f"{name}.h5", [np.array(ids)], vocab_size=67)
        data_settings = {"data.train": tokens, "data.seq_len": 16, "train.rows": 1}
        job = make_import_job(tmp_path / name, model, data_settings)
        job.train({"parallel.cp": 2, "parallel.cp_layout": "contiguous"}, ranks=2)
        return job.read_metrics()[0]["aux_loss"]

    assert compute_aux_loss("opposite", [0] * 8 + [1] * 9) == pytest.approx(1, rel=1e-5)
    assert compute_aux_loss("alike", [0] * 17) == pytest.approx(1.8, rel=1e-5)


def test_router_bias_reduces_imbalance(tmp_path):
    settings = {"train.steps": 60, "optimizer.lr": 0, "model.init_std": 0.3, "train.rows": 10}
    settings["data.valid_fraction"] = 0
    imbalance = []
    for rate in (0, 0.01):
        job = make_moe_job(tmp_path / str(rate), {**settings, "model.moe.bias_rate": rate})
        job.train()
        imbalance.append(np.mean([step["expert_imbalance"] for step in job.read_metrics()[-10:]]))
    assert imbalance[1] - 1 < (imbalance[0] - 1) / 2


def test_ep_4_checkpoint_resumes_exactly_on_ep_4_and_closely_on_ep_1_and_2(tmp_path):
    settings = {"train.steps": 4, "checkpoint.save": True, "model.moe.bias_rate": 0.05}
    uninterrupted = make_moe_job(tmp_path / "unbroken", settings)
    uninterrupted.train({"parallel.ep": 4}, ranks=4)
    for ep in (4, 2, 1):
        job = make_moe_job(tmp_path / str(ep), settings)
        job.train({"parallel.ep": 4, "run.stop_at": 2}, ranks=4)
        job.train({"parallel.ep": ep}, ranks=ep)
        assert_steps_close(job.read_metrics(), uninterrupted.read_metrics(), 0 if ep == 4 else 1e-5)
        for group in ("model", "optimizer/m", "optimizer/v"):
            assert_tensors_close(
                job.read_tensors(group), uninterrupted.read_tensors(group), 0 if ep == 4 else 1e-5
            )
        assert job.read_tensors()[BIAS].any()


@pytest.mark.parametrize(
    ("settings", "ranks", "expected_text"),
    [
        ({"model.moe.top_k": 9}, 1, "top_k (9) must be at most model.moe.experts (8)"),
        ({"model.moe.dense_layers": 2}, 1, "(2) must be less than model.layers (2)"),
        ({"parallel.ep": 2}, 1, "ep=2 does not divide dp=1 x cp=1"),
        ({"parallel.ep": 3}, 3, "8 experts do not split over parallel.ep=3"),
    ],
)
def test_invalid_moe_config_is_rejected(tmp_path, settings, ranks, expected_text):
    assert expected_text in make_moe_job(tmp_path).expect_error(settings, ranks=ranks)


def test_warm_start_rejects_dropping_router_bias(tmp_path):
    first = make_moe_job(tmp_path / "first", {"model.moe.bias_rate": 0.1, "checkpoint.save": True})
    first.train()
    second = make_moe_job(tmp_path / "second", {"model.from": first.run, "model.moe.bias_rate": 0})
    assert "have a bias" in second.expect_error()
