"""`inspect --show` decodes documents and marks their targets."""

import json

import pytest
from harness import expect_input_error, run_longship, write_tokens
from preparing import PYTHON, write_tokenizer
from tokenizer_records import make_tokenizer_json, write_files, write_recorded_tokens


def show_documents(path, count, *flags, env=PYTHON):
    return run_longship("inspect", path, "--show", count, *flags, env=env)


@pytest.mark.sanitize
def test_show_decodes_bytes_safely_for_a_terminal(tmp_path):
    ids = [256, *"é\x1b[2J\0\n".encode(), 0xFF, *("海" * 2000).encode(), 257]
    path = write_tokens(tmp_path / "a.h5", [ids, [256], [256, 257]], tokenizer="bytes")
    output = show_documents(path, 2).stdout
    assert f"<begin>⟦é\\x1b[2J\\x00\n\\xff{'海' * 2000}<end>⟧\n" in output
    assert output.endswith("document 2: 1 tokens, with targets in ⟦ ⟧\n<begin>\n")
    shown = json.loads(show_documents(path, 99, "--json").stdout)["shown"]
    assert len(shown) == 3
    assert shown[0]["segments"][1]["ids"] == ids[1:]
    assert shown[0]["segments"][1]["text"].startswith("é\x1b[2J\0\n\\xff海")


@pytest.mark.sanitize
def test_show_decodes_with_the_recorded_tokenizer(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tiny")
    question, answer = tokenizer.encode("été 海の?").ids, tokenizer.encode(" \x1b<|end|>").ids
    path = write_recorded_tokens(
        tmp_path / "a.h5",
        tmp_path / "tiny",
        "template",
        [1],
        documents=[[*question, *answer, 399]],
        loss_mask=[[0] * len(question) + [1] * len(answer) + [0]],
        vocab_size=400,
        split="train",
    )
    (tmp_path / "tiny/tokenizer.json").unlink()
    assert "\nété 海の?⟦ \\x1b<|end|>⟧<id 399>\n" in show_documents(path, 1).stdout

    without_python = show_documents(path, 1, "--json", env={"PATH": str(tmp_path)})
    assert "showing token ids" in without_python.stderr
    report = json.loads(without_python.stdout)
    assert report["shown"][0]["segments"][1] == {"is_target": True, "ids": answer}
    expected = {"chat_templates": "default", "has_conversations": True, "stop_token_ids": [1]}
    assert expected.items() <= report["tokenizer_record"].items()
    assert report["splits"] == {"train": 1}


def test_show_keeps_the_space_that_starts_a_target(tmp_path):
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    tokenizer = make_tokenizer_json(vocab={"▁a": 0, "▁b": 1}, merges=[]) | {"decoder": decoder}
    directory = write_files(tmp_path / "tokenizer", {"tokenizer.json": tokenizer})
    path = write_tokens(tmp_path / "a.h5", [[0, 1]], tokenizer=str(directory))
    assert "\na⟦ b⟧\n" in show_documents(path, 1).stdout


def test_show_prints_ids_without_a_tokenizer(job):
    path = write_tokens(job.directory / "a.h5", [[7, 8, 9, 10]], loss_mask=[[1, 1, 1, 0]])
    assert "\n7 ⟦8 9⟧ 10\n" in show_documents(path, 1).stdout
    job.train()
    assert "--show takes a dataset" in expect_input_error("inspect", job.run, "--show", 1)
