"""Finds by probing what a template writes before and after an answer, whatever its content."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from longship_prepare.chat_dialect import (
    PROBE_ANSWER,
    PROBE_QUESTION,
    PROBE_TEXT,
    Dialect,
    make_probe_call,
    make_probe_result,
)
from longship_prepare.chat_template import ChatTemplate, RenderError, Rendering
from longship_prepare.messages import REASONING_KEYS, Message
from longship_prepare.tokenizer import Tokenizer

THINK_START, THINK_END = "<think>", "</think>"
THINK_TAG = re.compile("</?think>")
ATOM = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
NON_WHITESPACE = re.compile(r"\S")
MARKED_ANSWER: Message = {"role": "assistant", "content": PROBE_TEXT}


def count_shared_prefix(header: str, text: str, start: int) -> int:
    """Returns the length of the whole words and tags of `header` that `text` has at `start`."""
    length = 0
    for atom in ATOM.findall(header):
        if not text.startswith(atom, start + length):
            break
        length += len(atom)
    return length


def extract_prompt(prompt: Rendering, text: str, start: int) -> str:
    """Returns the end of `prompt` that corresponds to the turn at `start` in `text`."""
    if prompt.text.startswith(text[:start]) or not prompt.iterations:
        return prompt.text[start:]
    return prompt.text[max(iteration.end for iteration in prompt.iterations) :]


class ControlTokens:
    """Finds a tokenizer's added tokens in text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos_token = tokenizer.named_tokens.get("eos_token", "")
        self._tokens = tokenizer.control_token_ids
        self._lengths = sorted(set(map(len, self._tokens)), reverse=True)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def find_suffix(self, text: str) -> str | None:
        """Returns the token that `text` ends with."""
        return next((text[-n:] for n in self._lengths if text[-n:] in self._tokens), None)

    def skip_token(self, text: str, index: int) -> int:
        """Returns the end of the token at `index`, after any whitespace, or else `index`."""
        visible = NON_WHITESPACE.search(text, index)
        match = visible and self.pattern.match(text, visible.start())
        return match.end() if match else index


class Header(NamedTuple):
    """The start of an assistant's iteration that the model is given, and does not generate."""

    prompt: str  # what add_generation_prompt writes
    role: str  # what names the role: no part of a reasoning block
    empty_reasoning: str = ""  # `prompt` and the whitespace that follows it in an empty block

    def find_end(self, text: str, start: int, end: int) -> int | None:
        """Returns None if text[start:end] does not start with this header."""
        if not text.startswith(self.role, start, end):
            return None
        if self.empty_reasoning and text.startswith(self.empty_reasoning + THINK_END, start, end):
            return start + len(self.empty_reasoning)
        if len(self.prompt) > len(self.role) and text.startswith(self.prompt, start, end):
            return start + len(self.prompt)
        start += len(self.role)
        _, closing_tag, separator = self.prompt.partition(THINK_END)
        index = text.find(THINK_END, start, end)
        if not closing_tag or index < 0 or not text.startswith(THINK_START, start):
            return start
        # The prompt closes the reasoning block, so the model generates only what follows it.
        index += len(THINK_END)
        return index + count_shared_prefix(separator, text, index)


class Footer(NamedTuple):
    """What an assistant's iteration writes after the content."""

    has_stop_token: bool = True  # if not, the next message's first token ends the turn
    trailers: tuple[str, ...] = ()  # the text after the stop token, longest first


class Layout:
    """Probes a template with one system message and one set of variables, on demand."""

    def __init__(
        self,
        template: ChatTemplate,
        dialect: Dialect,
        control_tokens: ControlTokens,
        system_messages: list[Message],
        variables: dict[str, Any],
    ) -> None:
        self.control_tokens = control_tokens
        self._template, self._dialect = template, dialect
        self._system_messages, self._variables = system_messages, variables
        self._headers: dict[str, Header | None] = {}

    def _render(self, messages: list[Message], has_prompt: bool = False) -> Rendering | None:
        messages = self._dialect.convert_messages(self._system_messages + messages)
        try:
            return self._template.render(messages, self._variables, has_prompt)
        except RenderError:
            return None

    def _split_turn(self, messages: list[Message]) -> tuple[str, int, str, str] | None:
        """Returns the text, the start of MARKED_ANSWER's turn, and the turn's text around it."""
        rendering = self._render(messages)
        if not rendering or (index := rendering.text.rfind(PROBE_TEXT)) < 0:
            return None
        text = rendering.text
        spans = [(each.start, each.end) for each in rendering.iterations]
        start, end = next((s for s in spans if s[0] <= index < s[1]), (index, None))
        if end is None and messages[-1] is not MARKED_ANSWER:
            return None
        return text, start, text[start:index], text[index + len(PROBE_TEXT) : end]

    def _probe_header(self, history: list[Message]) -> Header | None:
        prompt = self._render(history, has_prompt=True)
        last = self._split_turn([*history, MARKED_ANSWER])
        if not prompt or not last:
            return None
        earlier = self._split_turn([*history, MARKED_ANSWER, PROBE_QUESTION, PROBE_ANSWER])
        text, start, last_opening, _ = last
        opening = earlier[2] if earlier else last_opening
        prompt_text = extract_prompt(prompt, text, start)
        # A template may ignore add_generation_prompt, or write another header than a turn's.
        is_consistent = opening.startswith(prompt_text) and (prompt_text or not opening.strip())
        role = THINK_TAG.split(prompt_text if is_consistent else opening)[0]
        empty = re.match(rf"{re.escape(prompt_text)}\s+(?={THINK_END})", last_opening)
        return Header(prompt_text, role, empty[0] if empty and THINK_START in prompt_text else "")

    def get_header(self, previous_role: str) -> Header | None:
        """Returns None if the template fails on the probes."""
        history = {
            "tool": [PROBE_QUESTION, make_probe_call(), make_probe_result()],
            "assistant": [PROBE_QUESTION, PROBE_ANSWER],
        }.get(previous_role)
        key = previous_role if history else "user"
        if key not in self._headers:
            self._headers[key] = self._probe_header(history or [PROBE_QUESTION])
        header, usual = self._headers[key], self.get_header("user") if history else None
        is_usual = header and usual and header.role == usual.role and not header.prompt
        return usual if is_usual or not header else header

    def _find_trailer(self, closing: str) -> str | None:
        """Returns what follows the first run of control tokens, or None if there is none."""
        match = self.control_tokens.pattern.search(closing)
        while match:
            following = self.control_tokens.pattern.match(closing, match.end())
            if not following or match[0] == self.control_tokens.eos_token:
                return closing[match.end() :]
            match = following
        return None

    @cached_property
    def footer(self) -> Footer:
        exchange = [PROBE_QUESTION, MARKED_ANSWER]
        turns = self._split_turn([*exchange, PROBE_QUESTION]), self._split_turn(exchange)
        trailers = [self._find_trailer(turn[3]) for turn in turns if turn]
        has_stop_token = not trailers or trailers[0] is not None
        return Footer(has_stop_token, tuple(sorted(filter(None, trailers), key=len, reverse=True)))

    @cached_property
    def inner_tokens(self) -> set[str]:
        """The control tokens between the reasoning and the content, which must not stop a turn."""
        reasoning = dict.fromkeys(REASONING_KEYS, PROBE_TEXT)
        rendering = self._render([PROBE_QUESTION, MARKED_ANSWER | reasoning])
        fragments = rendering.text.split(PROBE_TEXT) if rendering else []
        return (
            set(self.control_tokens.pattern.findall(fragments[-2])) if len(fragments) > 2 else set()
        )
