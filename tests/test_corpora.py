"""Megatron datasets and llm.c shards, read in place."""

import json
import os
import re
import resource
import struct
import subprocess

import numpy as np
import pytest
from corpora import LLM_C, MEGATRON_TYPES, write_megatron, write_shards
from harness import (
    Job,
    expect_input_error,
    make_command,
    make_random_documents,
    run_longship,
    write_tokens,
)

LENGTHS = [40, 9, 1, 21, 5, 70, 13, 2, 33, 17, 26, 8, 50]
ONE_EPOCH = {"train.epochs": 1, "train.rows": 4, "checkpoint.save": False}
NARROW_MODEL = {"model.dim": 4, "model.heads": 2, "model.layers": 1}  # for a large vocabulary


def train_and_read_metrics(directory, path, settings, **options):
    job = Job(directory, {**settings, "data.train": path})
    job.train(**options)
    fields = "loss", "grad_norm", "targets", "valid_loss"
    return [[step.get(name) for name in fields] for step in job.read_metrics()]


def run_inspect(path):
    return json.loads(run_longship("inspect", path, "--json", "--verify").stdout)


def make_delimited_tokens(version=1, lengths=LENGTHS):
    """Returns an llm.c token stream and its documents, each including the next delimiter."""
    delimiter = LLM_C[version][2]
    texts = make_random_documents([length - 1 for length in lengths], vocab=delimiter)
    tokens = np.concatenate([[delimiter, *text] for text in texts])
    documents = [np.array([delimiter, *text, delimiter]) for text in texts]
    return tokens, [*documents[:-1], documents[-1][:-1]]


@pytest.mark.sanitize
@pytest.mark.parametrize(("version", "packing"), [(1, "fit"), (7, "split")])
def test_same_documents_train_identically_in_every_format(tmp_path, version, packing):
    tokens, documents = make_delimited_tokens(version)
    # Split inside a document, before and after a delimiter, and around an empty and a tiny shard.
    shards = write_shards(tmp_path / "shards", tokens, [7, 40, 50, 90, 90, 93, 200], version)
    paths = [
        write_tokens(tmp_path / "same.h5", documents),
        write_megatron(tmp_path / "same", documents, "<i4", sequence_tokens=6),
        shards / "*.bin",
    ]
    settings = {
        **ONE_EPOCH,
        **NARROW_MODEL,
        "model.vocab": LLM_C[version][2] + 1,
        "data.packing": packing,
    }
    settings["data.valid_fraction"] = 0.25
    runs = [
        train_and_read_metrics(tmp_path / f"job{i}", path, settings) for i, path in enumerate(paths)
    ]
    assert len(runs[0]) > 1
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.sanitize
def test_megatron_accepts_every_integer_type_and_reads_file_pair_once(tmp_path):
    documents = make_random_documents([*LENGTHS, 0, 4])
    settings = {**ONE_EPOCH, "model.vocab": 67}
    (tmp_path / "pairs").mkdir()
    for index, dtype in enumerate(MEGATRON_TYPES):
        write_megatron(tmp_path / "pairs" / f"part{index}", documents, dtype, index + 3)
    hdf5_path = write_tokens(tmp_path / "same.h5", documents * len(MEGATRON_TYPES))
    names = ["part0", "part1.idx", "part2.bin", "part3.idx", "part3.bin", "part[45].idx"]
    expected = train_and_read_metrics(tmp_path / "h5", hdf5_path, settings)
    assert train_and_read_metrics(tmp_path / "directory", tmp_path / "pairs", settings) == expected
    assert (
        train_and_read_metrics(tmp_path / "list", [tmp_path / "pairs" / n for n in names], settings)
        == expected
    )


def test_inspect_detects_formats_and_shard_group_boundaries(tmp_path):
    write_shards(tmp_path / "a", [1, 2, 50256, 3, 4, 5, 50256], [3])  # 3 and 5 tokens
    write_megatron(tmp_path / "b", make_random_documents([9] * 5000), sequence_tokens=5)
    write_shards(tmp_path / "c", [50256, 50256, 6])  # 2 and 2
    report = run_inspect(tmp_path)
    assert report["kinds"] == {"llm.c": 3, "Megatron": 1}
    assert report["lengths"] == {"2-3": 3, "4-7": 1, "8-15": 5000}
    assert (report["tokens"], report["pairs"], report["vocab"]) == (45010, 40008, 50257)


def test_many_shards_load_within_open_file_limit(tmp_path):
    tokens, documents = make_delimited_tokens(lengths=LENGTHS * 8)
    write_shards(tmp_path / "shards", tokens, range(1, len(tokens)))
    settings = {**NARROW_MODEL, "model.vocab": 50257, "checkpoint.save": False}
    expected = train_and_read_metrics(
        tmp_path / "h5", write_tokens(tmp_path / "same.h5", documents), settings
    )
    job = Job(tmp_path / "job", {**settings, "data.train": tmp_path / "shards" / "shard_*"})
    subprocess.run(
        make_command(*job.make_arguments()),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
        check=True,
    )
    assert [step["loss"] for step in job.read_metrics()] == [step[0] for step in expected]


def test_shard_index_is_built_collectively_and_cached_until_shards_change(tmp_path):
    tokens, _ = make_delimited_tokens()
    shards = write_shards(tmp_path / "shards", tokens, [100, 200])
    settings = {**NARROW_MODEL, "data.train": shards, "train.steps": 4}
    one_rank_job, job = Job(tmp_path / "alone", settings), Job(tmp_path / "job", settings)
    one_rank_job.train()
    job.train({"run.stop_at": 1}, ranks=3)
    (index,) = job.run.glob("*.index")
    index_bytes, mtime_ns = index.read_bytes(), index.stat().st_mtime_ns
    assert index_bytes == (one_rank_job.run / index.name).read_bytes()
    job.train({"run.stop_at": 2}, ranks=2)
    assert index.stat().st_mtime_ns == mtime_ns

    index.write_bytes(index_bytes[:-8] + struct.pack("<q", 280))
    job.train()
    assert index.read_bytes() == index_bytes
    assert [m["loss"] for m in job.read_metrics()] == pytest.approx(
        [m["loss"] for m in one_rank_job.read_metrics()]
    )

    # Add a delimiter, keeping the file's size and modification time.
    before = {path: path.stat() for path in shards.iterdir()}
    tokens[150] = 50256
    write_shards(shards, tokens, [100, 200])
    for path, status in before.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "documents in data.train have changed" in job.expect_error()


def test_rejected_run_writes_no_shard_index(job):
    settings = {
        **NARROW_MODEL,
        "data.train": write_shards(job.directory / "shards", make_delimited_tokens()[0]),
    }
    job.expect_error({**settings, "parallel.tp": 2})
    assert not job.run.exists()
    job.run.mkdir()
    (job.run / "metrics.jsonl").write_text("mine\n")
    job.expect_error(settings)
    assert [path.name for path in job.run.iterdir()] == ["metrics.jsonl"]


def make_patcher(offset, struct_format, value):
    patch = struct.pack(struct_format, value)
    return lambda data: data[:offset] + patch + data[offset + len(patch) :]


# c.idx has 3 sequences of 4 tokens. Lengths start at byte 34, offsets at 46 and documents at 70.
CORRUPTIONS = {
    "empty-index": ("c.idx", lambda _: b"", "is empty"),
    "cut-header": ("c.idx", lambda data: data[:20], "within its header"),
    "cut-index": ("c.idx", lambda data: data[:-1], "bytes do not fit"),
    "foreign-index": ("c.idx", lambda _: b"an index of a book\n" * 9, "not a Megatron index"),
    "index-version": ("c.idx", make_patcher(9, "<Q", 2), "version 2"),
    "floats": ("c.idx", make_patcher(17, "B", 7), "floats"),
    "huge-count": ("c.idx", make_patcher(18, "<Q", 2**62), "bytes do not fit"),
    "negative-length": ("c.idx", make_patcher(42, "<i", -4), "sequence 2"),
    "gap": ("c.idx", make_patcher(54, "<q", 10), "sequence 1"),
    "late-document": ("c.idx", make_patcher(70, "<q", 1), "document 0"),
    "falling-document": ("c.idx", make_patcher(86, "<q", 0), "document 2"),
    "lost-sequence": ("c.idx", make_patcher(94, "<q", 2), "document 3"),
    "no-index": ("c.idx", None, r"c.bin .*\.idx beside it"),
    "no-tokens": ("c.bin", None, r"c.idx .*NAME\.bin"),
    "empty-tokens": ("c.bin", lambda _: b"", "has 0 bytes.* 24"),
    "cut-tokens": ("c.bin", lambda data: data[:-2], "has 22 bytes.* 24"),
    "megatron-id": ("c.bin", make_patcher(4, "<H", 65535), "id 65535 at offset 2"),
    "cut-shard": ("shard_000001.bin", lambda data: data[:-2], "1030 bytes.* 1028"),
    "long-shard": ("shard_000001.bin", lambda data: data + b"\0\0", "1030 bytes.* 1032"),
    "cut-shard-header": ("shard_000001.bin", lambda data: data[:100], "truncated header"),
    "shard-version": ("shard_000001.bin", make_patcher(4, "<i", 7), "version 7"),
    "shard-id": ("shard_000001.bin", make_patcher(1026, "<H", 50257), "id 50257 at offset 1"),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corrupt_file_is_rejected_by_name(job, name):
    file, corrupt, expected_pattern = CORRUPTIONS[name]
    directory = write_shards(job.directory / "corpus", [50256, 1, 2, 3, 4], [2])
    write_megatron(directory / "c", make_random_documents([4, 4, 4]))
    if corrupt:
        (directory / file).write_bytes(corrupt((directory / file).read_bytes()))
    else:
        (directory / file).unlink()
    message = job.expect_error({"data.train": directory})
    assert re.search(expected_pattern, message) and (not corrupt or file in message), message


def test_shards_with_different_tokenizers_are_rejected(tmp_path):
    for version in LLM_C:
        write_shards(tmp_path / str(version), [1, 2, 3], version=version)
    assert "different tokenizers" in expect_input_error("inspect", tmp_path)
