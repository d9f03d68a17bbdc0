"""Turns conversations into ids and loss masks, through the chat template."""

import json
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from longship_prepare import InputError
from longship_prepare.chat_dialect import Dialect, detect_dialect, make_probe_tool, wrap_tool
from longship_prepare.chat_layout import ControlTokens, Layout
from longship_prepare.chat_omissions import TaggedConversation
from longship_prepare.chat_targets import TargetFinder, Targets, TurnError
from longship_prepare.chat_template import ChatTemplate, RenderError
from longship_prepare.conversation import Conversation
from longship_prepare.messages import STANDARD_ROLES
from longship_prepare.text_decoding import read_text, require_unicode
from longship_prepare.tokenizer import Span, Tokenizer

PROBE_CACHE_SIZE = 256


class EncodedConversation(NamedTuple):
    ids: list[int]
    mask: bytes  # 1 for each target


def _compute_mask(text_length: int, target_spans: list[Span], token_spans: list[Span]) -> bytes:
    """A token is a target if any of its characters is, as in transformers."""
    is_target = np.zeros(text_length + 1, np.int32)
    for start, end in target_spans:
        is_target[start + 1 : end + 1] = 1
    target_counts = np.cumsum(is_target, out=is_target)  # before each offset
    starts, ends = np.array(token_spans, np.int64).reshape(-1, 2).T
    return (target_counts[ends] > target_counts[starts]).tobytes()


def _check_roles(conversation: Conversation, template: ChatTemplate) -> None:
    """A misspelt "assistant" would render, and would not be trained on."""
    for index, message in enumerate(conversation.messages):
        role = message["role"]
        if role not in STANDARD_ROLES and not any(q + role + q in template.source for q in "'\""):
            raise InputError(
                f'{conversation.location}: message {index + 1} has the role "{role:.40}"; expected '
                f"{', '.join(STANDARD_ROLES)}, or a role that the chat template names"
            )


def _check_rendering(conversation: Conversation, template: ChatTemplate, dialect: Dialect) -> bool:
    """Rejects an omission, and returns whether the trace of the iterations locates the turns."""
    tagged = TaggedConversation(conversation)
    variables = conversation.template_variables | {"tools": dialect.convert_tools(tagged.tools)}
    rendering = template.render(dialect.convert_messages(tagged.messages), variables)
    if part := tagged.find_omission(rendering.text):
        raise InputError(
            f"{conversation.location}: the chat template omits {part}. Give --chat-template a "
            "template that renders it, or remove it from the record (see docs/prepare.md)"
        )
    return tagged.is_traced(rendering)


class ChatFormat:
    """The template in `file`, or else the tokenizer's. Each is compiled when first needed."""

    def __init__(self, tokenizer: Tokenizer, file: Path | None, end_id: int | None) -> None:
        self.template_source = read_text(file) if file else None
        self.stop_token_ids: set[int] = set()  # that have ended a run of targets
        self.skipped_count = 0  # conversations with no target
        self.has_used_template = False
        self._tokenizer, self._end_id = tokenizer, end_id
        self._origin = str(file or "the tokenizer's chat template")
        self._control_tokens = ControlTokens(tokenizer)
        self._lock = threading.Lock()
        self._get_template = lru_cache(None)(self._compile_template)
        self._get_dialect = lru_cache(PROBE_CACHE_SIZE)(self._detect_dialect)
        self._get_layout = lru_cache(PROBE_CACHE_SIZE)(self._make_layout)
        if self.template_source is not None:
            self._get_template(self.template_source)  # so that a syntax error is reported at once

    def encode_batch(self, conversations: list[Conversation]) -> list[EncodedConversation | None]:
        """Returns None for a conversation with no target. Several threads may call it at once."""
        with self._lock:
            rendered = [self._render(conversation) for conversation in conversations]
        encodings = self._tokenizer.encode_with_spans([text for text, _ in rendered])
        results = [
            self._mask_tokens(conversation, *text, *encoding)
            for conversation, text, encoding in zip(conversations, rendered, encodings, strict=True)
        ]
        with self._lock:
            self.skipped_count += results.count(None)
        return results

    def _mask_tokens(
        self,
        conversation: Conversation,
        text: str,
        target_spans: list[Span],
        ids: list[int],
        token_spans: list[Span],
    ) -> EncodedConversation | None:
        """Also adds the start and end tokens that `ids` lacks."""
        mask = _compute_mask(len(text), target_spans, token_spans)
        prefix, suffix = self._tokenizer.chat_prefix, []
        if conversation.is_plain:
            prefix, suffix = self._tokenizer.prefix, self._tokenizer.suffix
        if self._end_id is not None and suffix[-1:] != [self._end_id]:
            suffix = [*suffix, self._end_id]
        prefix = prefix if ids[: len(prefix)] != prefix else []
        suffix = suffix if ids[len(ids) - len(suffix) :] != suffix else []
        # The end token is the assistant's to write only if it follows a target.
        is_end_target = any(end == len(text) for _, end in target_spans) or mask[-1:] == b"\1"
        ids = prefix + ids + suffix
        mask = bytes(len(prefix)) + mask + bytes([is_end_target]) * len(suffix)
        if is_end_target and ids and ids[-1] in (self._end_id, *suffix):
            self.stop_token_ids.add(ids[-1])
        return EncodedConversation(ids, mask) if 1 in mask else None

    def _render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Returns the text, and the spans of its targets."""
        if not any(conversation.target_flags):
            return "", []
        location = conversation.location
        if conversation.is_plain:
            prompt, completion = (message["content"] for message in conversation.messages)
            text, spans = prompt + completion, [(len(prompt), len(prompt + completion))]
        else:
            try:
                text, (spans, stop_tokens) = self._apply_template(conversation)
            except RenderError as error:
                raise InputError(f"{location}: the chat template fails: {error}") from None
            except TurnError as error:
                raise InputError(
                    f"{location}: cannot tell where the chat template puts message "
                    f"{error.args[0] + 1}: give --chat-template a template that writes each "
                    "message in its own iteration of a top-level loop"
                ) from None
            self.has_used_template = True
            self.stop_token_ids.update(self._tokenizer.control_token_ids[t] for t in stop_tokens)
        require_unicode(text, location)
        return text, spans

    def _apply_template(self, conversation: Conversation) -> tuple[str, Targets]:
        template = self._select_template(conversation)
        _check_roles(conversation, template)
        self._check_control_tokens(conversation)
        variables_json = json.dumps(conversation.template_variables)
        dialect = self._get_dialect(template, variables_json)
        messages = dialect.convert_messages(conversation.messages)
        tools = dialect.convert_tools(conversation.tools)
        variables = conversation.template_variables | {"tools": tools}
        rendering = template.render(messages, variables)
        if not _check_rendering(conversation, template, dialect):
            rendering = rendering._replace(iterations=[])

        first = conversation.messages[0]
        system_text = first.get("content") if first["role"] == "system" else None
        layout = self._get_layout(template, variables_json, system_text, bool(tools))
        finder = TargetFinder(
            rendering,
            messages,
            layout,
            lambda count, has_prompt: template.render(messages[:count], variables, has_prompt),
        )
        return rendering.text, finder.find_targets(conversation.target_flags)

    def _check_control_tokens(self, conversation: Conversation) -> None:
        if not self._tokenizer.escapes_control_tokens:
            return
        if match := self._control_tokens.pattern.search(str(conversation.messages)):
            raise InputError(
                f"{conversation.location}: a message holds the token {match[0]}, and the "
                "tokenizer sets sanitize_control_tokens, which gives no loss mask: remove the "
                "token, or that key from tokenizer_config.json"
            )

    def _select_template(self, conversation: Conversation) -> ChatTemplate:
        source = self.template_source
        if source is None:
            source = self._tokenizer.get_chat_template(conversation.tools)
        if source is None:
            raise InputError(
                f"{conversation.location} is a conversation, but the tokenizer has no default "
                "chat template: give one with --chat-template FILE"
            )
        return self._get_template(source)

    def _compile_template(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self._origin, self._tokenizer.named_tokens)

    def _detect_dialect(self, template: ChatTemplate, variables_json: str) -> Dialect:
        return detect_dialect(template, json.loads(variables_json))

    def _make_layout(
        self, template: ChatTemplate, variables_json: str, system_text: str | None, has_tools: bool
    ) -> Layout:
        variables: dict[str, Any] = json.loads(variables_json)
        variables["tools"] = [wrap_tool(make_probe_tool())] if has_tools else None
        system_messages = (
            [] if system_text is None else [{"role": "system", "content": system_text}]
        )
        dialect = self._get_dialect(template, variables_json)
        return Layout(template, dialect, self._control_tokens, system_messages, variables)
