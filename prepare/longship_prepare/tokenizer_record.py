"""Records in a token file the tokenizer, the chat template and the stop tokens that made it."""

import hashlib
import json
from functools import cache

import h5py
import numpy as np

from longship_prepare.chat import ChatFormat
from longship_prepare.tokenizer import HuggingFaceTokenizer, Tokenizer, find_added_ids
from longship_prepare.tokenizer_files import (
    SETTINGS_FILE,
    TEMPLATE_DIRECTORY,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Files,
    load_files,
    parse_json_file,
    serialize_json,
)

GENERIC_CLASS = "PreTrainedTokenizerFast"  # follows tokenizer.json, in transformers 4 and 5
ENCODING_KEYS = ("added_tokens", "normalizer", "pre_tokenizer", "model")
# With these, transformers would edit the tokenizer that tokenizer.json describes.
CLASS_SETTINGS = ("auto_map", "added_tokens_decoder", "fix_mistral_regex", "fast_tokenizer_files")


def _is_reproduced(tokenizer: HuggingFaceTokenizer) -> bool:
    """Returns whether the original files, in a directory, yield the same ids with no warning."""
    if tokenizer.loaded.is_reproduced:
        return True
    try:
        pretrained, has_warned = load_files(tokenizer.loaded.files)
        backend = pretrained.backend_tokenizer
    except Exception:  # any failure means that the files need rewriting
        return False
    backend.no_truncation()
    backend.no_padding()
    actual, expected = json.loads(backend.to_str()), json.loads(tokenizer.serialize_backend())
    return (
        not has_warned
        and all(actual[key] == expected[key] for key in ENCODING_KEYS)
        and find_added_ids(backend) == (tokenizer.prefix, tokenizer.suffix)
        and pretrained.special_tokens_map == tokenizer.named_tokens
    )


def _make_generic_files(tokenizer: HuggingFaceTokenizer) -> Files:
    """Returns files whose tokenizer.json alone determines the ids."""
    files = dict(tokenizer.loaded.files)
    settings = parse_json_file(files, SETTINGS_FILE)
    settings = {key: value for key, value in settings.items() if key not in CLASS_SETTINGS}
    settings |= tokenizer.named_tokens
    # An explicit false stops transformers from advising a change of the pre-tokenizer.
    settings |= {"tokenizer_class": GENERIC_CLASS, "fix_mistral_regex": False}
    files.pop("added_tokens.json", None)
    files[TOKENIZER_FILE] = tokenizer.serialize_backend().encode()
    files[SETTINGS_FILE] = serialize_json(settings)
    return files


def _replace_templates(files: Files, template_source: str) -> Files:
    files = {name: files[name] for name in files if not name.startswith(TEMPLATE_DIRECTORY)}
    settings = parse_json_file(files, SETTINGS_FILE)
    if settings.pop("chat_template", None) is not None:
        files[SETTINGS_FILE] = serialize_json(settings)
    return files | {TEMPLATE_FILE: template_source.encode()}


@cache
def _collect_files(tokenizer: Tokenizer, template_source: str | None) -> Files:
    files: Files = {}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        is_reproduced = _is_reproduced(tokenizer)
        files = tokenizer.loaded.files if is_reproduced else _make_generic_files(tokenizer)
    return files if template_source is None else _replace_templates(files, template_source)


def write_tokenizer_record(
    file: h5py.File,
    tokenizer: Tokenizer,
    chat_format: ChatFormat,
    stop_token_ids: set[int],
    has_conversations: bool,
) -> None:
    """Writes the group /tokenizer and the attributes that describe it."""
    group, digest = file.create_group("tokenizer"), hashlib.sha256()
    for name, content in sorted(_collect_files(tokenizer, chat_format.template_source).items()):
        compression = "gzip" if len(content) > 1 << 16 else None
        group.create_dataset(name, data=np.frombuffer(content, np.uint8), compression=compression)
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    # A prompt and a completion that are plain strings go through no template.
    has_conversations = has_conversations and chat_format.has_used_template
    file.attrs.update(tokenizer_digest=digest.hexdigest(), has_conversations=int(has_conversations))
    if stop_token_ids:
        file.attrs["stop_token_ids"] = np.array(sorted(stop_token_ids), np.int64)
