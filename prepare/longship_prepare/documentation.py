"""Recognises the files that describe a dataset and are not part of its data."""

import json
import os
import re
from pathlib import Path

from longship_prepare import InputError
from longship_prepare.formats import Format, detect_format
from longship_prepare.records import get_content_fields
from longship_prepare.streams import open_input
from longship_prepare.text_decoding import decode_head, read_text

DOCUMENTATION_NAME = re.compile(
    r"""
    ( (readme|licen[cs]e|copying) ([._-][a-z0-9]+(\.\d+)?(-[\d.]+)?){0,2}
    | notice | copyright | citation | changelog | changes | authors | contributing
    | code_of_conduct | datasheet | (data(set)?[_-]?)?card | metadata | manifest
    | (sha\d+|md5|check)sums?
    ) (\.[a-z]+)?
    | .+\.(sha\d+|md5|cff)
    """,
    re.IGNORECASE | re.VERBOSE,
)
# These describe a dataset even if they have a key such as "input" or "text".
METADATA_NAME = re.compile(
    r"(dataset_)?(infos?|dict|state|stats|meta(data)?|manifest|config)\.json"
)
# What `datasets` leaves beside its shards: transformed copies of their rows.
DATASETS_CACHE_NAME = re.compile(r"cache-[0-9a-f]{16}(_.*)?\.arrow")
DATASET_CARD = re.compile(
    r"---\n(?:(?!---).*\n)*?(dataset_info|configs|task_categories|size_categories|pretty_name"
    r"|license|language):"
)
LOADING_SCRIPT = re.compile(r"^class \w+\((\w+\.)*(Generator|Arrow)BasedBuilder\)", re.MULTILINE)
MAX_METADATA_BYTES = 1 << 26


def _is_json_metadata(path: Path, text_field: str | None) -> bool:
    """True for a .json file of one object that is no record. A numbered file is a shard."""
    if not re.fullmatch(r"\D+\.json", path.name) or path.stat().st_size > MAX_METADATA_BYTES:
        return False
    try:
        content = json.loads(read_text(path))
    except (InputError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and (
        bool(METADATA_NAME.fullmatch(path.name))
        or get_content_fields(text_field).isdisjoint(content)
    )


def _is_dataset_card(path: Path) -> bool:
    """True for a README.md with the YAML front matter of the Hugging Face hub."""
    if path.name.lower() != "readme.md":
        return False
    with open_input(path) as stream:
        return bool(DATASET_CARD.match(decode_head(stream.head)))


def _is_loading_script(path: Path) -> bool:
    """True for the Python file with which `datasets` once loaded a dataset."""
    if path.suffix != ".py":
        return False
    with open_input(path) as stream:
        return bool(LOADING_SCRIPT.search(decode_head(stream.head)))


def _is_shard(path: Path, text_field: str | None, as_text: bool) -> bool:
    """True for a file of records, or a compressed file."""
    try:
        with open_input(path) as stream:
            return stream.is_compressed or detect_format(stream, text_field, as_text) != Format.TEXT
    except InputError:  # reported when the file is read
        return False


def find_documentation(paths: list[Path], text_field: str | None, as_text: bool) -> set[Path]:
    """Returns the documentation among `paths` that has a shard in its directory or below it.

    Among plain text files a README is text like the rest, unless it is a dataset card.
    """
    candidates = {
        path
        for path in paths
        if _is_json_metadata(path, text_field)
        or _is_loading_script(path)
        or (DOCUMENTATION_NAME.fullmatch(path.name) and not _is_shard(path, text_field, as_text))
        or (DATASETS_CACHE_NAME.fullmatch(path.name) and path.with_name("state.json").exists())
    }
    directories = {path: Path(os.path.abspath(path)).parent for path in candidates}
    card_directories = {directories[path] for path in candidates if _is_dataset_card(path)}
    unresolved_directories = set(directories.values())
    for path in paths:
        if not unresolved_directories:
            break
        parents = unresolved_directories.intersection(Path(os.path.abspath(path)).parents)
        if parents and path not in candidates:
            is_shard = _is_shard(path, text_field, as_text)
            unresolved_directories -= parents if is_shard else parents & card_directories
    return {path for path in candidates if directories[path] not in unresolved_directories}
