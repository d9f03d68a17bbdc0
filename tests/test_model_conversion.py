"""Settings whose meaning depends on the model that a run starts from: RoPE scaling and routers."""

import re
import warnings

import numpy as np
import pytest
import yaml
from harness import Job, make_random_documents, run_longship, write_tokens
from hf_files import (
    export_model,
    make_import_job,
    make_random_model,
    read_config,
    read_weights,
    write_model,
)

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
SCALED_ROPES = {
    "llama3": LLAMA3 | {"original_max_position_embeddings": 8},
    "yarn": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 8},
    "linear": {"rope_type": "linear", "factor": 16},
}
TOP_1 = {"model.moe.experts": 4, "model.moe.top_k": 1, "model.moe.aux_weight": 0}
ROUTER_WARNING = "only the balancing loss trains the router"


def read_stored_model(job):
    return yaml.safe_load((job.run / "config.yaml").read_text())["model"]


def start_from_model(directory, model_type="llama", **keys):
    return make_import_job(
        directory, write_model(directory / "model", *make_random_model(model_type, **keys))
    )


@pytest.mark.parametrize("old", SCALED_ROPES)
@pytest.mark.parametrize("new", SCALED_ROPES)
def test_extension_of_a_scaled_model_is_rejected_with_the_keys_to_set(tmp_path, old, new):
    job = start_from_model(tmp_path, rope_scaling=SCALED_ROPES[old], max_position_embeddings=128)
    job.settings |= {"model.rope.scaling": new, "model.rope.factor": 4}
    factor, key, length = re.search(r"factor=(\d+) and (\S+)=(\d+);", job.expect_error()).groups()
    assert (factor, length) == ("64", "512" if new == "linear" else "8")
    job.train({"model.rope.factor": 64, key: int(length)})
    assert read_stored_model(job)["max_length"] == (128 if new == "llama3" else 512)


def test_yarn_context_is_exported_and_not_shortened_by_a_later_stage(tmp_path):
    first = start_from_model(tmp_path, max_position_embeddings=16)
    yarn = {"model.rope": {"scaling": "yarn", "factor": 4}}
    first.train(yarn)
    assert "--max-length" not in run_longship("export", first.run, tmp_path / "export").stderr
    assert read_config(tmp_path / "export")["max_position_embeddings"] == 64

    second = make_import_job(tmp_path / "second", first.run)
    assert "model.rope.factor=8 and" in second.expect_error({"model.rope.factor": 2})
    assert "model.rope.factor=16 and" in second.expect_error({**yarn, "data.seq_len": 256})
    second.train(yarn)


def test_top_1_router_has_a_gradient_by_default(job):
    assert job.train({**TOP_1, "run.dump_gradients": True}).stderr == ""
    assert np.abs(job.read_gradients()["model.layers.0.mlp.gate.weight"]).max() > 1e-7


def test_top_1_default_applies_to_a_dense_shape(tmp_path):
    model = write_model(tmp_path / "model", *make_random_model())
    job = make_import_job(tmp_path, model / "config.json", TOP_1)
    job.train()
    assert read_stored_model(job)["moe"]["renormalize"] is False


def test_top_1_keeps_an_imported_or_stored_renormalize_and_warns(tmp_path):
    imported = start_from_model(tmp_path, "mixtral", num_experts_per_tok=1)
    assert ROUTER_WARNING in imported.train().stderr
    assert read_stored_model(imported)["moe"]["renormalize"] is True

    job = Job(tmp_path / "resumed", TOP_1)
    assert ROUTER_WARNING in job.train({"model.moe.renormalize": True, "run.stop_at": 1}).stderr
    job.train()
    assert read_stored_model(job)["moe"]["renormalize"] is True


@pytest.mark.sanitize
@pytest.mark.parametrize("settings", [{}, {"model.window": 5, "model.moe.dense_layers": 1}])
def test_top_1_export_is_imported_with_the_same_loss(job, settings):
    job.train({**TOP_1, **settings})
    directory = export_model(job, "--shard-gb", 1e-5)
    assert read_config(directory)["model_type"] == "qwen2_moe"
    valid = {
        "data.valid": write_tokens(job.directory / "valid.h5", make_random_documents([30], seed=1))
    }
    assert job.evaluate(valid, "--checkpoint", directory)["loss"] == job.evaluate(valid)["loss"]


def test_import_rejects_a_shared_expert_that_is_not_zero(job):
    job.train(TOP_1)
    directory = export_model(job)
    name, tensors = "model.layers.1.mlp.shared_expert.down_proj.weight", read_weights(directory)
    write_model(directory, read_config(directory), tensors | {name: tensors[name] + 1})
    assert name in make_import_job(job.directory / "stage", directory).expect_error()


@pytest.mark.parametrize(("model_type", "top_k"), [("mixtral", 2), ("qwen3_moe", 3)])
def test_balancing_coefficient_is_converted_on_import_and_export(tmp_path, model_type, top_k):
    job = start_from_model(tmp_path, model_type, router_aux_loss_coef=0.02)
    job.train()
    assert read_stored_model(job)["moe"]["aux_weight"] == pytest.approx(0.02 * top_k)
    assert read_config(export_model(job))["router_aux_loss_coef"] == pytest.approx(0.02)


@pytest.mark.peer
@pytest.mark.parametrize("settings", [{}, {"model.window": 5, "model.moe.dense_layers": 1}])
def test_top_1_export_equals_transformers(job, settings):
    from test_transformers import assert_near, compute_mean_loss, load_model

    job.train({**TOP_1, **settings, "model.init_std": 0.3})
    documents = make_random_documents([30], seed=1)
    loss = job.evaluate({"data.valid": write_tokens(job.directory / "valid.h5", documents)})["loss"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = load_model(export_model(job))
    assert_near("loss", loss, compute_mean_loss(model, documents).item())


@pytest.mark.peer
@pytest.mark.parametrize(("layer_count", "tolerance"), [(1, 1e-5), (4, 0.3)])
def test_weighted_balancing_loss_equals_transformers(tmp_path, layer_count, tolerance):
    """transformers pools the layers' statistics, so only one layer's loss is exactly the same."""
    import torch
    from test_transformers import load_model

    keys = {"num_hidden_layers": layer_count, "router_aux_loss_coef": 0.02}
    job = start_from_model(tmp_path, "qwen3_moe", **keys)
    document = make_random_documents([33])[0]
    job.train({"data.train": write_tokens(tmp_path / "a.h5", [document]), "train.rows": 1})
    actual = job.read_metrics()[0]["aux_loss"] * read_stored_model(job)["moe"]["aux_weight"]
    output = load_model(tmp_path / "model")(
        torch.tensor(document[None, :-1]), output_router_logits=True
    )
    assert actual == pytest.approx(0.02 * output.aux_loss.item(), rel=tolerance)
