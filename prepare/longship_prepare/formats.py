"""Determines the format of an input from its first block and its name."""

import re
from enum import Enum

from longship_prepare import InputError
from longship_prepare.csv_records import is_csv
from longship_prepare.records import AS_TEXT_HINT
from longship_prepare.streams import InputStream
from longship_prepare.text_decoding import decode_head

HDF5_MAGIC = b"\x89HDF\r\n"
ARROW_FILE_MAGIC = b"ARROW1\0\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

UNSUPPORTED_FORMATS = {
    HDF5_MAGIC: "an HDF5 file, and a token file needs no preparing",
    b"MMIDIDX\0": "a Megatron index, which data.train takes as it is",
    (20240520).to_bytes(4, "little"): "an llm.c shard, which data.train takes as it is",
    (20240801).to_bytes(4, "little"): "an llm.c shard, which data.train takes as it is",
    b"PK\3\4": "a zip archive: unpack it, or if it is a spreadsheet, save it as CSV",
    b"%PDF-": "a PDF file: extract its text",
    b"version https://git-lfs.": "a Git LFS pointer: fetch the data with `git lfs pull`",
}


class Format(Enum):
    TEXT = "text"
    JSON_LINES = "JSON Lines"
    CSV = "CSV or TSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"


def _is_json_lines(stream: InputStream, head: str) -> bool:
    """True in case of doubt: a bad record is then rejected, and not trained on as text."""
    if re.match(r'\s*\[\s*\{\s*"', head):
        raise InputError(
            f"{stream.path} is a JSON array: turn it into JSON Lines with `jq -c '.[]'`. "
            + AS_TEXT_HINT
        )
    if {".jsonl", ".ndjson"} & {suffix.lower() for suffix in stream.path.suffixes}:
        return True
    object_start = re.compile(r'\s*\{\s*"')
    lines = [line for line in head.split("\n") if line.strip()]
    object_count = sum(1 for line in lines if object_start.match(line))
    return bool(object_start.match(head)) or 2 * object_count > len(lines)


def detect_format(stream: InputStream, text_field: str | None, as_text: bool) -> Format:
    """`text_field` and `as_text` are the values of --text-field and --as-text."""
    for magic, description in UNSUPPORTED_FORMATS.items():
        if stream.head.startswith(magic):
            raise InputError(f"{stream.path} is {description}")
    if stream.head.startswith(b"PAR1\x15"):
        return Format.PARQUET
    if stream.head.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
        return Format.ARROW
    if as_text:
        return Format.TEXT
    head = decode_head(stream.head)
    if _is_json_lines(stream, head):
        return Format.JSON_LINES
    return Format.CSV if is_csv(stream.path, head, text_field) else Format.TEXT
