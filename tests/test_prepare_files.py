"""Which files `longship prepare` reads, and how it splits their documents."""

import json
import os
import random
import shutil
import socket

import h5py
import pyarrow
import pyarrow.ipc
import pytest
from harness import run_longship
from preparing import (
    PYTHON,
    Workspace,
    encode_bytes,
    encode_json_lines,
    hash_document,
    mark_slow_except,
    read_documents,
    split_documents,
)

CARD = "---\nlicense: mit\nconfigs:\n- config_name: default\n---\n# A corpus\n"


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def prepare_split(workspace, valid_fraction, *inputs):
    flags = "--force", "--valid-fraction", valid_fraction
    train_documents = workspace.prepare(*inputs, *flags, tokenizer="bytes")
    return train_documents, read_documents(workspace.directory / "out.valid.h5")


@pytest.mark.parametrize("pattern", mark_slow_except(["corpus", "corpus/**"], "corpus"))
def test_documentation_beside_shards_is_skipped(workspace, pattern):
    documentation = {
        "README.md": "# A corpus",
        "LICENSE-APACHE-2.0.txt": "Licensed",
        "stats.json": json.dumps({"rows": 2}, indent=2),
        "metadata.json": json.dumps({"input": "raw/", "output": "data/"}),
        "data/SHA256SUMS": "00ff  a.jsonl",
    }
    for name, content in documentation.items():
        workspace.write(f"corpus/{name}", content)
    workspace.write("corpus/data/a.jsonl", encode_json_lines([{"text": "a"}]))
    workspace.write("corpus/data/license.jsonl", encode_json_lines([{"text": "b"}]))
    workspace.write("corpus/essays/README", "c")
    workspace.write("corpus/notes.md", "d")
    assert workspace.prepare(pattern, tokenizer="bytes") == encode_bytes(*"abcd")
    assert all(name in workspace.result.stderr for name in documentation)


def test_loading_script_beside_shards_is_skipped(workspace):
    workspace.write("corpus/corpus.py", "class Corpus(datasets.GeneratorBasedBuilder): ...")
    workspace.write("corpus/data.jsonl", encode_json_lines([{"text": "a"}]))
    workspace.write("corpus/example.py", "b")
    assert workspace.prepare("corpus", tokenizer="bytes") == encode_bytes("a", "b")


def test_readme_is_data_among_text_files_or_when_named(workspace):
    for name in "manual/README.md", "manual/usage.md", "named/README.md", "card/train.txt":
        workspace.write(name, name)
    workspace.write("named/a.jsonl", encode_json_lines([{"text": "record"}]))
    workspace.write("card/README.md", CARD)
    documents = workspace.prepare("manual", "named", "named/README.md", "card", tokenizer="bytes")
    assert documents == encode_bytes(
        "manual/README.md", "manual/usage.md", "named/README.md", "record", "card/train.txt"
    )


def test_saved_dataset_yields_only_its_rows(workspace):
    """The layout is that of DatasetDict.save_to_disk, after a `map` has left its cache."""
    workspace.write("saved/dataset_dict.json", '{"splits": ["train"]}')
    workspace.write("saved/train/state.json", json.dumps({"_data_files": []}, indent=2))
    workspace.write("saved/train/dataset_info.json", json.dumps({"features": {}}, indent=2))
    for name, texts in ("data-00000-of-00001", ["a", "b"]), ("cache-0123456789abcdef", ["A"]):
        table = pyarrow.table({"text": texts})
        path = workspace.directory / f"saved/train/{name}.arrow"
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    assert workspace.prepare("saved", tokenizer="bytes") == encode_bytes("a", "b")


def test_special_files_in_directory_are_skipped(workspace, monkeypatch):
    workspace.write("corpus/a.txt", "a")
    monkeypatch.chdir(workspace.directory)  # a socket's path has a short limit
    os.mkfifo("corpus/fifo")
    os.symlink(os.devnull, "corpus/device")
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.bind("corpus/socket")
    arguments = workspace.make_arguments("corpus", "corpus/*", tokenizer="bytes")
    result = run_longship(*arguments, env=PYTHON, timeout=60)
    assert read_documents(workspace.out) == encode_bytes("a")
    assert "skipping 3 special files" in result.stderr


def test_file_is_read_once_under_any_number_of_names(workspace):
    for name in "ab":
        workspace.write(f"docs/{name}.txt", name)
    directory = workspace.directory / "docs"
    (directory / "symlink").symlink_to("a.txt")
    (directory / "hardlink").hardlink_to(directory / "b.txt")
    for name in "loop", "second-loop":
        (directory / name).symlink_to(".")
    shutil.copy(directory / "a.txt", directory / "copy")
    inputs = "docs/b.txt", "docs", "docs/**/*.txt", "./docs/../docs/a.txt", directory
    arguments = workspace.make_arguments(*inputs, tokenizer="bytes")
    run_longship(*arguments, cwd=workspace.directory, env=PYTHON, timeout=60)
    assert read_documents(workspace.out) == encode_bytes("b", "a", "a")


def test_outputs_in_input_directory_are_skipped(workspace):
    shutil.rmtree(workspace.directory / "tiny")
    for name in "abc":
        workspace.write(name, name)
    expected = prepare_split(workspace, 0.5, ".")
    shutil.copy(workspace.out, workspace.directory / "earlier.tokens")
    assert prepare_split(workspace, 0.5, ".") == expected


@pytest.mark.parametrize("seed", mark_slow_except(range(4), 0))
def test_file_changes_move_no_document_across_the_split(workspace, seed):
    generator, directory = random.Random(seed), workspace.directory / "corpus"

    def make_path():
        return directory / f"{generator.getrandbits(32):08x}"

    def add_file(_):
        texts = [f"document {generator.randrange(200)}" for _ in range(generator.randint(1, 6))]
        make_path().write_text(encode_json_lines({"text": text} for text in texts))

    operations = [
        add_file,
        lambda path: shutil.copy(path, make_path()),
        lambda path: path.rename(make_path()),
        lambda path: path.unlink(),
    ]
    directory.mkdir()
    for index in range(20):
        add_file(index)
    trained, held_out = set(), set()
    for _ in range(4):
        sides = prepare_split(workspace, 0.25, "corpus")
        trained.update(map(tuple, sides[0]))
        held_out.update(map(tuple, sides[1]))
        assert trained.isdisjoint(held_out)
        lines = "".join(path.read_text() for path in sorted(directory.iterdir())).splitlines()
        documents = encode_bytes(*(json.loads(line)["text"] for line in lines))
        assert sides == split_documents(documents, 0.25)
        for operation in generator.sample(operations * 2, 8):
            operation(generator.choice(sorted(directory.iterdir())))


@pytest.mark.parametrize("valid_fraction", mark_slow_except([1e-9, 0.5, 1 - 1e-9], 1e-9, 0.5))
def test_split_keeps_long_and_masked_documents_intact(workspace, valid_fraction):
    texts = [letter * 270_000 for letter in "abcd"] + ["", "e"]
    masked = [[index, 2, 3] for index in range(6)]
    records = [{"input_ids": ids, "loss_mask": [0, 0, 1]} for ids in masked]
    name = workspace.write(
        "a.jsonl", encode_json_lines([{"text": text} for text in texts] + records * 2)
    )
    documents = encode_bytes(*texts) + masked * 2
    sides = prepare_split(workspace, valid_fraction, name)
    assert sides == split_documents(documents, valid_fraction)
    digest = f"{sum(map(hash_document, documents)) % 2**64:016x}"
    paths = {"train": workspace.out, "valid": workspace.directory / "out.valid.h5"}
    for (split, path), side in zip(paths.items(), sides, strict=True):
        with h5py.File(path) as file:
            attributes = [file.attrs[key] for key in ("split", "valid_fraction", "corpus_digest")]
            mask = file["loss_mask"][...].tolist() if "loss_mask" in file else None
        assert attributes == [split, valid_fraction, digest]
        expected = [m for ids in side for m in ([0, 0, 1] if ids in masked else [1] * len(ids))]
        assert (mask or [1] * len(expected)) == expected
    assert not list(workspace.directory.glob(".*"))


def test_copies_of_one_document_cannot_be_split(workspace):
    name = workspace.write("a.jsonl", encode_json_lines([{"text": "same"}] * 4))
    message = workspace.expect_error(name, "--valid-fraction", 0.5, tokenizer="bytes")
    assert "only 1 distinct document" in message


def test_stale_validation_file_is_kept_and_reported(workspace):
    name = workspace.write("a.jsonl", encode_json_lines({"text": text} for text in "abcd"))
    _, valid_documents = prepare_split(workspace, 0.5, name)
    assert workspace.result.stderr == ""
    assert workspace.prepare(name, "--force", tokenizer="bytes") == encode_bytes(*"abcd")
    assert "out.valid.h5 is from an earlier run" in workspace.result.stderr
    assert read_documents(workspace.directory / "out.valid.h5") == valid_documents
    with h5py.File(workspace.out) as file:
        assert (file.attrs["split"], file.attrs["valid_fraction"]) == ("all", 0)
