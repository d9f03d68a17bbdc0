"""Reads a file or a pipe as blocks of bytes, and decompresses it."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow
import zstandard

from longship_prepare import InputError, format_exception

BLOCK_BYTES = 1 << 16
ZSTD_MAX_WINDOW_BYTES = 1 << 31  # that of `zstd --long=31`
ZSTD_INPUT_BYTES = 1 << 10  # for each call, which bounds its output to 32 MiB


class BlockStream(io.RawIOBase):
    """A file object over an iterable of blocks."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._pending = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(next(self._blocks, b""))
        byte_count = min(len(buffer), len(self._pending))
        buffer[:byte_count] = self._pending[:byte_count]
        self._pending = self._pending[byte_count:]
        return byte_count


def open_blocks(blocks: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(BlockStream(blocks))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turns a failure to read or decompress `path` into an input error that names it."""
    try:
        yield
    except (
        OSError,
        EOFError,
        UnicodeError,
        zlib.error,
        lzma.LZMAError,
        zstandard.ZstdError,
        pyarrow.ArrowException,
    ) as error:
        hint = "" if getattr(error, "errno", None) else "it is truncated or corrupt: "
        raise InputError(f"cannot read {path}: {hint}{format_exception(error)}") from None


def _decompress_zstd(file: io.BufferedReader) -> Iterator[bytes]:
    """Decodes frame by frame, because zstandard's stream_reader accepts a truncated frame."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=ZSTD_MAX_WINDOW_BYTES)
    data = file.read(ZSTD_INPUT_BYTES)
    while data:
        frame = decompressor.decompressobj()
        yield frame.decompress(data)
        while not frame.eof:
            if not (data := file.read(ZSTD_INPUT_BYTES)):
                raise EOFError("the last zstd frame is incomplete")
            yield frame.decompress(data)
        data = frame.unused_data or file.read(ZSTD_INPUT_BYTES)


_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    # pzstd writes a skippable frame first.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: open_blocks(_decompress_zstd(file)),
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d1AY": bz2.open,
}


class InputStream:
    """The decompressed content of `file`, whose first block is known even if it is a pipe."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path, self.file = path, file
        self.position = 0  # in the stored bytes, for the progress bar
        self.is_compressed = False
        self._set_blocks(self._read_stored_blocks())
        for magic, open_decompressed in _DECOMPRESSORS.items():
            if re.match(magic, self.head):
                self.is_compressed = True
                self._set_blocks(self._read_blocks(open_decompressed(open_blocks(self.blocks))))
                break

    def _set_blocks(self, blocks: Iterator[bytes]) -> None:
        self.head = next(blocks, b"")
        self.blocks: Iterator[bytes] = chain([self.head], blocks)

    def _read_blocks(self, file: Any) -> Iterator[bytes]:
        with translate_read_errors(self.path):
            while block := file.read(BLOCK_BYTES):
                yield block

    def _read_stored_blocks(self) -> Iterator[bytes]:
        for block in self._read_blocks(self.file):
            self.position += len(block)
            yield block


@contextmanager
def open_input(path: Path) -> Iterator[InputStream]:
    with translate_read_errors(path), path.open("rb") as file:
        yield InputStream(path, file)
