"""The tokenizers: Hugging Face's, from the hub or from files, and the built-in `bytes`."""

from abc import ABC, abstractmethod
from typing import Any

import tokenizers

from longship_prepare import InputError
from longship_prepare.tokenizer_files import load_hugging_face_tokenizer, parse_json_file

Span = tuple[int, int]  # of characters: the first, and the one after the last

BYTES_BEGIN, BYTES_END, BYTES_VOCAB = 256, 257, 258  # as in data/tokenizer_record.h


class Tokenizer(ABC):
    vocab_size: int
    prefix: list[int]  # the ids that the tokenizer itself puts before a text
    suffix: list[int]  # and after it
    chat_prefix: list[int]  # before a conversation; a Hugging Face template writes its own
    named_tokens: dict[str, str]  # "eos_token" and the like, for chat templates
    special_tokens: list[str]
    # The ids of all added tokens but whitespace: some models leave `special` off role tokens.
    control_token_ids: dict[str, int]
    escapes_control_tokens = False  # apply_chat_template encodes those in messages as plain text

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, without `prefix` and `suffix`."""

    @abstractmethod
    def encode_with_spans(self, texts: list[str]) -> list[tuple[list[int], list[Span]]]:
        """Returns the ids of each text, and the character span of each id."""

    @abstractmethod
    def get_end_id(self, token: str | None) -> int:
        """Returns the id of `token`, or of the tokenizer's end token if `token` is None."""

    def get_chat_template(self, tools: list[Any] | None) -> str | None:
        """Returns the source of the template for a conversation with these tools, if any."""
        return None


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        self.vocab_size = BYTES_VOCAB
        self.prefix, self.suffix, self.chat_prefix = [BYTES_BEGIN], [], [BYTES_BEGIN]
        self.named_tokens, self.special_tokens, self.control_token_ids = {}, [], {}

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode(errors="surrogateescape")) for text in texts]

    def encode_with_spans(self, texts: list[str]) -> list[tuple[list[int], list[Span]]]:
        spans = [[(i, i + 1) for i, c in enumerate(text) for _ in c.encode()] for text in texts]
        return list(zip(self.encode(texts), spans, strict=True))

    def get_end_id(self, token: str | None) -> int:
        if token is not None:
            raise InputError("the tokenizer `bytes` ends a document with id 257: omit --eos-token")
        return BYTES_END


def find_added_ids(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor puts before a text, and those after it."""
    one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
    probe = backend.post_process(one_token)
    index = probe.special_tokens_mask.index(0)
    return probe.ids[:index], probe.ids[index + 1 :]


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str) -> None:
        self.name, self.loaded = name, load_hugging_face_tokenizer(name)
        self.backend = self.loaded.backend
        self.backend.no_truncation()
        self.backend.no_padding()
        self.named_tokens = self.loaded.pretrained.special_tokens_map
        self.escapes_control_tokens = self.loaded.pretrained.sanitize_control_tokens
        added = sorted(self.backend.get_added_tokens_decoder().items())
        self.special_tokens = [token.content for _, token in added if token.special]
        self.control_token_ids = {t.content: i for i, t in added if t.content.strip()}
        self.vocab_size = max(self.backend.get_vocab().values(), default=0) + 1
        # `prefix` and `suffix` enclose a complete text, and not each of its segments.
        self.prefix, self.suffix = find_added_ids(self.backend)
        self.chat_prefix = []
        self._post_processor, self.backend.post_processor = self.backend.post_processor, None

    def serialize_backend(self) -> str:
        """Returns a tokenizer.json that produces these ids. No other thread may be encoding."""
        self.backend.post_processor = self._post_processor
        serialized = self.backend.to_str()
        self.backend.post_processor = None
        return serialized

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]

    def encode_with_spans(self, texts: list[str]) -> list[tuple[list[int], list[Span]]]:
        return [(encoding.ids, encoding.offsets) for encoding in self.backend.encode_batch(texts)]

    def get_end_id(self, token: str | None) -> int:
        token = token or self.named_tokens.get("eos_token")
        found = self.backend.token_to_id(token) if token else None
        if not token:
            found = parse_json_file(self.loaded.files, "config.json").get("eos_token_id")
        if isinstance(found, int) and 0 <= found < self.vocab_size:
            return found
        problem = f'has no token "{token}"' if token else "defines no end token"
        raise InputError(
            f"the tokenizer {self.name} {problem}: name one with --eos-token, or give --no-eos. "
            f"Its special tokens include: {' '.join(self.special_tokens[:8]) or 'none'}"
        )

    def get_chat_template(self, tools: list[Any] | None) -> str | None:
        try:
            return self.loaded.pretrained.get_chat_template(tools=tools)
        except ValueError:  # it has no template, or several and no default
            return None


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
