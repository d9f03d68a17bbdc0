"""Normalises the messages and tools of a record into the form that transformers documents."""

import json
from typing import Any

Message = dict[str, Any]

STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
ROLE_ALIASES = {
    "human": "user",
    "prompter": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "tool_results"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # whose content is the assistant's calls
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
MEDIA_PART_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video")
# Each key that marks a message as context only, with the value that does so.
CONTEXT_FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "step_loss_mask"), 0),
    "masked": 1,
}
ARGUMENT_ALIASES = ("parameters", "args", "input")


class FormatError(Exception):
    """A value that has none of the accepted forms. The caller adds the record's location."""


class DecodedObject(dict[str, Any]):
    """A JSON object with the string that held it, for templates that accept only the string."""

    source: str


def format_value(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False, default=str):.60}"


def remove_padding(value: Any) -> Any:
    """Converts a value of an Arrow column to JSON types, without the null fields of its structs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return {key: remove_padding(item) for key, item in value}
    if isinstance(value, list):
        return [remove_padding(item) for item in value]
    if isinstance(value, dict):
        return {key: remove_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)


def decode_json(value: Any) -> Any:
    """Decodes a string as many times as it was serialised. A blank string yields None."""
    while isinstance(value, str):
        if not value.strip():
            return None
        try:
            value = json.loads(value, strict=False)
        except ValueError:
            break
    return value


def decode_object(value: Any, description: str) -> dict[str, Any]:
    decoded = decode_json(value)
    if not isinstance(decoded, dict):
        raise FormatError(f"{description} must be a JSON object, not {format_value(value)}")
    return decoded


def decode_list(value: Any, description: str) -> list[Any]:
    """Converts None to an empty list, and an object to a one-element list."""
    decoded = decode_json(value)
    if not isinstance(decoded, list | dict | None):
        raise FormatError(f"{description} must be a JSON list, not {format_value(value)}")
    return [decoded] if isinstance(decoded, dict) else decoded or []


def _remove_nulls(value: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None}


def _decode_schema(value: Any) -> Any:
    """Decodes a JSON schema, and the schemas in it, wherever a string holds one."""
    schema = decode_json(value)
    if not isinstance(schema, dict):
        return value
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = _decode_schema(schema["items"])
    if isinstance(properties := decode_json(schema.get("properties")), dict):
        schema["properties"] = {key: _decode_schema(item) for key, item in properties.items()}
    if isinstance(required := decode_json(schema.get("required")), list):
        schema["required"] = required
    return schema


def parse_tool(value: Any) -> dict[str, Any]:
    tool = dict(decode_object(value, "a tool"))
    if tool.get("function") is not None:
        tool["function"] = parse_tool(tool["function"])
    if "parameters" in tool:
        tool["parameters"] = _decode_schema(tool["parameters"])
    return tool


def _parse_arguments(value: Any) -> Any:
    decoded = decode_json(value)
    if isinstance(decoded, str) and decoded.lstrip().startswith("{"):
        raise FormatError(f'"arguments" is not valid JSON: {format_value(decoded)}')
    if isinstance(decoded, dict) and isinstance(value, str) and value.lstrip().startswith("{"):
        decoded = DecodedObject(decoded)
        decoded.source = value
    # A string that is not JSON is the input of a tool such as a code interpreter.
    return {} if decoded is None else decoded if isinstance(decoded, dict | list) else value


def _parse_tool_call(value: Any) -> dict[str, Any]:
    call = _remove_nulls(decode_object(value, "a tool call"))
    if "function" in call:
        function = _remove_nulls(decode_object(call["function"], '"function"'))
    else:
        function, call = call, {key: call.pop(key) for key in ("id", "type") if key in call}
    if not isinstance(function.get("name"), str):
        raise FormatError(f'a tool call must have a "name": {format_value(value)}')
    if "arguments" not in function:
        function["arguments"] = next(
            (function.pop(k) for k in ARGUMENT_ALIASES if k in function), {}
        )
    function["arguments"] = _parse_arguments(function["arguments"])
    return ({} if "type" in call else {"type": "function"}) | call | {"function": function}


def _is_content_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    return kind in MEDIA_PART_TYPES or (kind in TEXT_PART_TYPES and "text" in value)


def _join_parts(parts: list[Any]) -> tuple[str, str]:
    """Returns the text of the content parts, and that of the reasoning parts."""
    texts, thoughts = [], []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type") or "text" if isinstance(part, dict) else None
        if kind in TEXT_PART_TYPES and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind in REASONING_KEYS and (thought := part.get(kind, part.get("text"))) is not None:
            thoughts.append(_join_parts(thought if isinstance(thought, list) else [thought])[0])
        else:
            raise FormatError(
                f"the content part {format_value(part)} is not text; "
                'expected {"type": "text", "text": "..."}'
            )
    return "".join(texts), "".join(thoughts)


def _parse_content(message: Message) -> None:
    """Makes the content a string, except for a tool result that is structured data."""
    content, is_result = message["content"], message["role"] == "tool"
    if isinstance(content, dict) and _is_content_part(content):
        content = [content]
    if isinstance(content, list) and (not is_result or any(map(_is_content_part, content))):
        message["content"], reasoning = _join_parts(content)
        if reasoning and not any(message.get(key) for key in REASONING_KEYS):
            message[REASONING_KEYS[0]] = reasoning
    elif isinstance(content, dict) and not is_result:
        raise FormatError(f'"content" must be a string or a list, not {format_value(content)}')
    elif not isinstance(content, str | list | dict):
        message["content"] = json.dumps(content)


def _pop_target_flag(value: dict[str, Any]) -> bool:
    """`value` is a message or a content part."""
    flags = {key: decode_json(value.pop(key)) for key in CONTEXT_FLAGS if key in value}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise FormatError(f'"{key}" must be 0, 1, false or true, not {format_value(flag)}')
    return all(flag != CONTEXT_FLAGS[key] for key, flag in flags.items())


def _are_parts_targets(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    flags = {not isinstance(part, dict) or _pop_target_flag(_remove_nulls(part)) for part in parts}
    if len(flags) > 1:
        raise FormatError("its content parts must be all targets or all context only")
    return all(flags)


def parse_text(value: Any) -> str:
    """Joins content parts, and serialises any other value that is not a string as JSON."""
    parts = value if isinstance(value, list) else [value]
    if any(map(_is_content_part, parts)):
        return _join_parts(parts)[0]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_message(value: Any) -> tuple[Message, bool]:
    """Returns the message, and whether it is a target."""
    message = _remove_nulls(decode_object(value, "a message"))
    for key, sharegpt_key in ("role", "from"), ("content", "value"):
        if key not in message and sharegpt_key in message:
            message[key] = message.pop(sharegpt_key)
    if not isinstance(message.get("role"), str):
        raise FormatError(f'it must have "role" and "content": {format_value(value)}')
    role = message["role"].strip().lower()
    calls = decode_list(message.pop("tool_calls", None), '"tool_calls"')
    calls = calls or decode_list(message.pop("function_call", None), '"function_call"')
    if role in CALL_ROLES:
        role, calls = "assistant", calls or decode_list(message.pop("content", None), "its content")
    message["role"] = role if role in STANDARD_ROLES else ROLE_ALIASES.get(role, message["role"])
    if calls:
        message["tool_calls"] = [_parse_tool_call(call) for call in calls]
    is_target = message["role"] == "assistant" and _are_parts_targets(message.get("content"))
    if "content" in message:
        _parse_content(message)
    if thoughts := [message[key] for key in REASONING_KEYS if key in message]:
        reasoning = next(filter(None, thoughts), "")
        if not isinstance(reasoning, str):
            raise FormatError(f"its reasoning must be a string, not {format_value(reasoning)}")
        message |= dict.fromkeys(REASONING_KEYS, reasoning)  # each template reads one of them
    if "content" not in message and not calls and not any(thoughts):
        raise FormatError(f'it must have "role" and "content": {format_value(value)}')
    return message, _pop_target_flag(message) and is_target
