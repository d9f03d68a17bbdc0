"""Writes tokenizer directories, and token files that record them as `longship prepare` does."""

import hashlib
import json

import h5py
import numpy as np
from harness import make_random_documents, write_tokens

VOCABULARY = {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4}
END_ID, TURN_END_ID = 5, 6


def make_tokenizer_json(added_tokens=("</s>", "<|end|>"), normalizer=None, **model_keys):
    model = {"type": "BPE", "vocab": VOCABULARY, "merges": ["a b", "b c"], **model_keys}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        {"id": len(model["vocab"]) + index, "content": content, "special": True, **flags}
        for index, content in enumerate(added_tokens)
    ]
    return {"added_tokens": added, "normalizer": normalizer, "model": model}


def write_files(directory, files):
    """A value of `files` is the file's text, or its JSON value."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


def write_tokenizer_directory(directory, files=None, **keys):
    defaults = {
        "tokenizer.json": make_tokenizer_json(**keys),
        "tokenizer_config.json": {"eos_token": "</s>"},
    }
    return write_files(directory, defaults | (files or {}))


def write_recorded_tokens(path, directory, template=None, stop_token_ids=(END_ID,), **keys):
    """With `template` the file holds conversations. `keys` go to write_tokens."""
    files = {
        str(file.relative_to(directory)): file.read_bytes()
        for file in sorted(directory.rglob("*"))
        if file.is_file() and not (template and file.suffix == ".jinja")
    }
    if template:
        files["chat_template.jinja"] = template.encode()
    seed = int.from_bytes(path.name.encode(), "little")
    keys = {"documents": make_random_documents([30, 20], len(VOCABULARY), seed), **keys}
    write_tokens(path, **{"tokenizer": str(directory), "vocab_size": 16, **keys})
    with h5py.File(path, "a") as file:
        for name, content in files.items():
            file[f"tokenizer/{name}"] = np.frombuffer(content, np.uint8)
        file.attrs["tokenizer_digest"] = hashlib.sha256(repr(files).encode()).hexdigest()
        file.attrs["stop_token_ids"] = np.array(stop_token_ids, np.int64)
        file.attrs["has_conversations"] = int(template is not None)
    return path


def read_json(path):
    return json.loads(path.read_text())
