"""Reads records that are tokenised already: `input_ids`, with labels, masks and padding."""

import json
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from longship_prepare import InputError

IGNORED_LABEL = -100
MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks")
TARGET_FIELDS = ("labels", *MASK_FIELDS)
TOKEN_FIELDS = ("input_ids", *TARGET_FIELDS, "attention_mask", "position_ids", "seq_lengths")


class TokenIds(NamedTuple):
    ids: list[int]
    mask: bytes  # 1 for each target


def parse_list(value: Any) -> list[Any] | None:
    """Returns the list that `value` is, or that it holds as JSON, as a CSV cell does."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) else None


def _read_array(record: dict[str, Any], name: str, location: str, kinds: str = "iu") -> Any:
    """Returns the field as a 1-D array, whose dtype must have one of the NumPy `kinds`."""
    with suppress(ValueError):  # a ragged list
        values = np.asarray(parse_list(record[name]))
        if values.ndim == 1 and (values.dtype.kind in kinds or not values.size):
            return values
    raise InputError(
        f'{location}: "{name}" must be a list of integers, '
        f"not {json.dumps(record[name], default=str):.60}"
    )


def _read_per_token_arrays(record: dict[str, Any], location: str, length: int) -> dict[str, Any]:
    arrays = {}
    for name in (*TARGET_FIELDS, "attention_mask", "position_ids"):
        # A scalar `labels` is the class of a classification set.
        if record.get(name) in (None, "") or (
            name == "labels" and parse_list(record[name]) is None
        ):
            continue
        values = arrays[name] = _read_array(record, name, location, kinds="biuf")
        if len(values) != length:
            raise InputError(f'{location}: "{name}" has {len(values)} entries for {length} ids')
        if "mask" in name and len(invalid := values[(values != 0) & (values != 1)]):
            raise InputError(f'{location}: "{name}" must hold 0 or 1, not {invalid[0]}')
    return arrays


def _compute_targets(ids: Any, arrays: dict[str, Any], is_token: Any, location: str) -> Any:
    is_target = is_token.copy()
    for name in arrays.keys() & MASK_FIELDS:
        is_target &= arrays[name] == 1
    if (labels := arrays.get("labels")) is not None:
        is_target &= labels != IGNORED_LABEL
        for index in np.flatnonzero(is_target & (labels != ids))[:1]:
            raise InputError(
                f"{location}: labels[{index}] is {labels[index]}; expected {IGNORED_LABEL} or the "
                f"id at that index, {ids[index]}. Labels must not be shifted"
            )
    return is_target


def _find_boundaries(
    record: dict[str, Any], arrays: dict[str, Any], location: str, length: int
) -> list[int]:
    """Returns the offsets of the documents that are packed in a record, and its length."""
    if record.get("seq_lengths"):
        lengths = _read_array(record, "seq_lengths", location)
        if lengths.sum() > length or (lengths < 0).any():
            raise InputError(f'{location}: "seq_lengths" {lengths} does not partition {length} ids')
        return [0, *np.cumsum(lengths)[:-1], length]
    return sorted({0, *np.flatnonzero(arrays.get("position_ids", 1) == 0), length})


def parse_token_record(
    record: dict[str, Any], field: str, location: str, vocab_size: int
) -> list[TokenIds]:
    """Returns the documents in `record[field]`, without padding. No token is added."""
    ids = _read_array(record, field, location)
    arrays = _read_per_token_arrays(record, location, len(ids))
    is_token = arrays.get("attention_mask", np.ones(len(ids))) == 1
    for index in np.flatnonzero(is_token & ((ids < 0) | (ids >= vocab_size)))[:1]:
        raise InputError(
            f"{location}: {field}[{index}] is {ids[index]}, but the vocabulary of --tokenizer has "
            f"the ids 0 to {vocab_size - 1}"
        )
    is_target = _compute_targets(ids, arrays, is_token, location)
    documents = []
    for start, end in pairwise(_find_boundaries(record, arrays, location, len(ids))):
        if len(indices := start + np.flatnonzero(is_token[start:end])):
            documents.append(TokenIds(ids[indices].tolist(), is_target[indices].tobytes()))
    return documents or [TokenIds([], b"")]
