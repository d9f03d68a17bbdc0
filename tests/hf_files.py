"""Writes and reads Hugging Face model directories using only numpy."""

import json

import numpy as np
from harness import TINY, Job, run_longship

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "intermediate_size": 44,
    "vocab_size": 67,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
}
STORAGE_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1"}


def get_ffn_shapes(config, layer):
    model_type, dim, width = (
        config["model_type"],
        config["hidden_size"],
        config["intermediate_size"],
    )
    block, projections, shapes = "mlp", ("gate_proj", "up_proj", "down_proj"), {}
    prefixes = [block]
    if model_type == "mixtral":
        block, projections = "block_sparse_moe", ("w1", "w3", "w2")
    if model_type in EXPERTS and layer not in config.get("mlp_only_layers", []):
        width = config.get("moe_intermediate_size", width)
        expert_count = config.get("num_local_experts") or config.get("num_experts") or 4
        prefixes = [f"{block}.experts.{expert}" for expert in range(expert_count)]
        shapes[f"{block}.gate.weight"] = (expert_count, dim)
    for prefix in prefixes:
        for projection, shape in zip(
            projections, [(width, dim), (width, dim), (dim, width)], strict=True
        ):
            shapes[f"{prefix}.{projection}.weight"] = shape
    return shapes


def get_layer_shapes(config, layer):
    model_type, dim, head_dim = config["model_type"], config["hidden_size"], config["head_dim"]
    q_dim, kv_dim = (config[f"num_{name}_heads"] * head_dim for name in ("attention", "key_value"))
    shapes = {"input_layernorm.weight": (dim,), "post_attention_layernorm.weight": (dim,)}
    for name, row_count in {"q": q_dim, "k": kv_dim, "v": kv_dim}.items():
        shapes[f"self_attn.{name}_proj.weight"] = (row_count, dim)
        if model_type == "qwen2":
            shapes[f"self_attn.{name}_proj.bias"] = (row_count,)
        if model_type.startswith("qwen3") and name != "v":
            shapes[f"self_attn.{name}_norm.weight"] = (head_dim,)
    return {**shapes, "self_attn.o_proj.weight": (dim, q_dim), **get_ffn_shapes(config, layer)}


def to_bf16(values):
    """Returns the bf16 bit patterns of `values`, truncated rather than rounded."""
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2")


def make_random_model(model_type="llama", dtype="F32", **keys):
    """Returns a config and its tensors. bf16 tensors are stored as uint16 bit patterns."""
    config = {"model_type": model_type, **SIZES, **EXPERTS.get(model_type, {}), **keys}
    embedding_shape = (config["vocab_size"], config["hidden_size"])
    shapes = {
        "model.embed_tokens.weight": embedding_shape,
        "model.norm.weight": embedding_shape[1:],
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = embedding_shape
    for layer in range(config["num_hidden_layers"]):
        shapes |= {
            f"model.layers.{layer}.{n}": s for n, s in get_layer_shapes(config, layer).items()
        }
    generator = np.random.default_rng(0)
    tensors = {name: generator.normal(0, 0.3, shape) for name, shape in shapes.items()}
    convert = to_bf16 if dtype == "BF16" else lambda values: values.astype(STORAGE_DTYPES[dtype])
    return config, {name: convert(values) for name, values in tensors.items()}


def encode_safetensors(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        dtype = next(
            key for key, numpy_dtype in STORAGE_DTYPES.items() if values.dtype == numpy_dtype
        )
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    path.write_bytes(encode_safetensors(header, data))


def split_safetensors(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_model(directory, config, tensors, shards=1):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        write_safetensors(directory / "model.safetensors", tensors)
        return directory
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        write_safetensors(
            directory / file, {n: t for n, t in tensors.items() if weight_map[n] == file}
        )
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def read_weights(directory):
    tensors = {}
    for path in directory.glob("*.safetensors"):
        header, data = split_safetensors(path)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            tensor_bytes = data[slice(*entry["data_offsets"])]
            tensors[name] = np.frombuffer(tensor_bytes, STORAGE_DTYPES[entry["dtype"]]).reshape(
                entry["shape"]
            )
    return tensors


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def write_tokenizer(directory, tokens=("a", "b"), indent=None):
    directory.mkdir(exist_ok=True)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    text = json.dumps({"model": {"vocab": vocabulary}}, indent=indent)
    (directory / "tokenizer.json").write_text(text)
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokens[-1]}))
    return directory


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape), name
        assert actual[name].tobytes() == values.tobytes(), name


def make_import_job(directory, model, settings=None):
    """Returns a job that imports `model`, including its shape, and runs one step with lr 0."""
    shape = {f"model.{key}": None for key in TINY["model"]}
    no_update = {"model.from": model, "train.steps": 1, "optimizer.lr": 0}
    return Job(directory, {**shape, **no_update, **(settings or {})})


def export_model(job, *flags):
    directory = job.directory / "export"
    run_longship("export", job.run, directory, *flags)
    return directory
