"""Input over each limit in docs/commands.md is rejected early, as are links to external files."""

import json
import struct
import sys

import h5py
import numpy as np
import pytest
from harness import LONGSHIP, expect_input_error, run_longship, write_tokens
from hf_files import assert_same_bits, make_import_job, make_random_model, write_model

MIB = 1 << 20
INDEX = "model.safetensors.index.json"

# A child inherits its parent's peak RSS, so longship is spawned by this small script, not pytest.
RUSAGE_SCRIPT = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def expect_bounded_input_error(*arguments, cwd=None):
    """Checks for an input error within 1 s of CPU time and 100 MB of RSS, and returns stderr."""
    result = run_longship(
        "-S", "-c", RUSAGE_SCRIPT, LONGSHIP, *arguments, program=sys.executable, status=2, cwd=cwd
    )
    cpu_seconds, peak_bytes = map(float, result.stdout.split()[-2:])
    assert cpu_seconds < 1 and peak_bytes < 100e6, (cpu_seconds, peak_bytes, result.stderr)
    return result.stderr


def write_sparse(path, prefix, size):
    with path.open("wb") as file:
        file.write(prefix)
        file.truncate(size)


def format_flow_items(pattern, count):
    return ", ".join(pattern.format(n=n, next=n + 1) for n in range(count))


OVERSIZED_CONFIGS = {
    "too large for a config": "#" * (MIB + 1),
    "nested more than 16 deep": "model: " + "[" * 500_000,
    "more than 1024 keys": f"data: {{valid: {{{format_flow_items('{n}: a', 90_000)}}}}}",
    "more than 256 aliases": f"data: {{train: [&a x, {format_flow_items('*a', 257)}]}}",
    "too many values": f"data: {{train: [{'a,' * 500_000}]}}",
    "aliases expanded": (
        f"data: [&a0 x, {format_flow_items('&a{next} [*a{n}, *a{n}, *a{n}, *a{n}]', 60)}]"
    ),
    "16.0 MiB of memory": f"data: {{train: [&a {'x' * 900_000}, {format_flow_items('*a', 250)}]}}",
    "more than 256 sets": f"data: {{valid: {{{format_flow_items('{n}: a', 257)}}}}}",
    "at most 200 bytes": f"data: {{valid: {{{'n' * 201}: a}}}}",
    "can have 256": f"data: {{train: [{format_flow_items('{{path: a, weight: 1}}', 257)}]}}",
    "exceeds the maximum path length": f"run: {{dir: {'d' * 900_000}}}",
    "from 1 to 4096": "model: {layers: 4097}",
    "from 0 to 1024": "model: {moe: {experts: 1025}}",
}


@pytest.mark.parametrize("expected_text", OVERSIZED_CONFIGS)
def test_config_over_limit_is_rejected(tmp_path, expected_text):
    (tmp_path / "mine.yaml").write_text(OVERSIZED_CONFIGS[expected_text])
    assert expected_text in expect_bounded_input_error("train", "mine.yaml", cwd=tmp_path)


def test_infinite_config_is_rejected():
    assert "too large for a config" in expect_bounded_input_error("train", "/dev/zero")


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [("", "more than 32 files"), (f"data: {{train: [{'a,' * 100_000}]}}", "too many values")],
    ids=["long", "heavy"],
)
def test_extends_chain_over_limit_is_rejected(tmp_path, content, expected_text):
    for index in range(34):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml\n{content}")
    assert expected_text in expect_bounded_input_error("train", "0.yaml", cwd=tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "expected_text"),
    [
        ("data.train", "{a,b}" * 40, "more than 65536 patterns"),
        ("data.train", "*/" * 50_000, "name too long"),
        ("model.from", "a" * 100_000 + "/b", "aaaa"),
    ],
    ids=["braces", "stars", "hub"],
)
def test_name_over_limit_is_rejected(job, key, value, expected_text):
    assert expected_text in expect_bounded_input_error(
        *job.make_arguments({key: value}), cwd=job.directory
    )


def make_config_editor(**keys):
    def edit(model):
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | keys))

    return edit


def write_index(model, shard_count):
    names = [f"{index}.safetensors" for index in range(shard_count)]
    (model / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(names))}))
    return [model / name for name in names]


def write_header(path, length, prefix=b"{"):
    write_sparse(path, struct.pack("<Q", length) + prefix, 8 + length)


OVERSIZED_MODELS = {
    "at most 1.0 MiB": lambda model: write_sparse(model / "config.json", b"{", 200 * MIB),
    "nested more than 2048 deep": lambda model: (model / "config.json").write_text("[" * 900_000),
    "model.layers must be": make_config_editor(
        num_hidden_layers=2**31 - 1, mlp_only_layers=list(range(100_000))
    ),
    "model.moe.experts must be": make_config_editor(num_experts=2**31 - 1),
    "model.dim must be": make_config_editor(hidden_size=2**30),
    "vocab_size is 4294967296": make_config_editor(vocab_size=2**32),
    "at most 256.0 MiB": lambda model: write_sparse(model / "tokenizer.json", b"{", 256 * MIB + 1),
    f"{INDEX} must be a file of at most 48.0 MiB": lambda model: write_sparse(
        model / INDEX, b"{", 48 * MIB + 1
    ),
    f"{INDEX} has more than 4194304 JSON values": lambda model: (model / INDEX).write_text(
        '{"weight_map": [' + "{}," * (3 * MIB)
    ),
    "more than 16384 shards": lambda model: write_index(model, 16385),
    "header of 48.0 MiB": lambda model: write_header(model / "model.safetensors", 48 * MIB + 1),
    "safetensors has more than 4194304 JSON values": lambda model: write_header(
        model / "model.safetensors", 48 * MIB, b"[" + b"{}," * (3 * MIB)
    ),
    "too many tensors": lambda model: [
        write_header(path, 48 * MIB) for path in write_index(model, 6)
    ],
}


@pytest.mark.parametrize("expected_text", OVERSIZED_MODELS)
def test_model_over_limit_is_rejected(tmp_path, expected_text):
    model = write_model(tmp_path / "model", *make_random_model("qwen3_moe"), shards=2)
    OVERSIZED_MODELS[expected_text](model)
    assert expected_text in expect_bounded_input_error(
        *make_import_job(tmp_path, model).make_arguments()
    )


def make_dataset_replacer(name, shape, dtype="i8", **options):
    def edit(file):
        del file[name]
        file.create_dataset(name, shape, dtype, **options)

    return edit


def widen_tokens(file):
    del file["tokens"]
    wide_type = h5py.h5t.STD_I64LE.copy()
    wide_type.set_size(1024)
    wide_type.set_precision(8 * 1024)
    h5py.h5d.create(file.id, b"tokens", wide_type, h5py.h5s.create_simple((3,)))


def make_attribute_setter(name, value):
    return lambda file: file.attrs.create(name, value)


@pytest.mark.parametrize(
    ("edit", "expected_text"),
    [
        (
            make_dataset_replacer("offsets", (2**32 + 2,), chunks=(8,)),
            "states 4294967297 documents",
        ),
        (
            make_dataset_replacer("offsets", (2**32,), chunks=(8,)),
            "cannot hold the 4294967296 entries",
        ),
        (make_dataset_replacer("tokens", (2**44 + 1,), chunks=(8,)), "at most 2^32 and 2^44"),
        (
            make_dataset_replacer("tokens", (2**28,), chunks=(2**27 + 1,), compression="gzip"),
            "more than 1.0 GiB",
        ),
        (widen_tokens, "elements of 1024 bytes"),
        (make_attribute_setter("tokenizer", "t" * 4097), "at most 4096 bytes"),
        (make_attribute_setter("tokenizer", np.bytes_("t" * 4097)), "at most 4096 bytes"),
        (make_attribute_setter("vocab_size", np.ones(4000)), "has 4000 values"),
        (make_attribute_setter("vocab_size", 2**31), "from 1 to 2147483647"),
    ],
)
def test_token_file_over_limit_is_rejected(tmp_path, edit, expected_text):
    path = write_tokens(tmp_path / "tokens.h5", [[1, 2, 3]])
    with h5py.File(path, "a") as file:
        edit(file)
    assert expected_text in expect_bounded_input_error("inspect", path)


def test_lzf_filter_with_wrong_chunk_size_is_rejected(tmp_path):
    path = write_tokens(tmp_path / "tokens.h5", [[1] * 777])
    with h5py.File(path, "a") as file:
        make_dataset_replacer("tokens", (777,), "i4", chunks=(777,), compression="lzf")(file)
    content, size = path.read_bytes(), struct.pack("<I", 4 * 777)
    start = content.index(b"lzf")
    path.write_bytes(content[:start] + content[start:].replace(size, b"\xff" * 4, 1))
    assert "its LZF filter's chunk size differs" in expect_bounded_input_error("inspect", path)


@pytest.mark.parametrize(
    ("document_count", "size", "expected_text"),
    [(2**62, 34, "do not fit its counts"), (2**32 + 1, 34 + 8 * (2**32 + 2), "at most 2^32")],
)
def test_megatron_index_over_limit_is_rejected(tmp_path, document_count, size, expected_text):
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 0, document_count + 1)
    write_sparse(tmp_path / "corpus.idx", header, size)
    (tmp_path / "corpus.bin").write_bytes(b"\1\0")
    assert expected_text in expect_bounded_input_error("inspect", tmp_path / "corpus.idx")


def test_shard_with_overstated_token_count_is_rejected(tmp_path):
    write_sparse(tmp_path / "0.bin", struct.pack("<3I", 20240801, 7, 2**32 - 1), 2048)
    assert "but it has 2048" in expect_bounded_input_error("inspect", tmp_path / "0.bin")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "reference_kind", ["an external link", "a virtual dataset", "external storage"]
)
def test_token_file_with_external_reference_is_rejected(tmp_path, reference_kind):
    external_path = str(write_tokens(tmp_path / "other.h5", [[4, 5, 6]]))
    path = write_tokens(tmp_path / "tokens.h5", [[1, 2, 3]])
    with h5py.File(path, "a") as file:
        del file["tokens"]
        if reference_kind == "an external link":
            file["far"] = h5py.ExternalLink(external_path, "/")
            file["tokens"] = h5py.SoftLink("/far/tokens")
        elif reference_kind == "a virtual dataset":
            layout = h5py.VirtualLayout((3,), "i4")
            layout[:] = h5py.VirtualSource(external_path, "tokens", (3,))
            file.create_virtual_dataset("tokens", layout)
        else:
            file.create_dataset("tokens", (3,), "u1", external=[(external_path, 0, 3)])
    assert f"/tokens is stored in other files ({reference_kind})" in expect_input_error(
        "inspect", path
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("directory", "target", "is_accepted"),
    [
        ("model", "model/kept/weights", True),
        ("model", "weights", False),
        ("model", "model-2/weights", False),
        ("a/snapshots/12ab", "a/blobs/weights", False),
        ("hub/models--a--b/snapshots/12ab", "hub/models--a--b/blobs/weights", True),
        ("hub/models--a--b/snapshots/12ab/part", "hub/blobs/12/weights", True),
        ("hub/models--a--b/snapshots/12ab", "hub/models--a--c/blobs/weights", False),
        ("hub/models--a--b/snapshots/12ab", "hub/token", False),
    ],
)
def test_shard_symlink_must_target_model_directory_or_hub_blobs(
    tmp_path, directory, target, is_accepted
):
    config, tensors = make_random_model()
    model = write_model(tmp_path / directory, config, tensors, shards=2)
    shard = model / "model-00002-of-00002.safetensors"
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    shard.symlink_to(shard.rename(tmp_path / target))
    (tmp_path / "alias").symlink_to(model)
    job = make_import_job(tmp_path, tmp_path / "alias")
    if is_accepted:
        job.train()
        assert_same_bits(job.read_tensors(), tensors)
    else:
        assert "outside the model's directory" in job.expect_error()


@pytest.mark.parametrize("command", ["train", "plan"])
@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"model.layers": 4096, "model.moe.experts": 1024, "model.dim": 256}, "model.layers"),
        ({"model.layers": 400, "model.moe.experts": 1024, "model.ffn_dim": 2**16}, "model.layers"),
        ({"train.rows": 2**24, "data.seq_len": 8192}, "train.rows"),
    ],
)
def test_oversized_job_is_rejected_before_planning(job, command, settings, key):
    assert key in expect_bounded_input_error(*job.make_arguments(settings, command))
