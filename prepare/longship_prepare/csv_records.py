"""Reads CSV and TSV: a header row that names the columns, then one record for each row."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from longship_prepare import InputError, format_count, print_warning
from longship_prepare.records import AS_TEXT_HINT, get_content_fields, select_columns
from longship_prepare.text_decoding import split_lines

DELIMITERS = ",\t;|"
NO_DELIMITER = "\x1f"  # for a single column, whose text may hold any delimiter unquoted
HEADER_SEARCH_LINES = 16
COLUMN_NAME = re.compile(r"([^\W\d][\w.:-]*)?")

csv.field_size_limit(sys.maxsize)


class Header(NamedTuple):
    line_index: int  # the lines before it are a title, comments or Excel's `sep=;`
    names: list[str]
    delimiter: str
    has_padding: bool  # spaces follow each delimiter

    def create_reader(self, lines: Iterable[str], quoting: Any = csv.QUOTE_MINIMAL) -> Any:
        """Returns a reader of the rows after the header. `lines` starts at the file's first."""
        return csv.reader(
            islice(lines, self.line_index + 1, None),
            delimiter=self.delimiter,
            skipinitialspace=self.has_padding,
            quoting=quoting,
            strict=True,
        )


def _parse_header(line: str, line_index: int, delimiter: str, fields: set[str]) -> Header:
    cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True))
    names = [cell.strip() for cell in cells]
    # "Text" stands for "text", unless another column has the exact name.
    inexact_fields = {field.lower(): field for field in fields.difference(names)}
    names = [inexact_fields.get(name.lower(), name) for name in names]
    if len(names) < 2:
        return Header(line_index, names, NO_DELIMITER, False)
    return Header(line_index, names, delimiter, line.count(delimiter + " ") == len(names) - 1)


def _find_header(head: str, text_field: str | None, line_count: int) -> Header:
    """Returns the first of `line_count` lines that names a content field, or else the first."""
    fields = get_content_fields(text_field)
    candidates: list[Header] = []
    for line_index, line in enumerate(head.split("\n", line_count)[:line_count]):
        headers = [_parse_header(line, line_index, delimiter, fields) for delimiter in DELIMITERS]
        headers.sort(key=lambda header: -len(header.names))
        for header in headers:
            if fields.intersection(header.names) and (len(header.names) > 1 or not candidates):
                return header
        if line.strip():
            candidates.append(headers[0])
        is_table_row = sum(map(bool, headers[0].names)) > 2 and not line.startswith("#")
        if is_table_row:
            break
    return candidates[0] if candidates else Header(0, [], NO_DELIMITER, False)


def _count_regular_rows(head: str, header: Header, quoting: Any = csv.QUOTE_MINIMAL) -> int:
    """Counts the rows in `head`, or returns 0 if one is malformed or has another width."""
    reader = header.create_reader(split_lines([head]), quoting)
    widths = []
    try:
        for row in filter(None, reader):
            widths.append(len(row))
    except csv.Error:
        if reader.line_num + header.line_index < head.count("\n"):
            return 0
    # The last row may continue after `head`.
    is_regular = set(widths[:-1]) <= {len(header.names)}
    return len(widths) if is_regular else 0


def _has_csv_suffix(path: Path) -> bool:
    return bool(re.search(r"\.[ct]sv(\.(gz|zstd?|xz|bz2))?$", path.name, re.IGNORECASE))


def is_csv(path: Path, head: str, text_field: str | None) -> bool:
    """True for a name in .csv or .tsv, or for a first line that can only be a header."""
    if _has_csv_suffix(path):
        return True
    header = _find_header(head, text_field, line_count=1)
    if text_field in header.names:
        return True
    if not any(header.names[1:]) or header.has_padding:
        return False
    has_identifiers = all(map(COLUMN_NAME.fullmatch, header.names))
    if get_content_fields(text_field).intersection(header.names):
        return has_identifiers or _count_regular_rows(head, header) > 0
    # With no column to read, the file is then rejected by name.
    is_likely_table = has_identifiers and bool(text_field or not path.suffix)
    return is_likely_table and _count_regular_rows(head, header) > 1


def _choose_quoting(head: str, header: Header) -> Any:
    """Spreadsheets quote TSV as they do CSV, but in other TSV a quote is an ordinary character."""
    if header.delimiter == "\t" and (
        _count_regular_rows(head, header, csv.QUOTE_NONE) > _count_regular_rows(head, header)
    ):
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _read_rows(
    path: Path, head: str, lines: Iterable[str], header: Header
) -> Iterator[tuple[str, list[str]]]:
    """Yields each row with the location of its first line."""
    reader = header.create_reader(lines, _choose_quoting(head, header))
    while True:
        location = f"{path}:{header.line_index + reader.line_num + 2}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{location}: not valid CSV ({error}): a quoted field must end with a quote, and "
                f"a quote inside it must be doubled. {AS_TEXT_HINT}"
            ) from None
        if row is None:
            return
        yield location, row


def read_csv_records(
    path: Path, head: str, lines: Iterable[str], text_field: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the location and the record of each row. `head` is the start of `lines`."""
    header = _find_header(head, text_field, HEADER_SEARCH_LINES)
    select_columns(header.names, text_field, f"{path}:{header.line_index + 1}")
    content_fields = get_content_fields(text_field).intersection(header.names)
    column_count, empty_count = len(header.names), 0
    for location, row in _read_rows(path, head, lines, header):
        # Concatenated files repeat the header, with its byte order mark.
        cells = [cell.lstrip("\ufeff").strip() for cell in row]
        if not any(cells) or cells == header.names:
            continue
        if len(row) < column_count or any(cells[column_count:]):
            raise InputError(
                f"{location}: the row has {format_count(len(row), 'field')}, but the header has "
                f"{column_count}: quote any field with {header.delimiter!r} or a newline"
            )
        record = dict(zip(header.names, row, strict=False))
        if any(record[field] for field in content_fields):
            yield location, record
        else:
            empty_count += 1
    if empty_count:
        print_warning(f"{path}: skipped {format_count(empty_count, 'row')} with no text")
