"""Edge cases in partitioning a step across ranks and micro-batches."""

import math

import numpy as np
import pytest
from comparison import (
    EXPERIMENT,
    assert_equals_one_rank,
    assert_steps_close,
    assert_tensors_close,
    compute_tensor_errors,
    count_ranks,
)
from harness import Job, make_random_documents, write_tokens
from meshes import format_case_name, make_mesh
from stored import assert_same_run, read_checkpoint_state


def parametrize_meshes(*cases):
    return pytest.mark.parametrize("case", cases, ids=format_case_name)


def train_job(directory, settings):
    job = Job(directory, {**EXPERIMENT, **settings})
    job.train(ranks=count_ranks(settings))
    return job


def make_unshuffled_settings(directory, documents, seq_len, targets=None):
    """Returns settings that split `documents` into sequences in order. `targets` holds the 0-based
    indices of the (input, target) pairs that count in the loss."""
    mask = None
    if targets is not None:
        is_target = np.isin(np.arange(sum(len(tokens) - 1 for tokens in documents)), targets)
        ends = np.cumsum([len(tokens) - 1 for tokens in documents])
        mask = [np.append(False, part) for part in np.split(is_target, ends[:-1])]
    return {
        "data.train": write_tokens(directory / "rows.h5", documents, mask, vocab_size=67),
        "data.seq_len": seq_len,
        "data.packing": "split",
        "data.shuffle": False,
        "data.valid_fraction": 0,
        "train.rows": 1,
    }


# Each case assigns 8 of 16 pairs to one rank or micro-batch, and the other 8 to another.
TWO_WAY_SPLITS = pytest.mark.parametrize(
    ("seq_len", "split"),
    [
        (16, make_mesh(cp=2, cp_layout="contiguous")),
        (8, {"train.rows": 2, **make_mesh(dp=2)}),
        (8, {"train.rows": 2}),
    ],
    ids=["cp", "dp", "micro-batches"],
)


@TWO_WAY_SPLITS
def test_loss_is_weighted_by_target_count(tmp_path, seq_len, split):
    rows = make_unshuffled_settings(
        tmp_path, make_random_documents([9, 9]), 8, targets=[5, *range(9, 16)]
    )
    one, seven = train_job(tmp_path / "halves", {**rows, "optimizer.lr": 0}).read_metrics()
    assert (one["targets"], seven["targets"]) == (1, 7)
    assert abs(one["loss"] - seven["loss"]) > 0.01
    job = assert_equals_one_rank(tmp_path, {**rows, "data.seq_len": seq_len, **split})
    assert job.read_metrics()[0]["loss"] == pytest.approx(
        (one["loss"] + 7 * seven["loss"]) / 8, 1e-5
    )


@TWO_WAY_SPLITS
def test_rank_without_targets_matches_single_rank(tmp_path, seq_len, split):
    rows = make_unshuffled_settings(
        tmp_path, make_random_documents([9, 9]), seq_len, targets=range(8, 16)
    )
    assert_equals_one_rank(tmp_path, {**rows, **split})


@parametrize_meshes({}, make_mesh(cp=2, pp=2))
def test_step_without_targets_warns_and_skips_update(tmp_path, case):
    rows = make_unshuffled_settings(tmp_path, make_random_documents([9, 9]), 8, targets=range(8))
    job = Job(tmp_path, {**rows, **case, "train.steps": 3, "checkpoint.every": 1})
    assert job.train(ranks=count_ranks(case)).stderr.count("step 2 has no target") == 1
    first, second, third = map(read_checkpoint_state, job.list_checkpoints())
    assert first == second != third
    step = job.read_metrics()[1]
    assert (step["targets"], step["loss"], step["grad_norm"]) == (0, None, None)


@pytest.mark.parametrize(("method", "pairs"), [("ulysses", 12), ("ring", 2), ("allgather", 2)])
def test_rank_with_only_padding_matches_single_rank(tmp_path, method, pairs):
    """Layouts assign only non-padding tokens, so a rank is empty only if pairs < ranks."""
    rows = make_unshuffled_settings(tmp_path, make_random_documents([pairs + 1]), 32)
    assert_equals_one_rank(tmp_path, {**rows, **make_mesh(cp=4, cp_method=method)})


@parametrize_meshes({}, make_mesh(cp=2, cp_layout="zigzag"))
@pytest.mark.parametrize("has_document_mask", [True, False])
def test_document_mask_controls_cross_document_attention(tmp_path, case, has_document_mask):
    """Two sequences differ in their first document, and only the second document has targets."""
    first, other, second = make_random_documents([71, 71, 91])
    rows = make_unshuffled_settings(
        tmp_path, [first, second, other, second], 160, np.r_[70:160, 230:320]
    )
    settings = {**rows, **case, "optimizer.lr": 0, "data.document_mask": has_document_mask}
    before, after = train_job(tmp_path, settings).read_metrics()
    assert (before["loss"] == after["loss"]) == has_document_mask


def test_ring_does_not_accumulate_rounding_error(tmp_path):
    rows = {
        **make_unshuffled_settings(tmp_path, make_random_documents([513]), 512),
        "train.steps": 1,
    }
    exact = train_job(tmp_path / "fp32", rows).read_gradients()
    errors = {}
    for cp in (1, 8):
        settings = {**rows, "train.precision": "bf16", **make_mesh(cp=cp, cp_layout="zigzag")}
        errors[cp] = compute_tensor_errors(
            train_job(tmp_path / f"cp{cp}", settings).read_gradients(), exact
        )
    assert [name for name in exact if not errors[8][name] <= 1.5 * errors[1][name]] == []


def test_bf16_micro_batch_gradients_accumulate_in_fp32(tmp_path):
    """All 512 micro-batches are the same sequence, and division by 512 is exact."""
    row = {**make_unshuffled_settings(tmp_path, make_random_documents([5]), 4), "train.steps": 1}
    row["train.precision"] = "bf16"
    many = train_job(tmp_path / "many", {**row, "train.rows": 512})
    assert_tensors_close(
        many.read_gradients(), train_job(tmp_path / "one", row).read_gradients(), 1e-5
    )


@parametrize_meshes(make_mesh(cp=4, cp_method="ulysses"), make_mesh(tp=4))
def test_fewer_kv_heads_than_ranks_match_single_rank(tmp_path, case):
    assert_equals_one_rank(tmp_path, {"model.heads": 8, "model.kv_heads": 2, **case})


@parametrize_meshes(
    {}, make_mesh(cp=3), make_mesh(tp=2, pp=2, dp=2), make_mesh(cp=4, ulysses_ranks=2)
)
def test_segments_of_3_and_5_tokens_attend_21_pairs(tmp_path, case):
    job = train_job(
        tmp_path, {**make_unshuffled_settings(tmp_path, make_random_documents([4, 6]), 11), **case}
    )
    assert [step["attended_pairs"] for step in job.read_metrics()] == [21, 21]


def test_tied_embeddings_on_two_stages_match_single_rank_with_clipping(tmp_path):
    settings = {"model.tie_embeddings": True, "train.steps": 3, **make_mesh(pp=2, dp=2)}
    job = assert_equals_one_rank(tmp_path, settings)
    assert all(step["grad_norm"] > EXPERIMENT["optimizer.clip"] for step in job.read_metrics())


@parametrize_meshes(make_mesh(tp=2), make_mesh(tp=4))
def test_vocabulary_of_257_is_not_padded_by_tensor_parallelism(tmp_path, case):
    job = train_job(
        tmp_path, {"model.vocab": 257, "model.init_std": 0, "checkpoint.save": True, **case}
    )
    assert job.read_metrics()[0]["loss"] == pytest.approx(math.log(257), 1e-6)
    weights = job.read_tensors()
    assert len(weights["lm_head.weight"]) == len(weights["model.embed_tokens.weight"]) == 257


@pytest.mark.parametrize(("pp", "rows"), [(2, 5), (3, 5), (4, 1), (4, 2), (4, 3), (4, 5)])
def test_uneven_pipeline_matches_single_rank(tmp_path, pp, rows):
    assert_equals_one_rank(tmp_path, {"model.layers": 5, "train.rows": rows, **make_mesh(pp=pp)})


MOE_SETTINGS = {"model.layers": 3, "model.moe.experts": 4, "model.moe.dense_layers": 1}
FIVE_MESHES = [
    make_mesh(tp=4),
    make_mesh(cp=3),
    make_mesh(pp=2, dp=2, ep=2, virtual_stages=2),
    make_mesh(tp=2, cp=2, cp_method="ulysses", shard="optimizer"),
    make_mesh(cp=2, dp=2, replicas=2, cp_method="allgather"),
]


def test_initial_weights_are_mesh_independent_and_distinct(tmp_path):
    frozen = {**MOE_SETTINGS, "optimizer.lr": 0, "train.steps": 1, "checkpoint.save": True}
    weights = train_job(tmp_path / "one", frozen).read_tensors()
    rows = [row[:8].tobytes() for tensor in weights.values() if tensor.ndim == 2 for row in tensor]
    assert len(set(rows)) == len(rows)
    for case in FIVE_MESHES:
        mesh_weights = train_job(
            tmp_path / format_case_name(case), {**frozen, **case}
        ).read_tensors()
        assert mesh_weights.keys() == weights.keys()
        assert [
            name for name in weights if mesh_weights[name].tobytes() != weights[name].tobytes()
        ] == []


@pytest.mark.slow
def test_resume_on_different_meshes_matches_single_rank(tmp_path):
    settings = {**MOE_SETTINGS, "train.steps": 10, "run.valid_every": 2, "checkpoint.save": True}
    reference = train_job(tmp_path / "one", settings)
    job = Job(tmp_path / "moved", reference.settings)
    for i, case in enumerate(FIVE_MESHES):
        job.train({**case, "run.stop_at": 2 * i + 2}, ranks=count_ranks(case))
    assert_steps_close(job.read_metrics(), reference.read_metrics(), 1e-5)
    for group in ("model", "optimizer/m", "optimizer/v"):
        assert_tensors_close(job.read_tensors(group), reference.read_tensors(group), 1e-5)


def test_bf16_resume_with_tp_pp_and_unsharded_weights_is_bit_identical(tmp_path):
    settings = {
        **make_mesh(tp=2, pp=2, dp=2, shard="optimizer"),
        "model.tie_embeddings": True,
        "train.precision": "bf16",
        "train.steps": 4,
        "checkpoint.save": True,
    }
    uninterrupted = train_job(tmp_path / "uninterrupted", settings)
    job = Job(tmp_path / "resumed", uninterrupted.settings)
    for stop_at in (2, None):
        job.train({"run.stop_at": stop_at}, ranks=8)
    assert_same_run(job, uninterrupted)


@pytest.mark.parametrize(
    ("ranks", "settings", "expected_message"),
    [
        (1, make_mesh(cp=2), "1 rank does not fit tp=1 x cp=2 x pp=1"),
        (6, make_mesh(tp=2, cp=2), "6 ranks do not fit tp=2 x cp=2 x pp=1"),
        (2, make_mesh(dp=3), "2 ranks do not fit tp=1 x cp=1 x pp=1 x dp=3"),
        (3, make_mesh(cp=3, ulysses_ranks=2), "ulysses_ranks=2 does not divide cp=3"),
        (3, make_mesh(replicas=2), "replicas=2 does not divide dp=3 x cp=1"),
        (1, make_mesh(virtual_stages=2), "virtual_stages=2 needs pp above 1"),
        (3, make_mesh(cp=3, cp_method="ulysses"), "4 heads do not split evenly"),
        (
            2,
            {"model.heads": 6, "model.kv_heads": 3, **make_mesh(tp=2)},
            "3 KV heads can be neither",
        ),
    ],
)
def test_invalid_mesh_error_suggests_valid_mesh(job, ranks, settings, expected_message):
    settings = {"model.head_dim": 8, **settings}
    message = job.expect_error(settings, ranks=ranks)
    assert expected_message in message
    assert not job.run.exists()
    overrides = message.partition(f"the nearest valid mesh on {ranks} is ")[2].split()
    assert 1 <= len(overrides) <= 2
    job.train(settings, *overrides, ranks=ranks)
    assert len(job.read_metrics()) == 2
