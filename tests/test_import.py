"""model.from with a Hugging Face model directory or config.json."""

import json
import shutil

import numpy as np
import pytest
import yaml
from comparison import count_ranks
from harness import make_random_documents, make_validation_settings, write_tokens
from hf_files import (
    assert_same_bits,
    encode_safetensors,
    export_model,
    make_import_job,
    make_random_model,
    read_weights,
    split_safetensors,
    write_model,
    write_tokenizer,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", *make_random_model())


def read_stored_config(job):
    return yaml.safe_load((job.run / "config.yaml").read_text())


def make_config_only_job(tmp_path, config, settings=None):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    return make_import_job(tmp_path, path, {"checkpoint.save": False, **(settings or {})})


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("model_type", "dtype", "keys", "mesh"),
    [
        ("llama", "BF16", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2}),
        ("mistral", "F16", {}, {}),
        ("qwen2", "F32", {}, {"tp": 4}),
        ("qwen3", "F16", {}, {"cp": 3}),
        ("mixtral", "F32", {}, {"dp": 2, "ep": 2}),
        ("qwen3_moe", "BF16", {"mlp_only_layers": [0]}, {}),
    ],
)
def test_import_export_round_trip_is_bit_identical(tmp_path, model_type, dtype, keys, mesh):
    torch_dtype = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}[dtype]
    config, tensors = make_random_model(model_type, dtype, torch_dtype=torch_dtype, **keys)
    settings = {f"parallel.{axis}": degree for axis, degree in mesh.items()}
    job = make_import_job(
        tmp_path, write_model(tmp_path / "model", config, tensors, shards=3), settings
    )
    assert "warning: this model" not in job.train(ranks=count_ranks(settings)).stderr
    assert_same_bits(read_weights(export_model(job)), tensors)


def test_tensor_larger_than_buffer_survives_round_trip(tmp_path):
    config, tensors = make_random_model(vocab_size=140_000, tie_word_embeddings=True)
    job = make_import_job(
        tmp_path, write_model(tmp_path / "model", config, tensors), {"data.seq_len": 4}
    )
    job.train()
    assert_same_bits(read_weights(export_model(job)), tensors)


def test_import_maps_mixtral_weights_to_gate_down_and_up(tmp_path):
    config, tensors = make_random_model("mixtral")
    job = make_import_job(tmp_path, write_model(tmp_path / "model", config, tensors))
    job.train()
    for hf_name, longship_name in {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
        stored = tensors[f"model.layers.1.block_sparse_moe.experts.2.{hf_name}.weight"]
        assert np.array_equal(
            job.read_tensors()[f"model.layers.1.mlp.experts.2.{longship_name}.weight"], stored
        )


def test_import_reads_fused_experts(tmp_path):
    config, tensors = make_random_model("qwen3_moe")
    fused = {name: values for name, values in tensors.items() if ".experts." not in name}
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([tensors[f"{prefix}.{expert}.{part}_proj.weight"] for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        fused[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        fused[f"{prefix}.down_proj"] = down
    job = make_import_job(
        tmp_path, write_model(tmp_path / "model", config, fused), {"parallel.tp": 2}
    )
    job.train(ranks=2)
    assert_same_bits(job.read_tensors(), tensors)


def test_import_accepts_stored_tied_head_only_if_equal(tmp_path):
    config, tensors = make_random_model(tie_word_embeddings=True)
    head = tensors[EMBEDDING].copy()
    extras = {HEAD: head, "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6, "f4")}
    job = make_import_job(tmp_path, write_model(tmp_path / "model", config, tensors | extras))
    job.train()
    assert_same_bits(job.read_tensors(), tensors)
    head[-1, -1] += 1
    other = make_import_job(
        tmp_path / "other", write_model(tmp_path / "model", config, tensors | extras)
    )
    assert "set tie_word_embeddings to false" in other.expect_error()


def test_import_accepts_tied_head_without_embedding(tmp_path):
    config, tensors = make_random_model(tie_word_embeddings=True)
    stored = {HEAD if name == EMBEDDING else name: values for name, values in tensors.items()}
    job = make_import_job(tmp_path, write_model(tmp_path / "model", config, stored))
    job.train()
    assert_same_bits(job.read_tensors(), tensors)


YARN = {"factor": 4, "original_max_position_embeddings": 8}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}


@pytest.mark.parametrize(
    ("model_type", "keys", "expected"),
    [
        ("llama", {}, {"norm_eps": 1e-6, "max_length": 2048, "rope.theta": 1e4, "window": 0}),
        ("llama", {"num_key_value_heads": None, "head_dim": None}, {"kv_heads": 4, "head_dim": 8}),
        ("mistral", {}, {"window": 4096}),
        ("mistral", {"sliding_window": None}, {"window": 0}),
        ("mixtral", {}, {"norm_eps": 1e-5, "rope.theta": 1e6, "moe.renormalize": True}),
        ("qwen2", {"sliding_window": 9}, {"window": 0, "qkv_bias": True}),
        ("qwen2", SLIDING, {"window": 0}),
        ("qwen3", {**SLIDING, "max_window_layers": 0}, {"window": 9, "qk_norm": True}),
        ("qwen3", {**SLIDING, "layer_types": ["sliding_attention"] * 2}, {"window": 9}),
        ("qwen3_moe", SLIDING, {"window": 9, "moe.renormalize": False, "moe.top_k": 3}),
        (
            "llama",
            {"rope_theta": 77, "rope_scaling": {"type": "yarn", **YARN}},
            {"rope.theta": 77, "rope.scaling": "yarn", "rope.original_length": 8},
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 77}},
            {"rope.theta": 77, "rope.scaling": "linear", "rope.factor": 2.5},
        ),
    ],
)
def test_import_applies_keys_and_defaults_of_model_type(tmp_path, model_type, keys, expected):
    job = make_config_only_job(tmp_path, make_random_model(model_type)[0] | keys)
    job.train()
    for key, value in expected.items():
        section, _, name = key.rpartition(".")
        model = read_stored_config(job)["model"]
        assert model.get(section, model)[name] == value, key


def test_config_json_import_allows_any_override_and_loads_no_weights(tmp_path):
    config = make_random_model()[0] | {"head_dim": None, "rope_scaling": {"type": "yarn", **YARN}}
    job = make_config_only_job(tmp_path, config, {"model.dim": 16, "model.rope.scaling": "none"})
    assert "from new weights" in job.train().stdout
    model = read_stored_config(job)["model"]
    assert (model["dim"], model["head_dim"], model["rope"]["factor"]) == (16, 4, 1)


def test_directory_import_rejects_overrides_that_change_shapes(tmp_path, model):
    job = make_import_job(tmp_path, model)
    assert "model.layers is 2 there and 1 here" in job.expect_error({"model.layers": 1})
    assert "is a Hugging Face model" in job.expect_error({"train.carry": ["optimizer"]})
    extended_context = {
        "model.rope.scaling": "yarn",
        "model.rope.factor": 2,
        "model.max_length": 4096,
    }
    job.train({**extended_context, "model.head_dim": 12})
    assert read_stored_config(job)["model"]["rope"]["original_length"] == 2048


@pytest.mark.parametrize(
    ("model_type", "keys", "expected_text"),
    [
        ("llama", {"model_type": "gemma"}, 'model_type is "gemma"'),
        ("llama", {"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "a language model's head"),
        ("llama", {"hidden_act": "gelu"}, "only activation is silu"),
        ("llama", {"attention_bias": True}, "no bias on attention's output"),
        ("llama", {"mlp_bias": True}, "no biases in the FFN"),
        ("llama", {"attention_dropout": 0.1}, "no dropout"),
        ("llama", {"partial_rotary_factor": 0.5}, "the whole of each head"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type is "dynamic"'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "one RoPE for all layers"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantised"),
        ("llama", {"hidden_size": "32"}, 'hidden_size is "32"'),
        ("llama", {"head_dim": 1024}, "model.head_dim must be"),
        ("qwen2", {**SLIDING, "max_window_layers": 1}, "on all layers or on none"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "or on none"),
        ("mixtral", {"router_jitter_noise": 0.01}, "no jitter"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "dense layers only at the start"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "dense layers only at the start"),
    ],
)
def test_import_rejects_unsupported_features(tmp_path, model_type, keys, expected_text):
    message = make_config_only_job(tmp_path, make_random_model(model_type)[0] | keys).expect_error()
    assert expected_text in message and str(tmp_path / "config.json") in message


def test_import_requires_utf8_config_with_optional_bom(tmp_path, model):
    config, tensors = make_random_model(_name_or_path="modèle", eos_token_id=5)
    text = "\n" + json.dumps(config, indent=1, ensure_ascii=False) + "\n\n"
    job = make_import_job(tmp_path, model)
    for encoding in ("utf-16", "utf-16-be", "utf-32", "cp1252"):
        (model / "config.json").write_bytes(text.encode(encoding))
        assert "config.json is not UTF-8" in job.expect_error()
    (model / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    job.train()
    assert_same_bits(read_weights(export_model(job)), tensors)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_import_rejects_truncated_empty_or_unrelated_file(tmp_path, model, name):
    original_bytes, job = (model / name).read_bytes(), make_import_job(tmp_path, model)
    unrelated_contents = [
        b"\x89PNG\r\n\x1a\n" * 9,
        b"\xff" * 99,
        b"[1, 2]",
        b'{"name": "a package"}',
    ]
    for content in (
        b"",
        original_bytes[:5],
        original_bytes[:90],
        original_bytes[:-1],
        original_bytes + b"more",
        *unrelated_contents,
    ):
        (model / name).write_bytes(content)
        assert str(model / name) in job.expect_error()
    assert not job.run.exists()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"data_offsets": [0, 2**62]}, "extends past the end of the file"),
        ({"data_offsets": [-8, 120]}, "extends past the end of the file"),
        ({"data_offsets": [0, 128]}, "overlap or leave a gap"),
        ({"data_offsets": [0]}, "is incomplete"),
        ({"shape": [2**62 + 8, 4]}, "does not match its byte count"),
        ({"shape": [-32, -1]}, "does not match its byte count"),
        ({"shape": [16, 2]}, "has the shape (16, 2), but config.json implies (32)"),
        ({"dtype": "F8_E4M3"}, "Quantised"),
    ],
)
def test_import_rejects_invalid_safetensors_header(tmp_path, model, change, expected_text):
    header, data = split_safetensors(model / "model.safetensors")
    header["model.norm.weight"] |= change
    (model / "model.safetensors").write_bytes(encode_safetensors(header, data))
    assert expected_text in make_import_job(tmp_path, model).expect_error()


def test_import_rejects_extra_or_missing_tensor(tmp_path, model):
    (config, tensors), job = make_random_model(), make_import_job(tmp_path, model)
    write_model(model, config, tensors | {"score.weight": tensors[HEAD]})
    assert "holds score.weight" in job.expect_error()
    del tensors[HEAD]
    write_model(model, config, tensors)
    assert f"has no tensor {HEAD}" in job.expect_error()


def test_import_rejects_other_weight_formats(tmp_path, model):
    job, weights = make_import_job(tmp_path, model), model / "model.safetensors"
    assert "name the model's directory" in job.expect_error({"model.from": weights})
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in job.expect_error()
    weights.rename(model / "pytorch_model.bin")
    assert "pytorch_model.bin, and only safetensors are read" in job.expect_error()


def test_import_rejects_directory_with_missing_file(tmp_path):
    model = write_model(tmp_path / "model", *make_random_model(), shards=2)
    job, (first, second) = make_import_job(tmp_path, model), sorted(model.glob("*.safetensors"))
    (model / "config.json").rename(tmp_path / "config.json")
    assert "but no config.json" in job.expect_error()
    (tmp_path / "config.json").rename(model / "config.json")
    shutil.copy(first, second)
    assert "not shards of one model" in job.expect_error()
    (model / "model.safetensors.index.json").unlink()
    assert "has shards, but no model.safetensors.index.json" in job.expect_error()
    first.unlink()
    second.unlink()
    assert "download the weights" in job.expect_error()


def test_import_rejects_shards_outside_directory(tmp_path, model):
    sharded = write_model(tmp_path / "sharded", *make_random_model(), shards=2)
    job = make_import_job(tmp_path, sharded)
    (sharded / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors: No such file" in job.expect_error()
    for external_path in ("../model/model.safetensors", str(model / "model.safetensors")):
        index = {"weight_map": {HEAD: external_path}}
        (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
        assert "not the name of a .safetensors file in that directory" in job.expect_error()


def test_hub_name_resolves_in_cache_or_suggests_download(tmp_path, model):
    job, cache = make_import_job(tmp_path, "owner/tiny-1.5B"), tmp_path / "cache"
    options = {"env": {"HF_HUB_CACHE": str(cache)}, "cwd": tmp_path}
    assert "hf download owner/tiny-1.5B" in job.expect_error(**options)
    entry = cache / "models--owner--tiny-1.5B"
    for directory in ("refs", "snapshots/12ab"):
        (entry / directory).mkdir(parents=True)
    (entry / "refs/main").write_text("12ab")
    write_tokenizer(entry / "snapshots/12ab")  # all that `longship prepare` fetches
    assert "hf download owner/tiny-1.5B" in job.expect_error(**options)
    for blob in model.rename(entry / "blobs").iterdir():
        (entry / "snapshots/12ab" / blob.name).symlink_to(f"../../blobs/{blob.name}")
    job.train(**options)
    assert_same_bits(job.read_tensors(), make_random_model()[1])


def test_eval_accepts_directory_and_rejects_config_json(tmp_path, model):
    job = make_import_job(tmp_path, model, make_validation_settings(tmp_path / "tokens.h5"))
    result = job.evaluate()
    assert (result["checkpoint"], result["step"]) == (str(model), 0)
    with pytest.raises(AssertionError, match="has only a model config"):
        job.evaluate({"model.from": model / "config.json"})
    job.train()
    assert job.read_metrics()[0]["valid_loss"] == result["loss"]


@pytest.mark.parametrize(
    ("context_length", "seq_len", "is_masked", "expects_warning"),
    [
        (64, 140, True, True),
        (64, 139, True, False),
        (64, 140, False, False),
        (140, 140, True, False),
    ],
)
def test_context_extension_with_short_documents_warns(
    tmp_path, context_length, seq_len, is_masked, expects_warning
):
    config, tensors = make_random_model()
    model = write_model(
        tmp_path / "model", {**config, "max_position_embeddings": context_length}, tensors
    )
    job = make_import_job(
        tmp_path, model, {"data.seq_len": seq_len, "data.document_mask": is_masked}
    )
    assert ("longest document in data.train has 70 tokens" in job.train().stderr) == expects_warning


def test_resume_does_not_need_source_model(tmp_path, model):
    job = make_import_job(tmp_path, write_tokenizer(model), {"train.steps": 2})
    job.train({"run.stop_at": 1})
    shutil.rmtree(model)
    job.train()
    assert (export_model(job) / "tokenizer.json").exists()


@pytest.mark.sanitize
def test_data_tokenizer_must_match_model_by_content(tmp_path):
    model = write_tokenizer(write_model(tmp_path / "model", *make_random_model(vocab_size=300)))
    job = make_import_job(tmp_path, model)

    def write_token_file(file, tokenizer):
        return write_tokens(tmp_path / file, make_random_documents([50]), tokenizer=str(tokenizer))

    (tmp_path / "book.txt").write_text("Call me Ishmael.")
    assert 'has the tokenizer "bytes"' in job.expect_error({"data.train": tmp_path / "book.txt"})
    other = write_token_file("other.h5", write_tokenizer(tmp_path / "other", ("b", "a")))
    assert "other.h5 has the tokenizer" in job.expect_error({"data.valid": other})

    copy = write_tokenizer(tmp_path / "copy", indent=2)
    settings = {
        "data.train": write_token_file("copy.h5", copy / "tokenizer.json"),
        **make_validation_settings(write_token_file("moved.h5", tmp_path / "moved")),
    }
    warnings = job.train(settings).stderr
    assert warnings.count("is taken to be the model's") == 1 and "moved" in warnings
