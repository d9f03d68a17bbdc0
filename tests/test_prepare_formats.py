"""`longship prepare` on CSV, TSV, Arrow, zstd, content parts and records of `input_ids`."""

import csv
import gzip
import io
import json
import re
import struct
import subprocess

import h5py
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import zstandard
from harness import make_command, make_environment
from preparing import (
    PYTHON,
    TEMPLATE,
    Workspace,
    encode_bytes,
    encode_json_lines,
    mark_slow_except,
    read_documents,
)

TEXTS = ["The first", 'A "second", with; a\ttab\n\nand lines', " été 海 "]
TABLE = pyarrow.table({"id": range(len(TEXTS)), "text": TEXTS})


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def format_csv(texts=TEXTS, header=("id", "text", "score"), **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([header, *([1, text, "1,5"] for text in texts)])
    return output.getvalue()


def serialize_table(create_writer, table=TABLE):
    sink = io.BytesIO()
    with create_writer(sink, table.schema) as writer:
        for batch in table.to_batches(max_chunksize=2):
            writer.write_batch(batch)
    return sink.getvalue()


def assert_same_documents(workspace, files, texts, *flags):
    """Asserts that each of `files`, a map of names to contents, holds `texts`."""
    names = [workspace.write(name, content) for name, content in files.items()]
    assert workspace.prepare(*names, *flags, tokenizer="bytes") == encode_bytes(*texts) * len(files)


@pytest.mark.parametrize("flags", [(), ("--text-field", "text")], ids=["default", "text-field"])
def test_csv_yields_one_document_per_row(workspace, flags):
    files = {
        "plain.csv": format_csv(lineterminator="\n"),
        "excel.CSV": format_csv(delimiter=";").encode("utf-8-sig"),
        "excel-unicode.txt": format_csv(delimiter="\t").encode("utf-16"),
        "quoted.tsv.gz": gzip.compress(format_csv(delimiter="\t", quoting=csv.QUOTE_ALL).encode()),
        "no-suffix": format_csv(),
        "no-suffix-tabs": format_csv(header=("Row (#)", "text", "score"), delimiter="\t"),
        "title.csv": "sep=;\nMy corpus, 2025;;\n\n"
        + format_csv(delimiter=";")
        + ";;\n\nTotal;;9\n",
        "capitals.csv": format_csv(header=("", " Text ", "Score")),
        "joined.csv": format_csv(TEXTS[:1]) + "\ufeff" + format_csv(TEXTS[1:]),
    }
    assert_same_documents(workspace, files, TEXTS, *flags)


def test_csv_keeps_unquoted_punctuation_and_huge_fields(workspace):
    texts = ['"Hello," he said', "a, b; c", "x" * 300_000]
    files = {
        "unquoted.tsv": "id\tbody\n" + "".join(f"1\t{text}\n" for text in texts),
        "one-column": 'body\n"""Hello,"" he said"\n' + "\n".join(texts[1:]),
        "huge.csv": format_csv(texts, header=("id", "body", "score")),
    }
    assert_same_documents(workspace, files, texts, "--text-field", "body")


def test_prose_is_not_read_as_csv(workspace):
    texts = ["text\nand more", "First, text, then\nsecond, more, so\nthird, and, last\n"]
    names = [workspace.write(str(index), text) for index, text in enumerate(texts)]
    assert workspace.prepare(*names, tokenizer="bytes") == encode_bytes(*texts)


def test_conversations_in_csv_and_arrow_match_json_lines(workspace):
    messages = [{"role": "user", "content": "Hi,\nyou"}, {"role": "assistant", "content": '"A"'}]
    table = pyarrow.table({"messages": [messages]})
    names = [
        workspace.write("a.jsonl", encode_json_lines([{"messages": messages}])),
        workspace.write("a.csv", format_csv([json.dumps(messages)], ("id", "messages", "score"))),
        workspace.write("a.arrow", serialize_table(pyarrow.ipc.new_stream, table)),
    ]
    template = workspace.write("t.jinja", TEMPLATE)
    workspace.prepare(*names, "--chat-template", template, tokenizer="bytes")
    for dataset in "tokens", "loss_mask":
        documents = read_documents(workspace.out, dataset)
        assert documents == documents[:1] * len(names)


def test_arrow_files_and_streams_yield_one_document_per_row(workspace):
    files = {
        "file.arrow": serialize_table(pyarrow.ipc.new_file),
        "stream.arrow": serialize_table(pyarrow.ipc.new_stream),
        "file.arrow.gz": gzip.compress(serialize_table(pyarrow.ipc.new_file)),
        "joined": b"".join(
            serialize_table(pyarrow.ipc.new_stream, part) for part in (TABLE[:1], TABLE[1:])
        ),
    }
    assert_same_documents(workspace, files, TEXTS)


def test_parquet_is_read_from_a_pipe(workspace):
    subprocess.run(
        make_command(*workspace.make_arguments("/dev/stdin", tokenizer="bytes")),
        input=serialize_table(pyarrow.parquet.ParquetWriter),
        cwd=workspace.directory,
        env=make_environment(**PYTHON),
        check=True,
    )
    assert read_documents(workspace.out) == encode_bytes(*TEXTS)


def compress_with_long_window(data):
    """As a pipe through `zstd --long=31`: with no content size, the window stays 2 GiB."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31, write_checksum=True)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = compressor.compress(data) + compressor.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    return frame


def test_zstd_reads_long_windows_and_every_frame(workspace):
    texts = [*TEXTS, "ab" * 100_000]
    data = encode_json_lines({"text": text} for text in texts).encode()
    skippable_frame = struct.pack("<3I", 0x184D2A50, 4, 0)
    frames = [compress_with_long_window(part) for part in (data[:30], data[30:31], data[31:])]
    files = {"a.zst": b"".join(frames), "b.zst": skippable_frame + skippable_frame.join(frames)}
    assert_same_documents(workspace, files, texts)


def test_content_parts_are_concatenated(workspace):
    parts = [{"type": "text", "text": "one, "}, {"type": "text", "text": "two"}]
    files = {
        "a.jsonl": encode_json_lines([{"text": parts}]),
        "a.arrow": serialize_table(pyarrow.ipc.new_file, pyarrow.table({"text": [parts]})),
    }
    assert_same_documents(workspace, files, ["one, two"])


def test_input_ids_keep_their_ids_and_masks(workspace):
    ids, mask = [256, 5, 6, 7, 257], [0, 0, 1, 1, 1]
    labels = [-100, -100, 6, 7, 257]
    records = [
        {"input_ids": ids, "labels": labels, "text": "has no mask"},
        {"input_ids": ids, "loss_mask": [bool(value) for value in mask]},
        {"input_ids": ids, "completion_mask": mask, "labels": ids},
        {"input_ids": ids, "assistant_masks": mask},
        {"input_ids": [9, *ids, 9], "labels": [9, *labels, 9], "attention_mask": [0, *[1] * 5, 0]},
        {"input_ids": ids * 2, "labels": labels * 2, "position_ids": [*range(5)] * 2},
        {"input_ids": ids * 2, "labels": labels * 2, "seq_lengths": [5, 5]},
        {"input_ids": ids, "labels": [-100] * 5},
    ]
    table = pyarrow.table({"input_ids": [ids, ids], "labels": [labels, None], "text": [None] * 2})
    names = [
        workspace.write("a.jsonl", encode_json_lines(records)),
        workspace.write("b.csv", f'input_ids,loss_mask\n"{ids}","{mask}"\n'),
        workspace.write("c.parquet", serialize_table(pyarrow.parquet.ParquetWriter, table)),
    ]
    assert workspace.prepare(*names, tokenizer="bytes") == [ids] * 12
    assert read_documents(workspace.out, "loss_mask") == [mask] * 11 + [[1] * 5]
    assert "skipped 1 record of input_ids with no target" in workspace.result.stderr
    with h5py.File(workspace.out) as file:
        assert file.attrs["stop_token_ids"].tolist() == [257]


INVALID_INPUTS = {
    "no-column.csv": ("id,body\n1,a\n", r':1: there is no field "text".*: id, body'),
    "no-suffix": ("id,body\n1,a\n2,b\n", r':1: there is no field "text"'),
    "two-columns.csv": ("text,text\na,b\n", r':1: 2 columns are named "text"'),
    "long-row.csv": ('id,text\n1,"a\nb"\n2,c, d\n', r":4: the row has 3 fields"),
    "short-row.csv": ("id,text,score\n1,a,2\n2,cut of", r":3: the row has 2 fields"),
    "open-quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', r":3: not valid CSV"),
    "truncated.arrow": (serialize_table(pyarrow.ipc.new_stream)[:-20], r": it is truncated"),
    "truncated.zst": (compress_with_long_window(b"text") * 2 + b"\x28\xb5", r": it is truncated"),
    "no-checksum.zst": (compress_with_long_window(b"text")[:-4], r": it is truncated .*incomplete"),
    "image.jsonl": ('{"text": [{"type": "image", "url": "a"}]}', r':1: "text" has the part'),
    "large-id.jsonl": ('{"input_ids": [1, 258]}', r":1: input_ids\[1\] is 258.* 0 to 257"),
    "negative-id.jsonl": ('{"input_ids": [-1, 2]}', r":1: input_ids\[0\] is -1"),
    "nested-ids.jsonl": ('{"input_ids": [[1, 2]]}', r':1: "input_ids" must be a list of integers'),
    "shifted.jsonl": ('{"input_ids": [1, 2], "labels": [2, -100]}', r":1: labels\[0\] is 2"),
    "short-mask.jsonl": ('{"input_ids": [1, 2], "loss_mask": [1]}', r':1: "loss_mask" has 1 '),
    "weights.jsonl": ('{"input_ids": [1, 2], "loss_mask": [1, 0.5]}', r":1: .*0 or 1, not 0.5"),
}


@pytest.mark.parametrize(
    "name", mark_slow_except(INVALID_INPUTS, "no-column.csv", "no-checksum.zst", "large-id.jsonl")
)
def test_invalid_record_is_rejected_with_its_location(workspace, name):
    content, pattern = INVALID_INPUTS[name]
    message = workspace.expect_error(workspace.write(name, content), tokenizer="bytes")
    assert re.search(re.escape(name) + pattern, message)
