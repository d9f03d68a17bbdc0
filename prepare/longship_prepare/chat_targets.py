"""Finds the characters of a rendered conversation that the assistant generates.

A turn's targets start where its generation prompt ends, and end with its stop token.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from longship_prepare.chat_layout import THINK_TAG, Layout, count_shared_prefix, extract_prompt
from longship_prepare.chat_template import Iteration, Rendering
from longship_prepare.messages import Message
from longship_prepare.tokenizer import Span


class TurnError(Exception):
    """A turn cannot be located. The argument is the index of its message."""


class Targets(NamedTuple):
    spans: list[Span]  # an empty answer with no stop token has an empty one
    stop_tokens: set[str]


def _select_main_loop(rendering: Rendering) -> list[Iteration]:
    """Returns the assistant's iterations in the loop that writes them. Others emit whitespace."""
    loops: dict[int, list[Iteration]] = defaultdict(list)
    for iteration in rendering.iterations:
        if iteration.message["role"] == "assistant":
            loops[iteration.loop_id].append(iteration)

    def count_characters(loop: list[Iteration]) -> int:
        return sum(len(rendering.text[each.start : each.end].strip()) for each in loop)

    return max(filter(count_characters, loops.values()), key=count_characters, default=[])


def _match_iterations(
    rendering: Rendering, messages: list[Message], target_flags: list[bool]
) -> dict[int, Iteration | None]:
    """Returns the iteration of each assistant message, by index, or None if it has none."""
    iterations = _select_main_loop(rendering)
    indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    matches = {id(iteration.message): iteration for iteration in iterations}
    is_rebuilt = not matches.keys() <= set(map(id, messages))
    if is_rebuilt and len(iterations) == len(indices):
        return dict(zip(indices, iterations, strict=True))
    runs = [[i for _, i in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0])]
    if is_rebuilt and len(iterations) == len(runs):
        for run in runs:  # the template merges consecutive turns
            if len({target_flags[index] for index in run}) > 1:
                raise TurnError(run[0])
        return {run[0]: iteration for run, iteration in zip(runs, iterations, strict=True)}
    return {index: matches.get(id(messages[index])) for index in indices}


class TargetFinder:
    """For one conversation. `render_prefix(count, has_prompt)` renders its first messages."""

    def __init__(
        self,
        rendering: Rendering,
        messages: list[Message],
        layout: Layout,
        render_prefix: Callable[[int, bool], Rendering],
    ) -> None:
        self._rendering, self._text, self._messages = rendering, rendering.text, messages
        self._layout, self._render_prefix = layout, render_prefix
        self._tokens = layout.control_tokens
        self._previous_end: int | None = None  # of the latest iteration that was a target
        self._targets = Targets([], set())

    def find_targets(self, target_flags: list[bool]) -> Targets:
        iterations = _match_iterations(self._rendering, self._messages, target_flags)
        if self._rendering.generation_blocks:
            self._add_generation_blocks(iterations, target_flags)
        else:
            for index, iteration in iterations.items():
                if target_flags[index]:
                    self._add_turn(index, iteration)
        return Targets(self._targets.spans, self._targets.stop_tokens - self._layout.inner_tokens)

    def _find_header_end(self, index: int, iteration: Iteration) -> int | None:
        header = self._layout.get_header(self._messages[index - 1]["role"] if index else "user")
        return header.find_end(self._text, iteration.start, iteration.end) if header else None

    def _has_headers(self) -> bool:
        header = self._layout.get_header("user")
        return bool(header and header.role)

    def _find_start(self, index: int, iteration: Iteration) -> int:
        if (start := self._find_header_end(index, iteration)) is not None:
            return start
        # The header depends on more than the previous role, so this turn needs its own prompt.
        prompt_text = extract_prompt(self._render_prefix(index, True), self._text, iteration.start)
        if not self._text.startswith(prompt_text, iteration.start, iteration.end):
            prompt_text = THINK_TAG.split(prompt_text)[0]
        return iteration.start + count_shared_prefix(prompt_text, self._text, iteration.start)

    def _compare_prefixes(self, index: int) -> Span:
        """Locates a turn that no traced loop writes, at the cost of two renderings."""
        prompt, through = self._render_prefix(index, True), self._render_prefix(index + 1, False)
        turn = through.text
        if not self._text.startswith(turn):
            turn = turn.removesuffix(self._tokens.eos_token)
        if not turn.startswith(prompt.text) or not self._text.startswith(turn):
            raise TurnError(index)
        return len(prompt.text), len(turn)

    def _add_turn(self, index: int, iteration: Iteration | None) -> None:
        if iteration:
            start, end = self._find_start(index, iteration), iteration.end
            if start == iteration.start == self._previous_end and self._has_headers():
                # With its header left out, the message continues the previous one's turn.
                self._targets.spans.append((self._targets.spans[-1][1], start))
            self._previous_end = iteration.end
            for gap_start, gap_end in iteration.gaps:
                if start < gap_start:
                    self._add_span(start, self._tokens.skip_token(self._text, gap_start))
                start = max(start, gap_end)
        else:
            start, end = self._compare_prefixes(index)
        footer = self._layout.footer
        trailer = next((t for t in footer.trailers if self._text.endswith(t, start, end)), "")
        if footer.has_stop_token or trailer:
            end = self._trim_whitespace(start, end - len(trailer))
            self._add_span(start, end)
        else:
            stop_end = self._tokens.skip_token(self._text, end)
            self._add_span(start, stop_end, has_stop_token=stop_end > end)
        is_last = index == len(self._messages) - 1
        if is_last and self._text[end:].strip() == self._tokens.eos_token != "":
            self._add_span(end, len(self._text.rstrip()))

    def _add_generation_blocks(
        self, iterations: dict[int, Iteration | None], target_flags: list[bool]
    ) -> None:
        """The template's author has marked the targets. Only a generation prompt is left out."""
        indices = {id(iteration): index for index, iteration in iterations.items() if iteration}
        for index, iteration in iterations.items():
            if not iteration and not target_flags[index]:
                raise TurnError(index)
        for start, end, iteration in self._rendering.generation_blocks:
            if iteration and (owner := indices.get(id(iteration))) is not None:
                if not target_flags[owner]:
                    continue
                start = max(start, self._find_header_end(owner, iteration) or 0)
            self._record_stop_token(start, self._trim_whitespace(start, end))
            self._targets.spans.append((start, end))

    def _trim_whitespace(self, start: int, end: int) -> int:
        """Whitespace is left out after a control token, and is the turn's terminator otherwise."""
        stripped = self._text[start:end].rstrip()
        return start + len(stripped) if self._tokens.find_suffix(stripped) else end

    def _record_stop_token(self, start: int, end: int) -> None:
        if token := self._tokens.find_suffix(self._text[start:end]):
            self._targets.stop_tokens.add(token)

    def _add_span(self, start: int, end: int, has_stop_token: bool = True) -> None:
        self._targets.spans.append((start, end))
        if has_stop_token:
            self._record_stop_token(start, end)
