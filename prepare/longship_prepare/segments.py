"""Cuts a long text into overlapping segments, and joins their ids into those of the whole text.

`tokenizers` takes about a hundred bytes for each character and one core for each text, so a long
text is encoded in segments. Two consecutive segments are joined at a token inside their overlap,
and only if both gave the same tokens around it. For BPE that is exact even inside a word: a
sequence is the encoding of its text if each pair of adjacent tokens is the encoding of its own.
"""

import operator
import re
from collections.abc import Iterable, Iterator
from itertools import compress, count
from typing import NamedTuple

import tokenizers

from longship_prepare import InputError
from longship_prepare.tokenizer import HuggingFaceTokenizer, Tokenizer

# A multiple of the usual token lengths in a run of one character: 3 digits, or a power of 2.
SEGMENT_CHARACTERS = 3 << 15
OVERLAP_CHARACTERS = 1 << 10
MAX_SHIFT = OVERLAP_CHARACTERS // 4
WORD_END = re.compile(r"\S\s")


class Segment(NamedTuple):
    text: str  # unless is_first, it starts with the last OVERLAP_CHARACTERS of the previous one
    is_first: bool
    is_last: bool
    location: str


def can_cut_words(tokenizer: Tokenizer) -> bool:
    """Unigram and WordPiece choose the tokens of a word from all of it."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return True
    return isinstance(tokenizer.backend.model, tokenizers.models.BPE)


def _has_word_end_in_overlap(chunk: str) -> bool:
    return bool(WORD_END.search(chunk[-OVERLAP_CHARACTERS + MAX_SHIFT : -MAX_SHIFT]))


def split_text(blocks: Iterable[str], location: str, within_words: bool) -> Iterator[Segment]:
    parts: list[str] = []
    buffer, is_first, ends_in_blank_line = "", True, False
    for block in blocks:
        buffer, start = buffer + block, 0
        while len(buffer) - start > SEGMENT_CHARACTERS + OVERLAP_CHARACTERS:
            parts.append(chunk := buffer[start : start + SEGMENT_CHARACTERS])
            start += SEGMENT_CHARACTERS
            # Pre-tokenizers match from a newline through the last one of the whitespace, however
            # far that is, so a long indentation is never cut.
            _, newline, last_line = chunk.rpartition("\n")
            ends_in_blank_line = not last_line.strip() and (bool(newline) or ends_in_blank_line)
            if ends_in_blank_line and len(last_line) > MAX_SHIFT:
                continue
            if within_words or _has_word_end_in_overlap(chunk):
                yield Segment("".join(parts), is_first, False, location)
                parts, is_first = [chunk[-OVERLAP_CHARACTERS:]], False
        buffer = buffer[start:]
    yield Segment("".join([*parts, buffer]), is_first, True, location)


def _count_common_prefix(first: list[int], second: list[int]) -> int:
    mismatches = compress(count(), map(operator.ne, first, second))
    return next(mismatches, min(len(first), len(second)))


class SegmentJoiner:
    """Takes the segments of each text in order, and returns ids once they are final."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._text = ""  # the pending segment
        self._ids: list[int] = []  # its encoding
        self._emitted_count = 0  # of _ids, which the previous segment's ids stand for
        self._extensions: list[str] = []  # text after _text, where no cut was valid
        self._extension_length = 0
        self._shift = 0  # that succeeded last

    def add_segment(self, segment: Segment, ids: list[int]) -> list[int]:
        """`ids` is the encoding of `segment.text` alone."""
        final_ids: list[int] | None = []
        if segment.is_first:
            self._text, self._ids, self._emitted_count = segment.text, ids, 0
        elif self._extensions or (final_ids := self._try_cut(segment.text, ids)) is None:
            self._extend_pending(segment)
        final_ids = final_ids or []
        return final_ids + self._ids[self._emitted_count :] if segment.is_last else final_ids

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode([text])[0]

    def _try_cut(self, text: str, ids: list[int]) -> list[int] | None:
        """Makes `text` the pending segment and returns the previous one's ids, if they agree.

        In periodic text, the tokens depend on where the encoding starts. The start of `text` is
        then shifted until its tokens align with those of the pending segment.
        """
        for shift in dict.fromkeys([0, self._shift, *range(MAX_SHIFT)]):
            # The overlap ends where the pending segment does and starts where `text` does, so equal
            # ids at its end or at its start stand for the same characters.
            overlap_ids = self._encode_text(text[shift:OVERLAP_CHARACTERS])
            overlap_count = len(overlap_ids)
            start = overlap_count - _count_common_prefix(
                overlap_ids[::-1], self._ids[: -overlap_count - 1 : -1]
            )
            if start > overlap_count // 4:
                continue
            shifted_ids = self._encode_text(text[shift:]) if shift else ids
            end = _count_common_prefix(overlap_ids, shifted_ids[:overlap_count])
            cut = (start + end) // 2
            final_count = len(self._ids) - overlap_count + cut
            if end - start < max(2, overlap_count // 2) or final_count <= self._emitted_count:
                return None
            final_ids = self._ids[self._emitted_count : final_count]
            self._text, self._ids, self._emitted_count = text[shift:], shifted_ids, cut
            self._shift = shift or self._shift
            return final_ids
        return None

    def _extend_pending(self, segment: Segment) -> None:
        """Encodes again only when the pending text has doubled, which keeps the time linear."""
        self._extensions.append(segment.text[OVERLAP_CHARACTERS:])
        self._extension_length += len(self._extensions[-1])
        if self._extension_length < len(self._text) and not segment.is_last:
            return
        self._text += "".join(self._extensions)
        self._extensions, self._extension_length = [], 0
        previous_ids, self._ids = self._ids, self._encode_text(self._text)
        joint_count = self._emitted_count + 1
        if self._emitted_count and self._ids[:joint_count] != previous_ids[:joint_count]:
            raise InputError(
                f"{segment.location}: the tokens of {self._text[:20]!r}... depend on text more "
                f"than {SEGMENT_CHARACTERS} characters later: break up that run with whitespace"
            )
