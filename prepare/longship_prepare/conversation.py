"""The one record type of conversations, into which every storage form is normalised."""

import dataclasses
from typing import Any

from longship_prepare import InputError
from longship_prepare.messages import (
    FormatError,
    Message,
    decode_json,
    decode_list,
    decode_object,
    format_value,
    parse_message,
    parse_text,
    parse_tool,
    remove_padding,
)

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
# The columns that parse_conversation may read, besides the one that --text-field names.
CONVERSATION_FIELDS = (
    *MESSAGE_FIELDS,
    *("prompt", "completion", "label"),
    *("instruction", "input", "output", "history"),
    *("system", "tools", "functions", "chat_template_kwargs"),
)
MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
RESERVED_VARIABLES = ("messages", "add_generation_prompt")


@dataclasses.dataclass(frozen=True)
class Conversation:
    location: str  # the file and the line or row, for error messages
    messages: list[Message]
    target_flags: list[bool]  # for each message
    tools: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_plain: bool = False  # a prompt and a completion that are joined with no template

    def count_characters(self) -> int:
        """Returns an estimate of the rendered length, which bounds the size of a batch."""
        return len(str(self.messages)) + len(str(self.tools))


def _is_message_list(value: Any) -> bool:
    """Distinguishes messages, serialised or not, from text that happens to be JSON."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", '"[')):
        return False
    first = decode_json(value)
    if isinstance(first, list) and first:
        first = decode_json(first[0])
    return isinstance(first, dict) and any(keys <= first.keys() for keys in MESSAGE_KEYS)


def _decode_messages(value: Any, field: str) -> list[Any]:
    items = decode_list(value, f'"{field}"')
    columns = items[0] if len(items) == 1 and isinstance(items[0], dict) else {}
    if not isinstance(columns.get("role", columns.get("from")), list):
        return items
    # A Sequence of `datasets` stores a list of structs as a struct of lists.
    try:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    except (TypeError, ValueError):
        raise FormatError(f'the lists in "{field}" must have one length') from None


def _make_messages(record: dict[str, Any], field: str, role: str) -> list[Any]:
    if _is_message_list(record[field]):
        return _decode_messages(record[field], field)
    return [{"role": role, "content": record[field]}]


def _convert_alpaca(record: dict[str, Any]) -> list[Any]:
    exchanges = [decode_json(pair) for pair in decode_list(record.get("history"), '"history"')]
    values = [
        record[key] for key in ("instruction", "input") if record.get(key, "") not in ("", [])
    ]
    messages = []
    for pair in *exchanges, ["\n".join(map(parse_text, values)), record["output"]]:
        if isinstance(pair, dict):
            messages.append(pair)
        elif isinstance(pair, list) and len(pair) == 2:
            messages.append({"role": "user", "content": pair[0]})
            messages.append({"role": "assistant", "content": pair[1]})
        else:
            raise FormatError(f'"history" must hold pairs of strings, not {format_value(pair)}')
    return messages


def _find_pair_fields(record: dict[str, Any]) -> tuple[str, str] | None:
    """Returns the fields of a prompt and its completion, if the record has that form."""
    if "prompt" in record and "completion" in record:
        return "prompt", "completion"
    is_pair = "output" in record and not record.get("instruction")
    return ("input", "output") if is_pair and _is_message_list(record.get("input")) else None


def _find_messages(record: dict[str, Any], field: str | None) -> tuple[list[Any], int] | None:
    """Returns the raw messages, and how many of them are a prompt that holds no target."""
    if field:
        value = record.get(field)
        is_serialized = field != "text" and _is_message_list(value)
        if field in MESSAGE_FIELDS or isinstance(value, list) or is_serialized:
            return _decode_messages(value, field), 0
        return None
    for name in MESSAGE_FIELDS:
        if messages := _decode_messages(record.get(name), name):
            return messages, 0
        if record.get("text"):  # it takes precedence over every form but "messages"
            return None
    if pair_fields := _find_pair_fields(record):
        prompt = _make_messages(record, pair_fields[0], "user")
        messages = prompt + _make_messages(record, pair_fields[1], "assistant")
        is_undesirable = record.get("label") is False  # in unpaired preference data
        return messages, len(messages if is_undesirable else prompt)
    if "output" in record and ("instruction" in record or "input" in record):
        return _convert_alpaca(record), 0
    is_empty = record.keys().isdisjoint(("text", "input_ids")) and record.keys() & {*MESSAGE_FIELDS}
    return ([], 0) if is_empty else None


def _parse_messages(values: list[Any], prompt_count: int) -> tuple[list[Message], list[bool]]:
    messages, target_flags = [], []
    for index, value in enumerate(values):
        try:
            message, is_target = parse_message(value)
        except FormatError as error:
            raise FormatError(f"message {index + 1}: {error}") from None
        messages.append(message)
        target_flags.append(is_target and index >= prompt_count)
    return messages, target_flags


def _parse_settings(record: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the tools, and the other variables of the template."""
    value = decode_json(record.get("chat_template_kwargs")) or {}
    variables = dict(decode_object(value, '"chat_template_kwargs"'))
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise FormatError(f'"chat_template_kwargs" must not set "{name}"')
    other_tools = variables.pop("tools", None)
    tools = decode_list(record.get("tools"), '"tools"') or decode_list(other_tools, '"tools"')
    functions = decode_list(record.get("functions"), '"functions"')
    tools = tools or [{"type": "function", "function": function} for function in functions]
    return [parse_tool(tool) for tool in tools], variables


def _parse_record(record: dict[str, Any], location: str, field: str | None) -> Conversation | None:
    found = _find_messages(record, field)
    if found is None:
        return None
    messages, target_flags = _parse_messages(*found)
    tools, variables = _parse_settings(record)
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, parse_message({"role": "system", "content": record["system"]})[0])
        target_flags.insert(0, False)
    is_pair = found[1] > 0 and len(messages) == 2 and not tools
    is_plain = is_pair and not any(
        _is_message_list(record[k]) for k in _find_pair_fields(record) or ()
    )
    return Conversation(location, messages, target_flags, tools or None, variables, is_plain)


def parse_conversation(
    record: dict[str, Any], location: str, field: str | None, is_columnar: bool
) -> Conversation | None:
    """Returns None if `record` is not a conversation. `field` is the value of --text-field.

    `is_columnar` says that the record comes from Parquet or Arrow, where null is padding.
    """
    if not field and record.get("text") and record.get("messages") is None:
        return None
    try:
        record = {key: value for key, value in record.items() if value is not None}
        return _parse_record(remove_padding(record) if is_columnar else record, location, field)
    except FormatError as error:
        raise InputError(f"{location}: {error}") from None
    except RecursionError:
        raise InputError(f"{location}: the record's JSON is nested too deeply") from None
