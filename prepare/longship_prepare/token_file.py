"""Writes a token file under a hidden temporary name, and renames it once it is complete."""

import os
import uuid
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from longship_prepare import InputError, format_exception
from longship_prepare.formats import HDF5_MAGIC

CHUNK_ENTRIES = 1 << 13  # the trainer reads a whole chunk for each segment of a document
BUFFER_TOKENS = 1 << 18
METADATA_CACHE_BYTES = 1 << 16  # by default, HDF5 caches the index of all chunks


def is_token_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as stream:
        if stream.read(len(HDF5_MAGIC)) == HDF5_MAGIC:
            with h5py.File(path, locking=False) as file:
                return "tokens" in file and "offsets" in file
    return False


def check_output(path: Path, inputs: list[Path], force: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.is_dir() or not (path.is_symlink() or path.is_file()):
        raise InputError(f"{path} is a directory or a device: name a file, such as tokens.h5")
    if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
        raise InputError(f"{path} is among the inputs: choose another output path")
    if not force:
        raise InputError(f"{path} exists: choose another name, or replace it with --force")


class TokenFile:
    def __init__(self, path: Path, tokenizer: str, vocab_size: int) -> None:
        self.path = path
        self.partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # With no cache, a full disk fails the write, and not a destructor.
            self.file = h5py.File(self.partial, "x", locking=False, rdcc_nbytes=0)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else format_exception(error)
            raise InputError(f"cannot write {path}: {reason}") from None
        cache = self.file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = METADATA_CACHE_BYTES
        self.file.id.set_mdc_config(cache)
        self.file.attrs.update(tokenizer=tokenizer, vocab_size=vocab_size)
        self._create_dataset("tokens", "uint16" if vocab_size <= 1 << 16 else "uint32")
        self._create_dataset("offsets", "int64")
        self.document_count = self.token_count = 0  # without the open document
        self._stored_count = 0  # tokens before the buffers
        self._ids, self._mask, self._offsets = array("I"), bytearray(), array("q", [0])

    def _create_dataset(self, name: str, dtype: str, **options: Any) -> None:
        self.file.create_dataset(
            name, (0,), dtype, maxshape=(None,), chunks=(CHUNK_ENTRIES,), **options
        )

    def _write_dataset(self, name: str, first: int, values: Any) -> None:
        dataset = self.file[name]
        dataset.resize((first + len(values),))
        dataset[first:] = np.asarray(values, dataset.dtype)

    def _flush(self) -> None:
        # The fill value covers the tokens that were stored before the first masked one.
        if 0 in self._mask and "loss_mask" not in self.file:
            self._create_dataset("loss_mask", "uint8", fillvalue=1)
        self._write_dataset("tokens", self._stored_count, self._ids)
        if "loss_mask" in self.file:
            self._write_dataset("loss_mask", self._stored_count, self._mask)
        self._write_dataset("offsets", self.document_count + 1 - len(self._offsets), self._offsets)
        self._stored_count += len(self._ids)
        self._ids, self._mask, self._offsets = array("I"), bytearray(), array("q")

    def _read_tokens(self, start: int, end: int) -> Iterator[tuple[Any, bytes | None, bool]]:
        """Yields the ids and the mask of stored tokens in parts, each with whether it is last."""
        for first in range(start, max(end, start + 1), BUFFER_TOKENS):
            part = slice(first, min(first + BUFFER_TOKENS, end))
            mask = self.file["loss_mask"][part].tobytes() if "loss_mask" in self.file else None
            yield self.file["tokens"][part].tolist(), mask, part.stop == end

    def read_documents(self) -> Iterator[tuple[list[int], bytes | None, bool]]:
        """Yields every document in parts: the ids, the mask, and whether the part is its last."""
        self._flush()
        for first in range(0, self.document_count, CHUNK_ENTRIES):
            offsets = self.file["offsets"][first : first + CHUNK_ENTRIES + 1].tolist()
            for start, end in pairwise(offsets):
                yield from self._read_tokens(start, end)

    def append_tokens(self, ids: Iterable[int], mask: bytes | None) -> None:
        """Extends the open document. A `mask` of None makes every token a target."""
        self._ids.extend(ids)
        self._mask += b"\1" * (len(self._ids) - len(self._mask)) if mask is None else mask
        if len(self._ids) + len(self._offsets) >= BUFFER_TOKENS:
            self._flush()

    def count_open_tokens(self) -> int:
        return self._stored_count + len(self._ids) - self.token_count

    def end_document(self) -> None:
        self.token_count += self.count_open_tokens()
        self.document_count += 1
        self._offsets.append(self.token_count)

    def discard_document(self) -> None:
        self._stored_count = min(self._stored_count, self.token_count)
        start = self.token_count - self._stored_count
        del self._ids[start:], self._mask[start:]

    def move_document(self, destination: "TokenFile") -> None:
        """Ends the open document in `destination`, and discards it here."""
        if self._stored_count > self.token_count:
            for ids, mask, _ in self._read_tokens(self.token_count, self._stored_count):
                destination.append_tokens(ids, mask)
        start = max(0, self.token_count - self._stored_count)
        destination.append_tokens(self._ids[start:], bytes(self._mask[start:]))
        destination.end_document()
        self.discard_document()

    def finish(self) -> None:
        self._flush()
        self.file.close()
        with self.partial.open("rb") as file:
            os.fsync(file.fileno())

    def publish(self, force: bool) -> None:
        """Renames the file to `path`. A symbolic link at `path` is replaced, not followed."""
        check_output(self.path, [], force)
        self.partial.replace(self.path)

    def remove_partial_file(self) -> None:
        self.partial.unlink(missing_ok=True)
        with suppress(OSError, RuntimeError):  # after a failed write, the close fails too
            self.file.close()
