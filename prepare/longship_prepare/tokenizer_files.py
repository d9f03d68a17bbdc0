"""Finds the files of a Hugging Face tokenizer, and loads them through transformers."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from longship_prepare import InputError, format_exception
from longship_prepare.text_decoding import read_text
from longship_prepare.transformers_library import load_pretrained

TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_DIRECTORY = "additional_chat_templates"
ASSET_FILES = (
    SETTINGS_FILE,
    TEMPLATE_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "generation_config.json",
)

Files = dict[str, bytes]  # UTF-8 contents, by relative path


class LoadedTokenizer(NamedTuple):
    files: Files
    backend: tokenizers.Tokenizer  # produces the ids
    pretrained: Any  # transformers' object: holds the named tokens and the chat templates
    is_reproduced: bool  # `files` in a directory are known to load as `backend`, with no warning


def parse_json_file(files: Files, name: str) -> dict[str, Any]:
    """Returns {} if there is no such file."""
    return dict(json.loads(files.get(name, b"{}")))


def serialize_json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=2) + "\n").encode()


def load_files(files: Files, ignores_class: bool = False) -> tuple[Any, bool]:
    """Calls load_pretrained on a temporary directory that holds `files`."""
    with tempfile.TemporaryDirectory(prefix="longship-tokenizer-") as directory:
        for name, content in files.items():
            path = Path(directory, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return load_pretrained(directory, ignores_class)


def _download_files(name: str) -> Path:
    """Returns the model's directory in the hub's cache."""
    # Slow to import, and not needed for `bytes`.
    from huggingface_hub import errors, hf_hub_download

    for file in TOKENIZER_FILE, *ASSET_FILES:
        try:
            directory = Path(hf_hub_download(name, file)).parent
        except Exception as error:  # the hub's client raises those of several libraries
            if file == TOKENIZER_FILE or not isinstance(error, errors.EntryNotFoundError):
                raise InputError(
                    f"--tokenizer: {name} is not a file or a directory, and downloading its {file} "
                    f"from the Hugging Face hub failed: {format_exception(error)}"
                ) from None
    return directory


def _read_as_utf8(path: Path) -> bytes:
    """Returns the file's own bytes unless it has a byte order mark or another encoding."""
    text = read_text(path)
    content = path.read_bytes()
    return content if json.detect_encoding(content) == "utf-8" else text.encode()


def _add_token_types(files: Files) -> Files:
    """transformers rejects a token in tokenizer_config.json that is an object with no "__type"."""
    settings = parse_json_file(files, SETTINGS_FILE)
    tokens = {
        key: {"__type": "AddedToken"} | value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, dict) and "__type" not in value
    }
    return files | {SETTINGS_FILE: serialize_json(settings | tokens)} if tokens else files


def _read_files(tokenizer_path: Path) -> Files:
    directory = tokenizer_path.parent
    paths = [directory / name for name in ASSET_FILES]
    paths += sorted(directory.glob(f"{TEMPLATE_DIRECTORY}/*.jinja"))
    files = {str(p.relative_to(directory)): _read_as_utf8(p) for p in paths if p.is_file()}
    for name in files:
        try:
            if name.endswith(".json"):
                parse_json_file(files, name)
        except (ValueError, TypeError) as error:
            raise InputError(f"{directory / name} is not a valid JSON object: {error}") from None
    return _add_token_types(files) | {TOKENIZER_FILE: _read_as_utf8(tokenizer_path)}


def _parse_backend(files: Files, path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(files[TOKENIZER_FILE])
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{path} is not a valid tokenizer.json: {format_exception(error)}"
        ) from None


def _load_model_tokenizer(files: Files, hub_name: str | None) -> LoadedTokenizer:
    try:
        # transformers has rules for particular hub names.
        pretrained, has_warned = load_pretrained(hub_name) if hub_name else load_files(files)
    except ValueError:
        if "auto_map" not in parse_json_file(files, SETTINGS_FILE):
            raise
        pretrained = None
    if not hasattr(pretrained, "backend_tokenizer"):
        # The class is remote code, or Python code that returns no offsets.
        pretrained, _ = load_files(files, ignores_class=True)
        return LoadedTokenizer(files, pretrained.backend_tokenizer, pretrained, False)
    is_reproduced = not hub_name and not has_warned
    return LoadedTokenizer(files, pretrained.backend_tokenizer, pretrained, is_reproduced)


def load_hugging_face_tokenizer(name: str) -> LoadedTokenizer:
    """`name` is a tokenizer.json, a directory, or a model on the hub."""
    path, hub_name = Path(os.path.expanduser(name)), None
    if not path.exists():
        if name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
            raise InputError(f"--tokenizer: there is no file or directory {name}")
        path, hub_name = _download_files(name), name
    tokenizer_path = path / TOKENIZER_FILE if path.is_dir() else path
    if not tokenizer_path.exists():
        raise InputError(
            f"--tokenizer: {name} has no tokenizer.json. transformers writes one: "
            "AutoTokenizer.from_pretrained(DIRECTORY).save_pretrained(DIRECTORY)"
        )
    files = _read_files(tokenizer_path)
    backend = None if path.is_dir() else _parse_backend(files, tokenizer_path)
    try:
        if backend:
            return LoadedTokenizer(files, backend, load_files(files, ignores_class=True)[0], False)
        loaded = _load_model_tokenizer(files, hub_name)
    except InputError:
        raise
    except Exception as error:  # transformers passes on those of several libraries
        _parse_backend(files, tokenizer_path)
        raise InputError(
            f"--tokenizer: transformers cannot load {name}: {format_exception(error)}"
        ) from None
    # Loading by name downloads the additional templates.
    return loaded._replace(files=_read_files(tokenizer_path)) if hub_name else loaded
