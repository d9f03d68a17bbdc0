"""Imported and exported models compute the same results in longship and in transformers."""

import numpy as np
import pytest
from comparison import assert_tensors_close, compute_tensor_errors, count_ranks
from harness import (
    ROOT,
    make_random_documents,
    make_validation_settings,
    run_longship,
    write_tokens,
)
from hf_files import EXPERTS, SIZES, assert_same_bits, export_model, make_import_job, read_weights

pytestmark = pytest.mark.peer

TOLERANCE = 1e-4
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.8, "high_freq_factor": 3.0, **ROPE_SCALING}
YARN = {"rope_type": "yarn", **ROPE_SCALING}
SLIDING = {"use_sliding_window": True, "sliding_window": 7}

# The type, its config's keys, its RoPE, and the mesh.
CASES = {
    "llama": ("llama", {"tie_word_embeddings": True}, {}, {"tp": 2, "pp": 2}),
    "mistral": ("mistral", {"sliding_window": 7}, {}, {"cp": 2}),
    "qwen2": ("qwen2", {**SLIDING, "max_window_layers": 0}, {}, {"tp": 2, "dp": 2}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}, {}, {"cp": 2, "tp": 2}),
    "mixtral": ("mixtral", {}, {}, {"dp": 2, "ep": 2}),
    "qwen3_moe": ("qwen3_moe", {**SLIDING, "mlp_only_layers": [0]}, {}, {"cp": 2, "ep": 2}),
    "linear": ("llama", {}, {"rope_type": "linear", "factor": 2.5}, {"dp": 2}),
    "llama3": ("llama", {}, LLAMA3, {"cp": 2}),
    "yarn": ("qwen2", {}, YARN, {"cp": 2}),
    "yarn-tuned": (
        "qwen3_moe",
        {"norm_topk_prob": True},
        YARN
        | {"beta_fast": 3, "beta_slow": 0.5, "truncate": False, "mscale": 2, "mscale_all_dim": 0.7},
        {"pp": 2},
    ),
}


@pytest.fixture(autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


def load_model(directory):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        directory, dtype="float32", output_loading_info=True
    )
    assert not any(report.values()), report
    # transformers would otherwise freeze the padding token's embedding.
    model.get_input_embeddings().padding_idx = None
    return model


def make_model(model_type, keys, rope):
    """No hyperparameter has its default, and norms and biases differ from their initial values."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    rope = {"rope_type": "default", "rope_theta": 300.0, **rope}
    keys = {**SIZES, **EXPERTS.get(model_type, {}), "rms_norm_eps": 0.003, **keys}
    config = AutoConfig.for_model(
        model_type, rope_parameters=rope, max_position_embeddings=128, **keys
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.25)
    return model


def compute_token_losses(model, document):
    import torch

    ids = torch.as_tensor(document)
    logits = model(ids[None, :-1], use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")


def compute_mean_loss(model, documents):
    target_count = sum(len(document) - 1 for document in documents)
    return sum(compute_token_losses(model, document).sum() for document in documents) / target_count


def assert_near(label, actual, expected, tolerance=TOLERANCE):
    error = np.abs(np.subtract(actual, expected)).max()
    print(f"{label}: off by {error:.1e}")
    assert error <= tolerance, label


@pytest.mark.parametrize("case", CASES)
def test_import_train_and_export_match_transformers(tmp_path, case):
    from reference_pytorch import views

    model_type, keys, rope, mesh = CASES[case]
    model, source = make_model(model_type, keys, rope), tmp_path / "model"
    model.save_pretrained(source, max_shard_size="30KB")
    documents = make_random_documents([49, 9, 21, 40, 2, 30])
    tokens = write_tokens(tmp_path / "documents.h5", documents)
    # The four sequences of each step hold the entire dataset, with no document split.
    data = {
        "data.train": tokens,
        **make_validation_settings(tokens),
        "data.seq_len": 48,
        "train.rows": 4,
    }
    settings = {f"parallel.{axis}": degree for axis, degree in mesh.items()}
    settings |= {**data, "model.moe.aux_weight": 0, "run.dump_gradients": True}
    ranks = count_ranks(settings)

    frozen_job = make_import_job(tmp_path / "still", source, settings)
    frozen_job.train(ranks=ranks)
    loss = compute_mean_loss(model, documents)
    loss.backward()
    assert_near("loss", frozen_job.read_metrics()[0]["loss"], loss.item())
    gradients = views(model, gradients=True)
    errors = compute_tensor_errors(frozen_job.read_gradients(), gradients)
    print(f"gradients: off by {max(errors.values()):.1e}")
    assert_tensors_close(frozen_job.read_gradients(), gradients, TOLERANCE)
    assert_same_bits(read_weights(export_model(frozen_job)), read_weights(source))

    job = make_import_job(tmp_path, source, {**settings, "optimizer.lr": 0.01, "train.steps": 3})
    job.train(ranks=ranks)
    trained = compute_mean_loss(load_model(export_model(job, "--shard-gb", 3e-5)), documents).item()
    assert trained < loss.item() - 0.1
    assert_near("export", job.evaluate(ranks=ranks)["loss"], trained)


def test_import_reads_fused_experts(tmp_path):
    from reference_pytorch import views

    model = make_model("mixtral", {}, {})
    model.save_pretrained(tmp_path / "model", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in read_weights(tmp_path / "model"))
    job = make_import_job(tmp_path, tmp_path / "model")
    job.train()
    assert_same_bits(job.read_tensors(), views(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"model.rope.scaling": "yarn", "model.tie_embeddings": True},
        {"model.rope.scaling": "llama3", "model.rope.high_freq_factor": 2, "model.window": 9},
    ],
)
def test_exported_model_matches_at_every_position(job, settings):
    non_default_keys = {"norm_eps": 0.01, "head_dim": 14, "init_std": 0.25, "rope.theta": 70}
    non_default_keys |= {"rope.factor": 3, "rope.original_length": 16}
    job.train({**settings, **{f"model.{key}": value for key, value in non_default_keys.items()}})
    [document] = make_random_documents([33])
    actual = []
    for target in range(1, len(document)):
        mask = [np.arange(len(document)) == target]
        tokens = write_tokens(job.directory / "one.h5", [document], mask)
        actual.append(job.evaluate(make_validation_settings(tokens))["loss"])
    assert_near(
        "each position",
        actual,
        compute_token_losses(load_model(export_model(job)), document).tolist(),
    )


@pytest.fixture(scope="module")
def smol_sequences():
    """English from this project's manual, in documents that fill a row of 128 exactly."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    text = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
    return np.reshape(AutoTokenizer.from_pretrained(SMOL)(text[:20_000]).input_ids[:1290], (10, -1))


def make_smol_job(directory, rows, settings):
    tokens = write_tokens(directory / "rows.h5", list(rows), tokenizer=SMOL, vocab_size=49152)
    data = {"data.seq_len": 128, "data.shuffle": False, "train.rows": 1, "run.timeout": 600}
    return make_import_job(directory, SMOL, {**data, **settings}), tokens


def test_smollm2_evaluation_matches_transformers(tmp_path, smol_sequences):
    import torch

    documents = [smol_sequences[0], smol_sequences[1][:90], smol_sequences[2][:30]]
    job, tokens = make_smol_job(tmp_path, documents, {})
    with torch.no_grad():
        expected = compute_mean_loss(load_model(SMOL), documents).item()
    for cp in (1, 2):
        actual = job.evaluate({"data.valid": tokens, "parallel.cp": cp}, ranks=cp)["loss"]
        assert_near(f"loss {expected:.4f} at cp {cp}", actual, expected)


def test_smollm2_fine_tuning_and_export_match_pytorch(tmp_path, smol_sequences):
    import torch
    from transformers import AutoTokenizer

    adam = {"optimizer.lr": 1e-4, "optimizer.schedule": "constant", "optimizer.weight_decay": 0}
    job, tokens = make_smol_job(tmp_path, smol_sequences, {**adam, "train.steps": 10})
    job.train({"data.train": tokens, "data.packing": "split"}, timeout=1200)

    model, expected = load_model(SMOL), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0, fused=True)
    for row in smol_sequences:
        optimizer.zero_grad()
        loss = compute_mean_loss(model, [row])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
    assert_near("ten steps", [step["loss"] for step in job.read_metrics()], expected, 1e-3)

    directory = tmp_path / "export"
    run_longship("export", job.run, directory, "--dtype", "fp32")
    with torch.no_grad():
        losses = [
            compute_mean_loss(candidate, smol_sequences[:1]).item()
            for candidate in (load_model(directory), model)
        ]
    assert_near("the export", *losses, 1e-3)
    chat = [{"role": "user", "content": "Ahoy"}]
    ids = [
        AutoTokenizer.from_pretrained(name).apply_chat_template(chat) for name in (directory, SMOL)
    ]
    assert ids[0] == ids[1]
