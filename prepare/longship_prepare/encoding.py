"""Turns documents into ids, in batches of a bounded size that keep every core busy."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from longship_prepare.chat import ChatFormat
from longship_prepare.conversation import Conversation
from longship_prepare.records import Document, Text
from longship_prepare.segments import (
    OVERLAP_CHARACTERS,
    Segment,
    SegmentJoiner,
    can_cut_words,
    split_text,
)
from longship_prepare.token_records import TokenIds
from longship_prepare.tokenizer import Tokenizer

BATCH_CHARACTERS = min(max(4, len(os.sched_getaffinity(0))), 64) << 18
ITEM_COST = 64  # in characters, so that a batch of very short documents is bounded too
SUFFIX_SEARCH_TOKENS = 16
TARGET_RUN_END = re.compile(b"\1(?!\1)")

BatchItem = Segment | Conversation | TokenIds
EncodedBatch = tuple[list[BatchItem], list[list[int]], list[TokenIds | None]]


class EncodedPart(NamedTuple):
    """A document, or a consecutive part of one."""

    ids: list[int]
    mask: bytes | None  # None where every token is a target
    is_last: bool  # of its document


def _count_characters(item: BatchItem) -> int:
    if isinstance(item, Segment):
        return len(item.text)
    return len(item.ids) if isinstance(item, TokenIds) else item.count_characters()


class Encoder:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, end_id: int | None) -> None:
        self._tokenizer, self._chat_format = tokenizer, chat_format
        self._suffix = list(tokenizer.suffix)
        if end_id is not None and self._suffix[-1:] != [end_id]:
            self._suffix.append(end_id)
        self._can_cut_words = can_cut_words(tokenizer)
        self._joiner = SegmentJoiner(tokenizer)
        self._special_ids = {
            *self._suffix[-1:],
            *(ids[-1] for ids in tokenizer.encode(tokenizer.special_tokens) if ids),
        }
        self._newline_ids = tokenizer.encode(["\n"])[0][-1:]
        self._stop_token_ids: set[int] = set()
        self.skipped_count = 0  # records of input_ids with no target

    def get_stop_token_ids(self) -> set[int]:
        """Returns the ids that have ended a run of targets as a stop token."""
        return self._stop_token_ids | self._chat_format.stop_token_ids

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[EncodedPart]:
        """In order. `tokenizers` releases the GIL, so this thread reads and writes meanwhile."""
        with ThreadPoolExecutor(2) as workers:
            pending: deque[Future[EncodedBatch]] = deque()
            for batch in self._make_batches(documents):
                pending.append(workers.submit(self._encode_batch, batch))
                if len(pending) > 2:
                    yield from self._finish_batch(*pending.popleft().result())
            while pending:
                yield from self._finish_batch(*pending.popleft().result())

    def _make_batches(self, documents: Iterable[Document]) -> Iterator[list[BatchItem]]:
        batch: list[BatchItem] = []
        character_count = 0
        for document in documents:
            for item in self._split_document(document):
                batch.append(item)
                character_count += _count_characters(item) + ITEM_COST
                if character_count >= BATCH_CHARACTERS:
                    yield batch
                    batch, character_count = [], 0
        yield batch

    def _split_document(self, document: Document) -> Iterable[BatchItem]:
        if isinstance(document, Text):
            return split_text(document.blocks, document.location, self._can_cut_words)
        return [document]

    def _encode_batch(self, batch: list[BatchItem]) -> EncodedBatch:
        texts = [item.text for item in batch if isinstance(item, Segment)]
        conversations = [item for item in batch if isinstance(item, Conversation)]
        results = self._chat_format.encode_batch(conversations)
        return (
            batch,
            self._tokenizer.encode(texts),
            [TokenIds(result.ids, result.mask) if result else None for result in results],
        )

    def _finish_batch(
        self, batch: list[BatchItem], texts: list[list[int]], conversations: list[TokenIds | None]
    ) -> Iterator[EncodedPart]:
        text_iterator, conversation_iterator = iter(texts), iter(conversations)
        for item in batch:
            if isinstance(item, Segment):
                yield self._finish_segment(item, next(text_iterator))
            elif isinstance(item, Conversation):
                if conversation := next(conversation_iterator):
                    yield EncodedPart(conversation.ids, conversation.mask, True)
            elif 1 in item.mask[1:]:
                self._record_stop_tokens(item)
                yield EncodedPart(item.ids, item.mask, True)
            else:
                self.skipped_count += 1

    def _record_stop_tokens(self, document: TokenIds) -> None:
        """Records a special token that ends a run of targets, or precedes its final newline."""
        for match in TARGET_RUN_END.finditer(document.mask):
            index = match.start()
            if index and document.ids[index] in self._newline_ids and document.mask[index - 1]:
                index -= 1
            self._stop_token_ids |= self._special_ids & {document.ids[index]}

    def _finish_segment(self, segment: Segment, ids: list[int]) -> EncodedPart:
        """Adds the start and end tokens that the text does not have already."""
        prefix = self._tokenizer.prefix
        prefix = prefix if segment.is_first and ids[: len(prefix)] != prefix else []
        suffix = self._get_missing_suffix(segment.text, ids) if segment.is_last else []
        self._stop_token_ids.update(self._suffix[-1:])
        return EncodedPart(
            prefix + self._joiner.add_segment(segment, ids) + suffix, None, segment.is_last
        )

    def _get_missing_suffix(self, text: str, ids: list[int]) -> list[int]:
        """Ignores whitespace after the end token, such as the final newline of a file."""
        if set(self._suffix).isdisjoint(ids[-SUFFIX_SEARCH_TOKENS:]):
            return self._suffix
        (ids,) = self._tokenizer.encode([text.rstrip()[-OVERLAP_CHARACTERS:]])
        if ids and ids[-1] in self._suffix:
            return self._suffix[self._suffix.index(ids[-1]) + 1 :]
        return self._suffix
