"""Encodings and typos in user files, and the escaping of control characters in all output.

tests/unit/options/test_config_forms.c tests more variants of every shipped config.
"""

import json
import os

import numpy as np
import pytest
import yaml
from harness import (
    ROOT,
    expect_input_error,
    make_random_documents,
    make_validation_settings,
    run_longship,
    write_tokens,
)
from hf_files import assert_same_bits, make_import_job, make_random_model, write_model

QUICKSTART = (ROOT / "configs" / "quickstart.yaml").read_text()

# Clears the screen, sets the title, starts a line, and is markup in YAML and JSON.
CONTROL_TEXT = "a\x1b[2J\x1b]0;t\x07\x9b\nlongship: \"x\": #'y' \\ é\u202e"


def assert_output_escaped(result):
    output = result.stdout + result.stderr
    assert not set(output) & set("\x1b\x07\x9b\u202e\ufffd"), output
    assert '\nlongship: "x"' not in output


def test_windows_encoded_config_produces_same_run(tmp_path):
    (tmp_path / "book.txt").write_text("Call me Ishmael. " * 20)
    windows_text = QUICKSTART.replace("wsd", "WSD").replace(": ", ":\t").replace("\n", "\r\n")
    variants = {"plain": QUICKSTART.encode(), "mark": windows_text.encode("utf-8-sig")}
    variants["wide"] = windows_text.encode("utf-16")
    overrides = ["data={train: book.txt, seq_len: 16, valid_fraction: 0}", "parallel.cp=1"]
    runs = []
    for name, content in variants.items():
        (tmp_path / f"{name}.yaml").write_bytes(content)
        run_longship(
            "train", f"{name}.yaml", *overrides, "run={stop_at: 2, threads: 1}", cwd=tmp_path
        )
        run = tmp_path / "runs" / name
        lines = (run / "metrics.jsonl").read_text().splitlines()
        config = (run / "config.yaml").read_text().replace(f"runs/{name}", "")
        runs.append((config, [json.loads(line)["loss"] for line in lines]))
    assert len(runs[0][1]) == 2
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    ("old", "new", "encoding", "cause"),
    [
        ("\n  ", "\n\t", "utf-8", "indent with spaces, not tabs"),
        ("\n  ", "\n\t", "utf-16", "indent with spaces, not tabs"),
        ("\n  ", "\n\xa0\xa0", "utf-8", "no-break space"),
        ("model:", "Model:", "utf-8", 'unknown key "Model"; did you mean "model"?'),
        ("lr:", "LR:", "utf-8", 'unknown key "optimizer.LR"; did you mean "lr"?'),
        ("lr:", "l\u200br:", "utf-8", r'unknown key "optimizer.l\xe2\x80\x8br"'),
        ("model:", "[model]\nlayers = 2", "utf-8", "write `key: value`"),
        ("6e-3", "0,006", "utf-8", 'optimizer.lr must be a number from 0 up, not "0,006"'),
        ("1000", "1,000", "utf-8", 'an integer from 1 to 99999999, not "1,000"'),
        ("1000", "1k", "utf-8", 'an integer from 1 to 99999999, not "1k"'),
        ("wsd", "\u201cwsd\u201d", "utf-8", 'not "\u201cwsd\u201d"'),
        ("A small", "Caf\xe9", "cp1252", "not text in UTF-8"),
        ("", "", "utf-16-le", "UTF-16 with a byte-order mark"),
        ("", "", "utf-32", "not text in UTF-8, or in UTF-16"),
    ],
)
def test_malformed_config_is_rejected_with_cause(tmp_path, old, new, encoding, cause):
    (tmp_path / "mine.yaml").write_bytes(QUICKSTART.replace(old, new).encode(encoding))
    message = expect_input_error("train", "mine.yaml", cwd=tmp_path)
    assert message.startswith("longship: mine.yaml:")
    assert cause in message


def test_import_accepts_json_with_a_byte_order_mark_and_crlf(tmp_path):
    config, tensors = make_random_model(_name_or_path="café")
    model = write_model(tmp_path / "model", config, tensors, shards=2)
    for path in model.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    job = make_import_job(tmp_path, model)
    job.train()
    assert_same_bits(job.read_tensors(), tensors)


@pytest.mark.sanitize
def test_control_characters_are_escaped_in_every_output(job):
    tokens = job.directory / f"{CONTROL_TEXT}.h5".replace("[", "(")
    write_tokens(tokens, make_random_documents([40, 30]), vocab_size=67, tokenizer=CONTROL_TEXT)
    job.run = job.directory / f"run {CONTROL_TEXT}"
    job.settings |= {
        "data.train": tokens,
        **make_validation_settings({CONTROL_TEXT: tokens}),
        "run.dir": job.run,
    }
    commands = [
        job.make_arguments(),
        job.make_arguments(),  # which has nothing left to do
        job.make_arguments({"train.steps": 3, "run.allow_changes": ["train"]}),
        job.make_arguments(name="eval"),
        ["inspect", tokens],
        ["inspect", job.run, "--verify"],
        ["export", job.run, job.directory / f"export {CONTROL_TEXT}"],
    ]
    for arguments in commands:
        assert_output_escaped(run_longship(*arguments))

    stored = yaml.safe_load((job.run / "config.yaml").read_text())
    assert stored["data"]["tokenizer"] == CONTROL_TEXT
    assert stored["data"]["valid"] == {CONTROL_TEXT: [str(tokens)]}
    assert stored["run"]["dir"] == str(job.run)
    assert (
        list(job.read_metrics()[-1]["valid_losses"])
        == list(job.evaluate()["sets"])
        == [CONTROL_TEXT]
    )
    assert json.loads(run_longship("inspect", tokens, "--json").stdout)["tokenizer"] == CONTROL_TEXT


@pytest.mark.parametrize("ranks", [1, 2])
def test_error_message_escapes_name_on_one_line(job, ranks):
    message = job.expect_error({"data.train": CONTROL_TEXT}, ranks=ranks)
    assert r"""a\x1b[2J\x1b]0;t\x07\xc2\x9b\nlongship: "x": #'y' \ é\xe2\x80\xae""" in message


@pytest.mark.sanitize
def test_invalid_utf8_is_escaped_or_rejected(job):
    directory = job.directory / "old"
    directory.mkdir()
    (directory / os.fsdecode(b"caf\xe9.txt")).write_text("Call me Ishmael. " * 9)
    assert_output_escaped(job.train({"data.train": directory}))
    assert_output_escaped(job.train({"data.train": directory, "train.steps": 3}, status=None))

    tokens = write_tokens(job.directory / "odd.h5", [[1, 2, 3]], tokenizer=np.bytes_(b"caf\xe9"))
    assert_output_escaped(run_longship("inspect", tokens))
    assert json.loads(run_longship("inspect", tokens, "--json").stdout)["tokenizer"].startswith(
        "caf"
    )
    settings = {"data.train": tokens, "model.vocab": 9, "run.dir": job.directory / "other"}
    assert r'"caf\xe9" is not UTF-8' in job.expect_error(settings)
