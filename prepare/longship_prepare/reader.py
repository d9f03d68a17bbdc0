"""Reads files as a stream of documents: a text file is one, and so is each record of the others."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longship_prepare import InputError
from longship_prepare.arrow_records import read_arrow_records, read_parquet_records
from longship_prepare.csv_records import read_csv_records
from longship_prepare.formats import Format, detect_format
from longship_prepare.records import AS_TEXT_HINT, Document, Text, parse_record
from longship_prepare.streams import InputStream, open_input
from longship_prepare.text_decoding import decode_blocks, decode_head, split_lines


def _read_json_records(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
    decoder, name = json.JSONDecoder(strict=False), str(path)
    for line_number, line in enumerate(lines, 1):
        # Concatenated files keep their byte order marks.
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            reason = re.sub(r"line \d+ | \(char \d+\)", "", str(error))
            raise InputError(
                f"{name}:{line_number}: not valid JSON ({reason}): each line must hold one "
                f"complete object. {AS_TEXT_HINT}"
            ) from None
        yield f"{name}:{line_number}", record


@dataclass
class Reader:
    text_field: str | None  # --text-field
    as_text: bool  # --as-text
    verbatim: bool  # 8-bit text files keep every byte
    vocab_size: int
    format_counts: Counter[Format] = field(default_factory=Counter)
    _finished_bytes: int = 0  # of the files before _stream
    _stream: InputStream | None = None

    def get_bytes_read(self) -> int:
        return self._finished_bytes + (self._stream.position if self._stream else 0)

    def read_documents(self, paths: list[Path]) -> Iterator[Document]:
        for path in paths:
            with open_input(path) as stream:
                self._finished_bytes, self._stream = self.get_bytes_read(), stream
                yield from self._read_file(stream)

    def _read_file(self, stream: InputStream) -> Iterator[Document]:
        file_format = detect_format(stream, self.text_field, self.as_text)
        self.format_counts[file_format] += 1
        if file_format is Format.TEXT:
            yield Text(decode_blocks(stream.path, stream.blocks, self.verbatim), str(stream.path))
            return
        is_columnar = file_format is not Format.JSON_LINES
        for location, record in self._read_records(stream, file_format):
            yield from parse_record(record, location, self.text_field, self.vocab_size, is_columnar)

    def _read_records(self, stream: InputStream, file_format: Format) -> Iterator[tuple[str, Any]]:
        if file_format is Format.PARQUET:
            return read_parquet_records(stream, self.text_field)
        if file_format is Format.ARROW:
            return read_arrow_records(stream, self.text_field)
        lines = split_lines(decode_blocks(stream.path, stream.blocks))
        if file_format is Format.CSV:
            return read_csv_records(stream.path, decode_head(stream.head), lines, self.text_field)
        return _read_json_records(stream.path, lines)
