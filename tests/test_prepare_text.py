"""The ids of plain text: start and end tokens, and long texts that `prepare` cuts into segments."""

import base64
import json
import random
import sys

import pytest
import tokenizers
from harness import LONGSHIP, run_longship
from preparing import (
    PYTHON,
    Workspace,
    encode_json_lines,
    make_prose,
    mark_slow_except,
    write_tokenizer,
)
from tokenizers import Regex, models, pre_tokenizers, trainers

LENGTH = 210_000  # characters, which makes three segments
# As in Llama 3: digits in groups of three, and whitespace through its last newline.
WORD_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"

# A process inherits its parent's peak memory, so a small parent starts it. One core fixes the
# size of a batch.
PEAK_MEMORY_SCRIPT = """
import os, resource, subprocess, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def make_boundary_free_texts(length):
    generator = random.Random(length)
    return {
        "letters": "".join(generator.choices("abc", k=length)),
        "cjk": "".join(generator.choices("海の船は北へ", k=length)),
        "base64": base64.b64encode(generator.randbytes(length * 3 // 4)).decode(),
        "digits": "x" + "".join(generator.choices("012", k=length)),
        "repeated": "bcb" + "a" * length,
        "periodic": "c" + "abcab" * (length // 5),
        "repeated-words": "b " + "a " * (length // 2),
        "spaces": "a" + " " * length + "b",
        "indentation": "a\n" + " " * length + "\nb",
    }


def train_tokenizer(workspace, model, trainer, pre_tokenizer):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    samples = [
        text for length in range(20, 80, 3) for text in make_boundary_free_texts(length).values()
    ]
    tokenizer.train_from_iterator(samples, trainer)
    tokenizer.save(str(workspace.directory / "trained.json"))
    return tokenizer


def make_bpe_trainer():
    return trainers.BpeTrainer(vocab_size=400, show_progress=False)


TOKENIZERS = {
    "split-bpe": lambda: (
        models.BPE(),
        make_bpe_trainer(),
        pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
    ),
    "metaspace-bpe": lambda: (
        models.BPE(),
        make_bpe_trainer(),
        pre_tokenizers.Metaspace(split=False),
    ),
    "unigram": lambda: (
        models.Unigram(),
        trainers.UnigramTrainer(
            vocab_size=200, special_tokens=["?"], unk_token="?", show_progress=False
        ),
        pre_tokenizers.Metaspace(),
    ),
    "wordpiece": lambda: (
        models.WordPiece(unk_token="?"),
        trainers.WordPieceTrainer(vocab_size=400, special_tokens=["?"], show_progress=False),
        pre_tokenizers.BertPreTokenizer(),
    ),
}


@pytest.mark.parametrize("kind", mark_slow_except(TOKENIZERS, "split-bpe"))
def test_text_without_spaces_matches_unsegmented_ids(workspace, kind):
    tokenizer = train_tokenizer(workspace, *TOKENIZERS[kind]())
    texts = make_boundary_free_texts(LENGTH)
    names = [workspace.write(name, text) for name, text in texts.items()]
    documents = workspace.prepare(*names, "--no-eos", tokenizer="trained.json")
    encodings = tokenizer.encode_batch_fast(list(texts.values()))
    results = zip(names, documents, encodings, strict=True)
    assert [name for name, ids, encoding in results if ids != encoding.ids] == []


def test_memory_does_not_grow_with_text_without_spaces(workspace):
    def measure_peak_bytes(byte_count):
        name = workspace.write("a.txt", "a" * byte_count)
        arguments = (
            "-c",
            PEAK_MEMORY_SCRIPT,
            LONGSHIP,
            *workspace.make_arguments(name, "--force", tokenizer="bytes"),
        )
        result = run_longship(
            *arguments, program=sys.executable, cwd=workspace.directory, env=PYTHON
        )
        return int(result.stdout.split()[-1]) * 1024

    assert measure_peak_bytes(24 << 20) - measure_peak_bytes(6 << 20) < 50 << 20


@pytest.mark.slow
def test_tokens_that_depend_on_distant_text_are_rejected(workspace):
    """This pre-tokenizer merges a run of digits only if a letter ends it."""
    vocabulary = {"1": 0, "x": 1, "11": 2}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("1", "1")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\A1+x|1"), "isolated")
    tokenizer.save(str(workspace.directory / "trained.json"))
    name = workspace.write("a.txt", "1" * LENGTH + "x")
    assert "a.txt: the tokens of" in workspace.expect_error(
        name, "--no-eos", tokenizer="trained.json"
    )


@pytest.mark.peer
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "FacebookAI/xlm-roberta-base"])
def test_published_tokenizer_matches_unsegmented_ids(workspace, model):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(model)
    texts = [*make_boundary_free_texts(LENGTH).values(), *(c * LENGTH for c in "-=\n0🙂")]
    name = workspace.write("a.jsonl", encode_json_lines({"text": text} for text in texts))
    documents = workspace.prepare(name, "--no-eos", tokenizer=model)
    results = zip(texts, documents, strict=True)
    assert [text[:9] for text, ids in results if ids != reference(text).input_ids] == []


def test_start_and_end_tokens_are_not_duplicated(workspace):
    tokenizer = workspace.tokenizer = write_tokenizer(workspace.directory / "tiny", "metaspace")
    long_text = make_prose(30_000)
    texts = {
        "<|start|>the ship<|end|>": "<|start|>the ship<|end|>",
        "<|start|>the ship": "<|start|>the ship<|end|>",
        "<|start|>the ship<|end|>\n": "<|start|>the ship<|end|>\n",
        "the<|end|><|start|>ship": "<|start|>the<|end|><|start|>ship<|end|>",
        f"<|start|>{long_text}<|end|>": f"<|start|>{long_text}<|end|>",
    }
    name = workspace.write("a.jsonl", encode_json_lines({"text": text} for text in texts))
    expected = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts.values()]
    assert workspace.prepare(name) == expected


def test_vocabulary_may_contain_nul(workspace):
    workspace.tokenizer.add_tokens(["\0"])
    workspace.tokenizer.save(str(workspace.directory / "tiny/tokenizer.json"))
    name = workspace.write("a.jsonl", json.dumps({"text": "the\0ship"}))
    assert workspace.prepare(name) == [workspace.ids("the\0ship")]
