"""longship export."""

import json
import shutil

import numpy as np
import pytest
from harness import (
    Job,
    expect_input_error,
    make_random_documents,
    make_validation_settings,
    run_longship,
    write_tokens,
)
from hf_files import (
    assert_same_bits,
    export_model,
    make_import_job,
    make_random_model,
    read_config,
    read_weights,
    write_model,
    write_tokenizer,
)
from stored import make_fault_injection_env, snapshot_directory

HEAD = "lm_head.weight"
ROPE_SCALING = {"factor": 4, "original_length": 16}


@pytest.fixture(scope="module")
def trained_job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("trained"))
    job.train()
    return job


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.sanitize
def test_sharded_export_equals_checkpoint_and_indexes_every_tensor(trained_job, tmp_path):
    run_longship("export", trained_job.run, tmp_path / "a/b", "--shard-gb", "0.00002")
    tensors = trained_job.read_tensors()
    assert_same_bits(read_weights(tmp_path / "a/b"), tensors)
    index = json.loads((tmp_path / "a/b/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(values.nbytes for values in tensors.values())
    assert index["weight_map"].keys() == tensors.keys()
    shards = sorted(set(index["weight_map"].values()))
    assert len(shards) > 2 and shards == [
        n for n in list_file_names(tmp_path / "a/b") if "-of-" in n
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"model_type": "llama", "eos_token_id": None, "max_position_embeddings": 32}),
        ({"model.window": 5}, {"model_type": "mistral", "sliding_window": 5}),
        ({"model.dim": 30, "model.head_dim": 8}, {"model_type": "mistral", "sliding_window": None}),
        ({"model.qkv_bias": True}, {"model_type": "qwen2", "use_sliding_window": False}),
        ({"model.qk_norm": True, "model.window": 5}, {"max_window_layers": 0}),
        ({"model.moe.experts": 2, "model.moe.ffn_dim": 8}, {"intermediate_size": 8}),
        ({"model.moe.experts": 2, "model.qk_norm": True}, {"model_type": "qwen3_moe"}),
        (
            {"model.rope.theta": 0.1 + 2.2, "model.rope.scaling": "linear", "model.rope.factor": 3},
            {
                "rope_theta": 0.1 + 2.2,
                "rope_scaling": {"rope_type": "linear", "factor": 3},
                "rope_parameters": {"rope_type": "linear", "factor": 3, "rope_theta": 0.1 + 2.2},
            },
        ),
        (
            {"model.rope": {"scaling": "llama3", "high_freq_factor": 2, **ROPE_SCALING}},
            {"model_type": "llama"},
        ),
        (
            {
                "model.rope": {
                    "scaling": "yarn",
                    "attention_factor": 2,
                    "truncate": False,
                    **ROPE_SCALING,
                }
            },
            {"model_type": "llama"},
        ),
    ],
)
def test_export_selects_equivalent_model_type(job, settings, expected):
    valid = make_validation_settings(job.directory / "tokens.h5")
    job.train(settings | valid)
    directory = export_model(job)
    assert expected.items() <= read_config(directory).items()
    import_job = make_import_job(job.directory / "again", directory, valid)
    assert import_job.evaluate()["loss"] == job.read_metrics()[-1]["valid_loss"]


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"model.qkv_bias": True, "model.qk_norm": True}, "both model.qkv_bias and model.qk_norm"),
        ({"model.moe.experts": 2, "model.moe.shared": 1}, "shared experts"),
        ({"model.moe.experts": 2, "model.moe.score": "sigmoid"}, "sigmoid router"),
        ({"model.moe.experts": 2, "model.moe.bias_rate": 0.1}, "a bias in its router"),
        ({"model.moe.experts": 2, "model.moe.renormalize": False}, "needs model.qk_norm"),
    ],
)
def test_unexportable_model_warns_in_training_and_fails_export(job, settings, expected_text):
    assert expected_text in job.train(settings).stderr
    assert expected_text in expect_input_error("export", job.run, job.directory / "export")


@pytest.mark.sanitize
def test_imported_assets_survive_warm_starts(tmp_path):
    config, tensors = make_random_model("mistral", sliding_window=None, eos_token_id=[3, 4])
    model = write_tokenizer(write_model(tmp_path / "model", config, tensors))
    (model / "generation_config.json").write_text('{"top_k": 7}')
    (model / "tokenizer.model").write_bytes(bytes(range(256)) * 5000)
    asset_contents = {
        n: (model / n).read_bytes() for n in list_file_names(model) if n.startswith(("tok", "gen"))
    }
    first = make_import_job(tmp_path / "first", model)
    first.train()
    shutil.rmtree(model)
    second = make_import_job(tmp_path / "second", first.run, {"model.max_length": 200_000})
    second.train()
    shutil.rmtree(first.run)

    directory = export_model(second)
    assert {name: (directory / name).read_bytes() for name in asset_contents} == asset_contents
    expected = {"model_type": "mistral", "eos_token_id": [3, 4], "max_position_embeddings": 200_000}
    assert expected.items() <= read_config(directory).items()

    other_tokenizer = write_tokenizer(tmp_path / "other", ("a", "b", "c"))
    export_model(second, "--force", "--tokenizer", other_tokenizer)
    assert (directory / "tokenizer.json").read_text() == (
        other_tokenizer / "tokenizer.json"
    ).read_text()
    assert not (directory / "tokenizer.model").exists()
    assert "no tokenizer was found" in expect_input_error(
        "export", second.run, "x", "--tokenizer", tmp_path
    )


def test_export_includes_tokenizer_named_by_data(job):
    tokenizer = write_tokenizer(job.directory / "tokenizer")
    (tokenizer / "config.json").write_text('{"eos_token_id": 1, "hidden_size": 9}')
    data = write_tokens(
        job.directory / "a.h5", make_random_documents([50]), tokenizer=str(tokenizer)
    )
    job.train({"data.train": data, "model.vocab": 67})
    directory = export_model(job)
    assert (directory / "tokenizer.json").exists()
    assert {"eos_token_id": 1, "hidden_size": 32}.items() <= read_config(directory).items()


def test_renamed_tokenizer_json_is_exported_without_siblings(trained_job, tmp_path):
    renamed = (write_tokenizer(tmp_path / "t") / "tokenizer.json").rename(tmp_path / "t/mine.json")
    run_longship("export", trained_job.run, tmp_path / "export", "--tokenizer", renamed)
    assert list_file_names(tmp_path / "export") == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_export_rejects_tokenizer_larger_than_vocab(trained_job, tmp_path):
    large_tokenizer = write_tokenizer(tmp_path / "large", [str(token_id) for token_id in range(68)])
    message = expect_input_error(
        "export", trained_job.run, tmp_path / "export", "--tokenizer", large_tokenizer
    )
    assert "has 68 ids, and the model only 67" in message


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("limit", "expected_limit"), [(8, 32), ("3.1e1", 32), (32, 32), (10**30, 10**30)]
)
def test_export_raises_model_max_length_and_preserves_other_bytes(
    trained_job, tmp_path, limit, expected_limit
):
    text = """{"model_max_length" :\t%s , "z": "model_max_length", "huge": 1%s,
        "template": "é \\"model_max_length\\": 5 {", "inner": [{"model_max_length": 7}]}"""
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    (tokenizer / "tokenizer_config.json").write_text(text % (limit, "0" * 30))
    result = run_longship("export", trained_job.run, tmp_path / "export", "--tokenizer", tokenizer)
    assert "a context of 32 tokens" in result.stdout
    assert result.stderr == ""
    assert (tmp_path / "export/tokenizer_config.json").read_text() == text % (
        expected_limit,
        "0" * 30,
    )


def test_llama3_context_below_scaled_length_does_not_warn(job):
    job.train({"model.rope": {"scaling": "llama3", **ROPE_SCALING}})
    assert "--max-length" not in run_longship("export", job.run, job.directory / "export").stderr


def test_max_length_flag_extends_context_to_rope_length(job):
    job.train({"model.rope": {"scaling": "yarn", **ROPE_SCALING}})
    tokenizer = write_tokenizer(job.directory / "tokenizer")
    (tokenizer / "tokenizer_config.json").write_text('{"model_max_length": 16}')
    directory = job.directory / "export"
    arguments = ("export", job.run, directory, "--force", "--tokenizer", tokenizer)
    assert "--max-length 64" in run_longship(*arguments).stderr
    assert read_config(directory)["max_position_embeddings"] == 32
    assert "--max-length 64" in run_longship(*arguments, "--max-length", 65).stderr
    assert run_longship(*arguments, "--max-length", 64).stderr == ""
    assert read_config(directory)["max_position_embeddings"] == 64
    assert (directory / "tokenizer_config.json").read_text() == '{"model_max_length": 64}'
    assert "from 1 up" in expect_input_error(*arguments, "--max-length", 0)
    assert "at most 2147483647" in expect_input_error(*arguments, "--max-length", 2**31)


def test_byte_level_model_survives_round_trip(job):
    (job.directory / "book.txt").write_text("Call me Ishmael.")
    job.train({"data.train": job.directory / "book.txt"})
    directory = job.directory / "export"
    assert "the model reads bytes" in run_longship("export", job.run, directory).stderr
    assert {"bos_token_id": 256, "eos_token_id": 257}.items() <= read_config(directory).items()
    import_job = make_import_job(job.directory / "again", directory)
    import_job.train()
    run_longship("sample", import_job.run, "--tokens", 1)


@pytest.mark.parametrize("tp", [2, 4])
def test_export_omits_tp_vocab_padding(tmp_path, tp):
    job = Job(tmp_path, {"model.vocab": 257, "parallel.tp": tp, "train.steps": 1})
    job.train(ranks=tp)
    directory = export_model(job)
    weights = read_weights(directory)
    assert len(weights["lm_head.weight"]) == len(weights["model.embed_tokens.weight"]) == 257
    assert read_config(directory)["vocab_size"] == 257


def train_with_lm_head(tmp_path, values):
    """Returns a trained job and its LM head, which is `values` padded with zeros."""
    config, tensors = make_random_model(vocab_size=6400)
    tensors[HEAD] = np.zeros_like(tensors[HEAD])
    tensors[HEAD].flat[: len(values)] = values
    job = make_import_job(tmp_path, write_model(tmp_path / "model", config, tensors))
    job.train()
    return job, tensors[HEAD]


def test_fp16_rounding_matches_numpy(tmp_path):
    exact = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, -exact, ties, np.nextafter(ties, 1e9), [65519.9, 1e-30]])
    job, head = train_with_lm_head(tmp_path, values)
    directory = export_model(job, "--dtype", "fp16")
    assert read_weights(directory)[HEAD].tobytes() == head.astype("f2").tobytes()
    import_job = make_import_job(tmp_path / "again", directory)
    import_job.train()
    assert np.array_equal(import_job.read_tensors()[HEAD], head.astype("f2").astype("f4"))


def test_fp16_overflow_is_reported_and_writes_nothing(tmp_path):
    job, _ = train_with_lm_head(tmp_path, [1 + 2**-8, 1 + 3 * 2**-8, -65520])
    before = list_file_names(tmp_path)
    message = expect_input_error("export", job.run, tmp_path / "export", "--dtype", "fp16")
    assert f"{HEAD} holds -65520, which overflows fp16" in message
    assert list_file_names(tmp_path) == before
    assert list(read_weights(export_model(job, "--dtype", "bf16"))[HEAD][0, :2]) == [0x3F80, 0x3F82]


def test_force_replaces_only_model_files(trained_job, tmp_path):
    directory, link_target = tmp_path / "export", tmp_path / "precious"
    run_longship("export", trained_job.run, directory, "--shard-gb", 0)
    link_target.write_text("mine")
    (directory / "README.md").write_text("mine")
    (directory / "config.json").unlink()
    (directory / "config.json").symlink_to(link_target)
    before = snapshot_directory(tmp_path)
    assert "--force" in expect_input_error("export", trained_job.run, directory)
    assert snapshot_directory(tmp_path) == before
    run_longship("export", trained_job.run, directory, "--force")
    assert list_file_names(directory) == ["README.md", "config.json", "model.safetensors"]
    assert link_target.read_text() == "mine"


def test_export_rejects_symlink_or_file_as_output(trained_job, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "target")
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    (tmp_path / "file").write_text("mine")
    before = snapshot_directory(tmp_path)
    for name in ("link", "link/", "dangling", "file"):
        assert "a file or a link" in expect_input_error(
            "export", trained_job.run, f"{tmp_path}/{name}", "--force"
        )
    assert snapshot_directory(tmp_path) == before


def test_crash_leaves_no_partial_directory(trained_job, tmp_path):
    directory = tmp_path / "export"
    for call_index in range(1, 100):
        arguments = ("export", trained_job.run, directory, "--shard-gb", "0.00005")
        result = run_longship(
            *arguments, status=None, env=make_fault_injection_env(path=tmp_path, at=call_index)
        )
        if directory.exists():
            break
        assert result.returncode != 0
    assert call_index > 3 and read_config(directory)
    assert_same_bits(read_weights(directory), trained_job.read_tensors())
    assert list_file_names(tmp_path) == ["export"]


def test_invalid_export_arguments_are_reported(trained_job, tmp_path):
    assert "DIRECTORY is missing" in expect_input_error("export", trained_job.run)
    assert "bf16, fp16 or fp32" in expect_input_error(
        "export", trained_job.run, tmp_path / "a", "--dtype", "int8"
    )
