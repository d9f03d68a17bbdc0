"""Renders a chat template, and traces which message each character of the output belongs to.

Calls that emit nothing are added to the template's syntax tree, at each loop iteration and around
each {% generation %} block. Jinja streams its output, so each call happens exactly between two
chunks. No marker enters the text, and so no content can be mistaken for one.

Macros and {% set %} blocks collect their output in a string. A template that writes its turns
there is rendered again with calls that emit markers, and that trace counts if the text is the same.
"""

import dataclasses
import re
import uuid
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from longship_prepare import InputError, format_exception
from longship_prepare.messages import Message
from longship_prepare.tokenizer import Span
from longship_prepare.transformers_library import get_jinja_environment

TRACE_VARIABLE = "longship_trace"
MARKER_PREFIX = uuid.uuid4().hex
MARKER = re.compile(rf"{MARKER_PREFIX}(\d+);")
START_TIME = datetime.now()  # so that all renderings of a conversation state one date


class RenderError(Exception):
    """The template raised an error. The caller adds the record's location."""


@dataclasses.dataclass
class Iteration:
    """One iteration of an outermost loop over messages."""

    message: Message  # the caller's object, or one that the template built from it
    loop_id: int
    start: int
    end: int
    gaps: list[Span]  # the output of inner loops over other roles' messages, such as tool results


class GenerationBlock(NamedTuple):
    start: int
    end: int
    iteration: Iteration | None  # the latest one that had started


class Rendering(NamedTuple):
    text: str
    iterations: list[Iteration]
    generation_blocks: list[GenerationBlock]


def _find_message(item: Any, sequences: tuple[Any, ...]) -> Message | None:
    """`item` is a loop's variable: a message, a tuple that holds one, or an index of one."""
    if isinstance(item, int):
        item = [each[item] for each in sequences if isinstance(each, list) and item < len(each)]
    candidates = item if isinstance(item, list) else [item]
    return next((each for each in candidates if isinstance(each, dict) and "role" in each), None)


class _Trace:
    """The state of one rendering. The template calls the methods by name, through call()."""

    def __init__(self) -> None:
        self.length = 0
        self.iterations: list[Iteration] = []
        self.blocks: list[GenerationBlock] = []
        self._current: Iteration | None = None
        self._gap_loop_id: int | None = None
        self._gap_start = self._block_start = 0

    def call(self, method: str, *arguments: Any) -> str:
        getattr(self, method)(*arguments)
        return ""

    def start_iteration(self, loop_id: int, item: Any, *sequences: Any) -> None:
        self.end_loop(loop_id)
        if (message := _find_message(item, sequences)) is None:
            return
        if self._current is None:
            self._current = Iteration(message, loop_id, self.length, self.length, [])
            self.iterations.append(self._current)
        elif self._gap_loop_id is None and message["role"] != self._current.message["role"]:
            self._gap_loop_id, self._gap_start = loop_id, self.length

    def end_loop(self, loop_id: int) -> None:
        if self._current and loop_id == self._current.loop_id:
            self._current.end, self._current = self.length, None
        elif self._current and loop_id == self._gap_loop_id:
            self._gap_loop_id = None
            if self._gap_start < self.length:
                self._current.gaps.append((self._gap_start, self.length))

    def start_block(self) -> None:
        self._block_start = self.length

    def end_block(self) -> None:
        iteration = self.iterations[-1] if self.iterations else None
        self.blocks.append(GenerationBlock(self._block_start, self.length, iteration))


class _MarkerLog:
    """Replaces a _Trace in a template whose output is not streamed."""

    def __init__(self) -> None:
        self._calls: list[tuple[Any, ...]] = []

    def call(self, *arguments: Any) -> str:
        self._calls.append(arguments)
        return f"{MARKER_PREFIX}{len(self._calls) - 1};"

    def replay(self, marked_text: str, trace: _Trace) -> Iterator[str]:
        """Yields the text between the markers, and makes each marker's call on `trace`."""
        for index, fragment in enumerate(MARKER.split(marked_text)):
            yield trace.call(*self._calls[int(fragment)]) if index % 2 else fragment


def _make_trace_call(method: str, *arguments: nodes.Expr) -> nodes.Stmt:
    function = nodes.Getattr(nodes.Name(TRACE_VARIABLE, "load"), "call", "load")
    return nodes.Output([nodes.Call(function, [nodes.Const(method), *arguments], [], None, None)])


def _is_generation_block(node: nodes.CallBlock) -> bool:
    return isinstance(node.call.node, nodes.ExtensionAttribute)  # no other extension makes one


def _make_loop_arguments(loop: nodes.For) -> list[nodes.Expr]:
    """Returns the loop's variable, and then each list that the body indexes with it."""
    if not isinstance(loop.target, nodes.Name):
        names = loop.target.find_all(nodes.Name)
        return [nodes.List([nodes.Name(each.name, "load") for each in names])]
    variable = nodes.Name(loop.target.name, "load")
    sequence_names = [
        lookup.node.name
        for lookup in loop.find_all(nodes.Getitem)
        if lookup.arg == variable and isinstance(lookup.node, nodes.Name)
    ]
    return [variable, *(nodes.Name(name, "load") for name in dict.fromkeys(sequence_names))]


class _Instrumenter(NodeTransformer):
    def __init__(self, enters_buffers: bool) -> None:
        self._enters_buffers, self._loop_count = enters_buffers, 0

    def visit_For(self, node: nodes.For) -> nodes.Node | list[nodes.Node]:
        if node.recursive or not node.find(nodes.Output):
            return node
        self._loop_count += 1
        loop_id, arguments = nodes.Const(self._loop_count), _make_loop_arguments(node)
        self.generic_visit(node)
        node.body.insert(0, _make_trace_call("start_iteration", loop_id, *arguments))
        return [node, _make_trace_call("end_loop", loop_id)]

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.Node:
        if not _is_generation_block(node):
            return self._visit_buffer(node)
        self.generic_visit(node)
        body = [_make_trace_call("start_block"), *node.body, _make_trace_call("end_block")]
        return nodes.Scope(body)

    def _visit_buffer(self, node: nodes.Node) -> nodes.Node:
        return self.generic_visit(node) if self._enters_buffers else node

    visit_Macro = visit_AssignBlock = visit_FilterBlock = _visit_buffer


def _collect_output(chunks: Iterator[str], trace: _Trace) -> Rendering:
    output_chunks = []
    try:
        for chunk in filter(None, chunks):
            output_chunks.append(chunk)
            trace.length += len(chunk)
    except Exception as error:  # a template is a program, and may fail in any way
        raise RenderError(format_exception(error)) from None
    return Rendering("".join(output_chunks), trace.iterations, trace.blocks)


class ChatTemplate:
    def __init__(self, source: str, origin: str, named_tokens: dict[str, str]) -> None:
        self.source, self._named_tokens = source, named_tokens
        self._environment = get_jinja_environment()
        try:
            self._environment.compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{origin}:{error.lineno}: {error.message}") from None
        except SyntaxError as error:  # such as {% break %} outside a loop
            raise InputError(f"{origin}: {error.msg}") from None
        tree = self._instrument(enters_buffers=False)
        self._has_buffered_block = any(map(_is_generation_block, tree.find_all(nodes.CallBlock)))
        self._template = self._environment.from_string(tree)

    def _instrument(self, enters_buffers: bool) -> nodes.Template:
        tree = _Instrumenter(enters_buffers).visit(self._environment.parse(self.source))
        return tree.set_lineno(1).set_environment(self._environment)

    @cached_property
    def _marking_template(self) -> jinja2.Template:
        return self._environment.from_string(self._instrument(enters_buffers=True))

    def render(
        self, messages: list[Message], variables: dict[str, Any], has_prompt: bool = False
    ) -> Rendering:
        """`variables` includes "tools". `has_prompt` is transformers' add_generation_prompt."""
        context: dict[str, Any] = {"documents": None, "strftime_now": START_TIME.strftime}
        context |= self._named_tokens | variables
        context |= {"messages": messages, "add_generation_prompt": has_prompt}
        trace = _Trace()
        chunks = self._template.generate(context | {TRACE_VARIABLE: trace})
        rendering = _collect_output(chunks, trace)
        text = rendering.text
        is_traced = any(text[each.start : each.end].strip() for each in rendering.iterations)
        if is_traced and not self._has_buffered_block:
            return rendering
        log, trace = _MarkerLog(), _Trace()
        try:
            marked_text = self._marking_template.render(context | {TRACE_VARIABLE: log})
            marked = _collect_output(log.replay(marked_text, trace), trace)
        except Exception:  # the markers have changed the template's logic
            return rendering
        return marked if marked.text == text else rendering
