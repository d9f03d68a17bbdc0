"""`longship prepare`: its inputs, its ids and its output."""

import bz2
import fcntl
import gzip
import lzma
import os
import pty
import re
import resource
import signal
import struct
import subprocess
import termios
import time

import h5py
import pyarrow
import pyarrow.parquet
import pytest
from harness import ROOT, Job, expect_input_error, make_command, make_environment, run_longship
from preparing import (
    PYTHON,
    Workspace,
    encode_json_lines,
    make_prose,
    read_documents,
    split_documents,
    write_tokenizer,
)

TEXTS = [make_prose(flags, seed=flags) for flags in (30, 1, 200, 7)] + ["a\u2028b\x85c <|end|> d"]
LINES = encode_json_lines({"id": 1, "text": text} for text in TEXTS)


def make_parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def compress_zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_records_have_same_ids_in_every_format_and_encoding(workspace):
    data, crlf_text = LINES.encode(), LINES.replace("\n", "\r\n")
    variants = [
        data,
        gzip.compress(data[:50]) + gzip.compress(data[50:]),
        compress_zstd(data[:50]) + compress_zstd(data[50:]),
        bz2.compress(data),
        lzma.compress(data),
        make_parquet(id=range(len(TEXTS)), text=TEXTS),
        crlf_text.encode("utf-8-sig"),
        crlf_text.encode("utf-16"),
        LINES.encode("utf-16-be"),
        crlf_text.encode("utf-32"),
        LINES.encode("utf-32-le"),
        gzip.compress(crlf_text.encode("utf-16")),
        "\n \n" + LINES.replace("\n", "\n\n\ufeff").rstrip("\n\ufeff"),
    ]
    for index, variant in enumerate(variants):
        workspace.write(f"corpus/{index}.data", variant)
    assert workspace.prepare("corpus") == [workspace.ids(text) for text in TEXTS] * len(variants)
    assert workspace.result.stderr == ""
    with h5py.File(workspace.out) as file:
        assert (file.attrs["tokenizer"], file.attrs["vocab_size"]) == ("tiny", 320)
        assert file.attrs["stop_token_ids"].tolist() == workspace.ids("")
        assert not file.attrs["has_conversations"]
        assert "loss_mask" not in file


def test_text_file_is_one_document_in_every_encoding(workspace):
    text = "{ not JSON }\n\n" + make_prose(50)
    crlf_text = text.replace("\n", "\r\n")
    variants = [
        text,
        crlf_text.encode("utf-8-sig"),
        crlf_text.encode("utf-16"),
        compress_zstd(text.encode()),
        "",
    ]
    for index, variant in enumerate(variants):
        workspace.write(f"{index}.txt", variant)
    assert workspace.prepare("*.txt", "--no-eos") == [workspace.ids(text)[:-1]] * 4
    assert "skipping 1 empty file" in workspace.result.stderr


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_segmented_text_matches_unsegmented_ids(workspace, kind):
    workspace.tokenizer = write_tokenizer(workspace.directory / "tiny", kind)
    texts = [
        make_prose(90_000),
        "海" * 70_000 + make_prose(20_000, seed=1),
        make_prose(30_000, seed=2),
    ]
    workspace.write("a.txt", texts[0])
    workspace.write("b.jsonl", encode_json_lines({"text": text} for text in texts[1:]))
    assert workspace.prepare("a.txt", "b.jsonl") == [workspace.ids(text) for text in texts]


def test_byte_tokens_train_identically_to_text_files(workspace, tmp_path):
    contents = [
        b"\xef\xbb\xbfmarked\r\nlines\r",
        b"Latin-1 \xe9t\xe9\n" * 9,
        make_prose(30_000).encode(),
    ]
    for index, content in enumerate(contents):
        workspace.write(f"books/{index}", content)
    assert workspace.prepare("books", tokenizer="bytes") == [[256, *data, 257] for data in contents]
    jobs = [
        Job(tmp_path / name[0], {"data.train": tmp_path / name}) for name in ("books", "out.h5")
    ]
    for job in jobs:
        job.train()
    assert [m["loss"] for m in jobs[0].read_metrics()] == [
        m["loss"] for m in jobs[1].read_metrics()
    ]


def test_prepare_drops_short_documents_before_split(workspace):
    texts = [make_prose(2 if i % 3 == 0 else 1500, seed=i) for i in range(300)]
    workspace.write("a.jsonl", encode_json_lines({"body": text, "text": 0} for text in texts))
    flags = "--text-field", "body", "--min-tokens", 30, "--valid-fraction", 0.05
    train_documents = workspace.prepare("a.jsonl", *flags)
    long_documents = [workspace.ids(text) for i, text in enumerate(texts) if i % 3]
    assert (
        train_documents,
        read_documents(workspace.directory / "out.valid.h5"),
    ) == split_documents(long_documents, 0.05)
    assert "shorter than 30 tokens: 100" in workspace.result.stdout


def test_partially_written_short_document_is_removed(workspace):
    sizes = {"a": 300_000, "b": 400_000, "c": 350_000}
    names = [workspace.write(name, f"{name} " * (size // 2)) for name, size in sizes.items()]
    documents = workspace.prepare(*names, "--min-tokens", 400_002, tokenizer="bytes")
    assert documents == [[256, *b"b " * 200_000, 257]]


INVALID_INPUTS = {
    "bad-json": (LINES + '\n{"text": "a" "b"}\n', r"input:7: not valid JSON .*column 14"),
    "truncated-first-line": ('{"text": "and th', r"input:1: not valid JSON"),
    "title": ("My corpus\n" + LINES, r"input:1: not valid JSON"),
    "no-field": ('{"body": "a"}\n', r'input:1: .*no field "text".*--text-field.*: body'),
    "null": (LINES + '{"text": null}\n', r'input:6: "text" must be a string'),
    "surrogate": ('{"text": "a\\ud800"}\n', r"input:1: .*not valid Unicode"),
    "latin-1": (b"one\ntwo \xe9t\xe9\n", r"input:2: .*UTF-8"),
    "array": ('[\n {"text": "a"}\n]', r"input is a JSON array"),
    "empty": ("", r"input is empty"),
    "truncated-gzip": (gzip.compress(make_prose(50_000).encode())[:-9], r"input: it is truncated"),
    "truncated-zstd": (compress_zstd(LINES.encode())[:-9], r"input: it is truncated"),
    "truncated-parquet": (make_parquet(text=TEXTS)[:-9], r"input: it is truncated"),
    "parquet-null": (make_parquet(text=["a", "b", None]), r'input: row 3: "text" must be a string'),
    "uint16-tokens": (struct.pack("<6H", 72, 5000, 11, 3, 9000, 40), r"input has a zero byte"),
    "truncated-utf-16": ("one\r\ntwo\r\nthree".encode("utf-16")[:-1], r"input:3: cannot decode"),
    "late-latin-1": (b"line\r\n" * 50_000 + b"\xe9t\xe9", r"input:50001: cannot decode"),
    "binary": (bytes(range(256)), r"input has a zero byte"),
}


@pytest.mark.parametrize("name", INVALID_INPUTS)
def test_prepare_rejects_invalid_input_and_leaves_no_output(workspace, name):
    content, pattern = INVALID_INPUTS[name]
    assert re.search(
        pattern,
        workspace.expect_error(
            workspace.write("good", LINES),
            workspace.write("input", content),
            tokenizer="tiny/tokenizer.json",
        ),
    )


def test_as_text_flag_reads_json_as_text(workspace):
    assert workspace.prepare(workspace.write("a.jsonl", LINES), "--as-text") == [
        workspace.ids(LINES)
    ]


@pytest.mark.slow
def test_prepare_rejects_invalid_flags_and_tokenizers(workspace):
    name = workspace.write("a.jsonl", LINES)
    assert "A text file is one" in workspace.expect_error(
        name, "--as-text", "--valid-fraction", 0.5
    )
    assert "unrecognized arguments: --frce" in workspace.expect_error(name, "--frce")
    assert "no file or directory ./absent" in workspace.expect_error(name, tokenizer="./absent")
    assert "not a valid tokenizer.json" in workspace.expect_error(name, tokenizer=name)
    (workspace.directory / "tiny/tokenizer_config.json").unlink()
    assert "--eos-token" in workspace.expect_error(name)
    assert workspace.prepare(name, "--eos-token", "<|end|>")[0] == workspace.ids(TEXTS[0])


def test_overwrite_requires_force_and_never_follows_symlink(workspace):
    name, user_file = (
        workspace.write("a.jsonl", LINES),
        workspace.directory / workspace.write("precious", "keep"),
    )
    workspace.out.symlink_to(user_file)
    assert "--force" in workspace.expect_error(name)
    assert "among the inputs" in workspace.expect_error("precious", "--force")
    workspace.prepare(name, "--force")
    assert user_file.read_text() == "keep" and not workspace.out.is_symlink()
    original_bytes = workspace.out.read_bytes()
    workspace.expect_error(workspace.write("bad.jsonl", LINES + "{"), "--force")
    assert workspace.out.read_bytes() == original_bytes


def start_prepare(workspace, *flags, **options):
    arguments = make_command(*workspace.make_arguments(*flags))
    return subprocess.Popen(
        arguments, cwd=workspace.directory, env=make_environment(**PYTHON), **options
    )


def test_sigterm_leaves_no_output(workspace):
    with start_prepare(workspace, "/dev/stdin", stdin=subprocess.PIPE) as process:
        process.stdin.write(LINES.encode() * 200)  # exceeds the pipe's buffer
        process.stdin.flush()
        while not list(workspace.directory.glob(".out.h5.*")):
            time.sleep(0.01)
        assert not workspace.out.exists()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert [path.name for path in workspace.directory.iterdir()] == ["tiny"]


def test_write_error_is_reported_and_leaves_no_output(workspace):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    name = workspace.write("a.txt", make_prose(50_000))
    process = start_prepare(
        workspace, name, preexec_fn=limit_file_size, stderr=subprocess.PIPE, text=True
    )
    assert process.communicate()[1] == "longship: cannot write the token file: File too large\n"
    assert process.returncode == 1
    assert sorted(path.name for path in workspace.directory.iterdir()) == [name, "tiny"]


def test_terminal_shows_progress_bar(workspace):
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    assert start_prepare(workspace, workspace.write("a.jsonl", LINES), stderr=slave_fd).wait() == 0
    assert "%|" in os.read(master_fd, 4096).decode()


def test_prepare_prefers_installed_command_and_reports_missing_one(tmp_path):
    path = {"PATH": str(tmp_path)}
    assert f"pip install {ROOT}/prepare" in expect_input_error("prepare", env=path)
    installed = tmp_path / "longship-prepare"
    installed.write_text('#!/bin/sh\nprintf "[%s]" "$@"\nexit 7\n')
    installed.chmod(0o755)
    assert run_longship("prepare", "a b", "--out", env=path, status=7).stdout == "[a b][--out]"
    assert run_longship("help", "prepare", env=path, status=7).stdout == "[--help]"


def test_missing_package_error_shows_install_command(tmp_path):
    (tmp_path / "tqdm.py").write_text("raise ModuleNotFoundError(name='tqdm')")
    env = {**PYTHON, "PYTHONPATH": str(tmp_path)}
    assert re.search(
        r"package tqdm.*pip install \S*/prepare", expect_input_error("prepare", env=env)
    )
    assert "--tokenizer" in run_longship("prepare", "--help", env=env).stdout


def test_manual_documents_every_flag():
    flags = set(re.findall(r"--[a-z-]+", run_longship("prepare", "--help", env=PYTHON).stdout))
    assert flags - set(re.findall(r"--[a-z-]+", (ROOT / "docs/prepare.md").read_text())) == {
        "--help"
    }
