"""Runs `longship prepare` from the checkout, with a tiny tokenizer that needs no network."""

import json
import os
import random
import sys
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pytest
import tokenizers
import xxhash
from harness import expect_input_error, run_longship

# The interpreter that runs the tests has the package's dependencies installed.
PYTHON = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = [
    "the",
    "long",
    "ship",
    "sails",
    "north.",
    "été",
    "海の",
    "1234567",
    "\n",
    "\n\n",
    " ",
    "🙂",
]


def make_prose(word_count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


def write_tokenizer(directory, kind="byte-level", **settings):
    """`metaspace` imitates Llama 2: a leading start token and space, and no word splitting."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    pre_tokenizers = tokenizers.pre_tokenizers
    is_byte_level = kind == "byte-level"
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel(add_prefix_space=False)
        if is_byte_level
        else pre_tokenizers.Metaspace(split=False)
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320 if is_byte_level else 90,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator([make_prose(20, seed) for seed in range(50)], trainer)
    if is_byte_level:
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 0)]
        )
    directory.mkdir(exist_ok=True)
    tokenizer.enable_truncation(8)  # as in some published tokenizers
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer.no_truncation()
    settings = {"eos_token": {"content": "<|end|>"}, "chat_template": TEMPLATE} | settings
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def encode_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_documents(path, name="tokens"):
    with h5py.File(path) as file:
        values = file[name][...].tolist()
        assert file["offsets"][-1] == len(values)
        return [values[start:end] for start, end in pairwise(file["offsets"][...])]


def hash_document(ids):
    return xxhash.xxh3_64_intdigest(np.array(ids, "<u4").tobytes())


def split_documents(documents, valid_fraction):
    """Returns the training and the validation documents, by the rule in docs/prepare.md."""
    hashes = [hash_document(ids) for ids in documents]
    valid_hashes = {value for value in hashes if (value >> 11) * 2**-53 < valid_fraction}
    valid_hashes = (valid_hashes | {min(hashes)}) - {max(hashes)}
    return tuple(
        [ids for ids in documents if (hash_document(ids) in valid_hashes) == is_valid]
        for is_valid in (False, True)
    )


def mark_slow_except(values, *default_values):
    """Returns parameters of which only `default_values` run in the default tier."""
    return [
        pytest.param(value, marks=() if value in default_values else pytest.mark.slow)
        for value in values
    ]


def encode_bytes(*texts):
    """Returns the documents that the tokenizer `bytes` makes of `texts`."""
    return [[256, *text.encode(), 257] for text in texts]


class Workspace:
    """A working directory with a tokenizer in `tiny`, where `prepare` writes out.h5."""

    def __init__(self, directory):
        self.directory, self.out = directory, directory / "out.h5"
        self.tokenizer = write_tokenizer(directory / "tiny")

    def write(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def make_arguments(self, *arguments, tokenizer="tiny"):
        return ["prepare", *arguments, "--tokenizer", tokenizer, "--out", "out.h5"]

    def prepare(self, *arguments, **options):
        self.result = run_longship(
            *self.make_arguments(*arguments, **options), cwd=self.directory, env=PYTHON
        )
        return read_documents(self.out)

    def expect_error(self, *arguments, **options):
        paths_before = sorted(self.directory.iterdir())
        message = expect_input_error(
            *self.make_arguments(*arguments, **options), cwd=self.directory, env=PYTHON
        )
        assert sorted(self.directory.iterdir()) == paths_before
        return message

    def ids(self, text):
        return [*self.tokenizer.encode(text).ids, self.tokenizer.token_to_id("<|end|>")]
