"""Finds by probing which forms of content, tools and calls a template accepts, and converts."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from longship_prepare.chat_template import ChatTemplate, RenderError
from longship_prepare.messages import DecodedObject, Message

PROBE_TEXT = "Probe7391"
PROBE_QUESTION: Message = {"role": "user", "content": "Question"}
PROBE_ANSWER: Message = {"role": "assistant", "content": "Answer"}
_PROBE_CALL_ID = "call00001"  # Mistral's templates require 9 characters


def make_probe_tool(name: str = "probe") -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"name": name, "description": "A probe", "parameters": parameters}


def make_probe_call(argument: str = "value") -> Message:
    function = {"name": "probe", "arguments": {"key": argument}}
    call = {"id": _PROBE_CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def make_probe_result(content: Any = "Result") -> Message:
    return {"role": "tool", "name": "probe", "tool_call_id": _PROBE_CALL_ID, "content": content}


def wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    is_flat = "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_flat else tool


def _serialize_json(value: Any) -> str:
    if isinstance(value, DecodedObject):
        return value.source
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The defaults are the form that transformers documents."""

    needs_content_parts: bool = False
    needs_string_arguments: bool = False
    needs_flat_calls: bool = False  # with no "function" level
    needs_string_results: bool = False
    needs_wrapped_tools: bool = False
    needs_system_role: bool = False  # instead of "developer"
    call_defaults: Message = dataclasses.field(default_factory=dict)  # for a call with no content

    def convert_messages(self, messages: list[Message]) -> list[Message]:
        return [self._convert_message(message) for message in messages]

    def convert_tools(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        return [wrap_tool(tool) for tool in tools] if tools and self.needs_wrapped_tools else tools

    def _convert_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.needs_string_arguments:
            arguments = _serialize_json(arguments)
        elif isinstance(arguments, DecodedObject):
            arguments = dict(arguments)
        function = call["function"] | {"arguments": arguments}
        return call | function if self.needs_flat_calls else call | {"function": function}

    def _convert_message(self, message: Message) -> Message:
        message = dict(message)
        if "tool_calls" in message:
            message["tool_calls"] = [self._convert_call(call) for call in message["tool_calls"]]
        if "content" not in message:
            message |= self.call_defaults if "tool_calls" in message else {"content": ""}
        elif self.needs_string_results:
            message["content"] = _serialize_json(message["content"])
        if self.needs_content_parts and isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.needs_system_role and message["role"] == "developer":
            message["role"] = "system"
        return message


def detect_dialect(template: ChatTemplate, variables: dict[str, Any]) -> Dialect:
    """Departs from the default form only where that fails and another form succeeds."""

    def make_test(messages: list[Message], tools: Any = None) -> Callable[[Dialect], bool]:
        def is_accepted(dialect: Dialect) -> bool:
            context = variables | {"tools": dialect.convert_tools(tools)}
            try:
                text = template.render(dialect.convert_messages(messages), context).text
            except RenderError:
                return False
            is_python_repr = f"': '{PROBE_TEXT}'" in text and not tools
            return PROBE_TEXT in text and not is_python_repr

        return is_accepted

    call_forms = [
        {"needs_flat_calls": is_flat, "needs_string_arguments": is_string, "call_defaults": value}
        for is_flat in (False, True)
        for is_string in (False, True)
        for value in ({}, {"content": ""}, {"content": None})
    ]
    question, exchange = {"role": "user", "content": PROBE_TEXT}, [PROBE_QUESTION, PROBE_ANSWER]
    result_exchange = [PROBE_QUESTION, make_probe_call(), make_probe_result({"key": PROBE_TEXT})]
    decisions: list[tuple[Callable[[Dialect], bool], list[dict[str, Any]]]] = [
        (make_test([question, PROBE_ANSWER]), [{"needs_content_parts": True}]),
        (make_test([PROBE_QUESTION, make_probe_call(PROBE_TEXT)]), call_forms),
        (make_test(result_exchange), [{"needs_string_results": True}]),
        (make_test(exchange, [make_probe_tool(PROBE_TEXT)]), [{"needs_wrapped_tools": True}]),
        (make_test([question | {"role": "developer"}, *exchange]), [{"needs_system_role": True}]),
    ]
    dialect = Dialect()
    for is_accepted, changes in decisions:
        candidates = [dialect, *(dataclasses.replace(dialect, **change) for change in changes)]
        default = dialect
        if changes is call_forms:  # with content, a template that ignores calls raises no error
            default = dataclasses.replace(dialect, call_defaults={"content": ""})
        dialect = next(filter(is_accepted, candidates), default)
    return dialect
