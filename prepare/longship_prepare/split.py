"""Assigns each document to training or validation by the hash of its ids.

The rule must match the trainer's, in data/split.c.
"""

from array import array
from collections.abc import Callable, Iterable

import xxhash

from longship_prepare.encoding import EncodedPart
from longship_prepare.token_file import TokenFile

HASH_MODULUS = 1 << 64


def is_held_out(document_hash: int, valid_fraction: float) -> bool:
    return (document_hash >> 11) * 2.0**-53 < valid_fraction


class SplitWriter:
    """Writes to files[0], or to files[1] those documents whose hash satisfies `is_valid`."""

    def __init__(
        self, files: list[TokenFile], is_valid: Callable[[int], bool], min_tokens: int
    ) -> None:
        self.files, self._is_valid, self._min_tokens = files, is_valid, min_tokens
        self.dropped_count = 0  # documents with fewer than min_tokens
        self.corpus_digest = 0
        self.min_hash, self.max_hash = HASH_MODULUS, -1

    def write_documents(self, parts: Iterable[EncodedPart]) -> None:
        """A document's hash is known only at its end, so it starts out in the training file."""
        hasher, train_file = xxhash.xxh3_64(), self.files[0]
        for part in parts:
            ids = array("I", part.ids)
            hasher.update(ids)
            train_file.append_tokens(ids, part.mask)
            if part.is_last:
                self._assign_document(hasher.intdigest())
                hasher.reset()

    def _assign_document(self, document_hash: int) -> None:
        train_file = self.files[0]
        if train_file.count_open_tokens() < self._min_tokens:
            self.dropped_count += 1
            train_file.discard_document()
            return
        self.corpus_digest = (self.corpus_digest + document_hash) % HASH_MODULUS
        self.min_hash = min(self.min_hash, document_hash)
        self.max_hash = max(self.max_hash, document_hash)
        if self._is_valid(document_hash):
            train_file.move_document(self.files[1])
        else:
            train_file.end_document()

    def fill_empty_split(self, create_files: Callable[[], list[TokenFile]]) -> None:
        """If a file is empty, rewrites both so that it has the documents with the extreme hash."""
        train_file, valid_file = self.files
        if train_file.document_count and valid_file.document_count:
            return
        if train_file.document_count:
            writer = SplitWriter(create_files(), self.min_hash.__eq__, 0)
        else:
            writer = SplitWriter(create_files(), self.max_hash.__ne__, 0)
        for file in self.files:
            writer.write_documents(EncodedPart(*part) for part in file.read_documents())
            file.remove_partial_file()
        self.files = writer.files

    def finish_files(self, valid_fraction: float) -> None:
        """Records the split in each file, and closes it."""
        names = ["train", "valid"] if valid_fraction else ["all"]
        for file, name in zip(self.files, names, strict=True):
            file.file.attrs.update(
                split=name,
                valid_fraction=valid_fraction,
                corpus_digest=f"{self.corpus_digest:016x}",
            )
            file.finish()
