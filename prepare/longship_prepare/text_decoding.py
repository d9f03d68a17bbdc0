"""Decodes bytes into text, for data, templates and every other text file."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from longship_prepare import InputError, format_exception

_NUL = re.compile("\0")
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f]")


def decode_head(head: bytes) -> str:
    """Decodes a first block, which may end inside a character, for format detection only."""
    return re.sub("\r\n?", "\n", head.decode(json.detect_encoding(head), "replace"))


def _require_text(path: Path, head: bytes, encoding: str) -> None:
    # Any array of 16-bit integers decodes as UTF-16 with no byte order mark.
    binary_character = _CONTROL_CHARACTER if encoding.endswith(("-le", "-be")) else _NUL
    if binary_character.search(decode_head(head)):
        raise InputError(
            f"{path} has a zero byte at offset {head.index(0)}, so it is binary; "
            "expected text in UTF-8, or in UTF-16 or UTF-32 with a byte order mark"
        )


def decode_blocks(path: Path, blocks: Iterable[bytes], verbatim: bool = False) -> Iterator[str]:
    """Yields the text with no byte order mark and with \\n line ends. `path` names it in errors.

    The first block determines the encoding. With `verbatim`, an 8-bit file is not normalised:
    encoding the result as UTF-8 with "surrogateescape" restores its bytes.
    """
    blocks = iter(blocks)
    head = next(blocks, b"")
    blocks, encoding = chain([head], blocks), json.detect_encoding(head)
    _require_text(path, head, encoding)
    if verbatim and encoding.startswith("utf-8"):
        yield from codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        return
    newline_decoder, line_number = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for text in codecs.iterdecode(blocks, encoding):
            text = newline_decoder.decode(text)
            line_number += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        valid_text = error.object[: error.start].decode(error.encoding, "replace")
        line_number += newline_decoder.decode(valid_text, final=True).count("\n")
        raise InputError(
            f"{path}:{line_number}: cannot decode the text after {valid_text[-20:]!r} as "
            f"{error.encoding} ({error.reason}): convert the file with `iconv -f ENCODING -t UTF-8`"
        ) from None
    yield newline_decoder.decode("", final=True)


def read_text(path: Path) -> str:
    """Returns the whole of a small text file, as decode_blocks decodes it."""
    try:
        return "".join(decode_blocks(path, [path.read_bytes()]))
    except OSError as error:
        raise InputError(f"cannot read {path}: {format_exception(error)}") from None


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yields each line with its \\n, in time linear in its length however many blocks it spans."""
    parts: list[str] = []
    for block in blocks:
        *lines, remainder = block.split("\n")
        for line in lines:
            yield "".join([*parts, line, "\n"])
            parts.clear()
        parts.append(remainder)
    if last_line := "".join(parts):
        yield last_line


def require_unicode(text: str, location: str) -> None:
    """Rejects lone surrogates, such as JSON's \\ud800."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        context = text[max(0, error.start - 20) : error.start]
        raise InputError(
            f"{location}: the text is not valid Unicode after {context!r}: "
            f"U+{ord(text[error.start]):04X} is a lone surrogate"
        ) from None
