"""Turns a record of any format into documents: text, a conversation or token ids."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from longship_prepare import InputError
from longship_prepare.conversation import CONVERSATION_FIELDS, Conversation, parse_conversation
from longship_prepare.text_decoding import require_unicode
from longship_prepare.token_records import (
    TARGET_FIELDS,
    TOKEN_FIELDS,
    TokenIds,
    parse_list,
    parse_token_record,
)

AS_TEXT_HINT = "--as-text reads a file as one document, whatever it holds"
AUXILIARY_FIELDS = {"system", "tools", "functions", "history", "chat_template_kwargs"}


class Text(NamedTuple):
    blocks: Iterable[str]  # must be exhausted before the next document is requested
    location: str


Document = Text | Conversation | TokenIds


def get_content_fields(text_field: str | None) -> set[str]:
    """Returns the fields of which a record needs at least one."""
    if text_field:
        return {text_field}
    return {"text", "input_ids", *CONVERSATION_FIELDS} - AUXILIARY_FIELDS


def _make_missing_field_error(names: Iterable[str], field: str | None, location: str) -> InputError:
    return InputError(
        f'{location}: there is no field "{field or "text"}"; name the right one with --text-field, '
        "or see docs/prepare.md for the forms of a conversation. "
        f"The fields are: {', '.join(names) or 'none':.400}"
    )


def select_columns(names: list[str], text_field: str | None, location: str) -> list[str]:
    """Returns the columns of a table that parse_record may read."""
    content_fields = get_content_fields(text_field)
    if content_fields.isdisjoint(names):
        raise _make_missing_field_error(names, text_field, location)
    fields = {*content_fields, *CONVERSATION_FIELDS, *TOKEN_FIELDS}
    columns = [name for name in names if name in fields]
    for name in columns:
        if names.count(name) > 1:
            raise InputError(f'{location}: {names.count(name)} columns are named "{name}"')
    return columns


def _is_content_parts(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(part, dict) and "type" in part and "role" not in part for part in value)
    )


def _parse_text(value: Any, field: str, location: str) -> Text:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError as error:
            raise InputError(f'{location}: "{field}" is not UTF-8: {error}') from None
    elif _is_content_parts(value):
        for part in value:
            if not str(part["type"]).endswith("text") or not isinstance(part.get("text"), str):
                raise InputError(
                    f'{location}: "{field}" has the part {json.dumps(part, default=str):.60}; '
                    'expected {"type": "text", "text": "..."}'
                )
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str):
        raise InputError(
            f'{location}: "{field}" must be a string, a list of content parts or a list of '
            f"messages, not {json.dumps(value, default=str):.60}"
        )
    require_unicode(value, location)
    return Text((value,), location)


def _find_ids_field(record: dict[str, Any], text_field: str | None) -> str | None:
    """Returns the field whose ids take precedence over the record's text, if there is one."""
    if text_field:
        value = record.get(text_field)
        is_ids = isinstance(value, list) and value and isinstance(value[0], int)
        return text_field if is_ids or text_field == "input_ids" else None
    if record.get("input_ids") is None:
        return None
    # The text cannot express a mask. Without a mask it is the safer source, as it suits any
    # tokenizer.
    has_mask = any(parse_list(record.get(name)) for name in TARGET_FIELDS)
    return "input_ids" if has_mask else None


def parse_record(
    record: Any, location: str, text_field: str | None, vocab_size: int, is_columnar: bool
) -> Sequence[Document]:
    """`is_columnar` says that the record is a row of a table, where null is padding."""
    if not isinstance(record, dict):
        raise InputError(f'{location}: a record must be an object, such as {{"text": "..."}}')
    field = text_field or "text"
    if text_field and text_field not in record:
        raise _make_missing_field_error(record, text_field, location)
    if ids_field := _find_ids_field(record, text_field):
        return parse_token_record(record, ids_field, location, vocab_size)
    if not _is_content_parts(record.get(text_field)) and (
        conversation := parse_conversation(record, location, text_field, is_columnar)
    ):
        return [conversation]
    if not text_field and not record.get("text") and record.get("input_ids") not in (None, ""):
        return parse_token_record(record, "input_ids", location, vocab_size)
    if field not in record:
        raise _make_missing_field_error(record, text_field, location)
    return [_parse_text(record[field], field, location)]
