"""Checkpoints and token files written by earlier releases. Never regenerate them.

fixtures/release-1.0 was written by that release: two token files from `prepare`, one with a loss
mask, and step 30 of 40 on their mixture, with tp 2, from a Hugging Face model. So its index has
every optional part. fixtures/format-1 has none of them, and no integrity headers: it is step 30 on
format-1-tokens.h5, the harness's documents, with tp 2. fixtures/release-1.0/split is a run at step
4 of 8, with data.valid_fraction, whose data has a README, a validation file and copied documents.
The expected values were recorded when the fixtures were written.
"""

import json
import shutil

import h5py
import numpy as np
import pytest
from harness import (
    ROOT,
    Job,
    expect_input_error,
    make_random_documents,
    read_tensors,
    run_longship,
    write_tokens,
)
from stored import STATES, write_non_finite_checkpoint

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "release-1.0"
RELEASE_CHECKPOINT, HEADERLESS_CHECKPOINT = RELEASE / "step-00000030", FIXTURES / "format-1"


def inspect_and_verify(path):
    return json.loads(run_longship("inspect", path, "--verify", "--json").stdout)


def restore_run(directory, checkpoint):
    """Copies `checkpoint` into a run in `directory`, and writes its config to stored.yaml."""
    shutil.copytree(checkpoint, directory / "run" / "checkpoints" / "step-00000030")
    with h5py.File(checkpoint / "index.h5") as index:
        (directory / "stored.yaml").write_text(index.attrs["config"])


def finish_run(directory):
    """Trains on one rank, and returns the metrics of steps 31 to 40."""
    run_longship("train", "stored.yaml", "parallel.tp=1", "run.stop_at=null", cwd=directory)
    lines = [*map(json.loads, (directory / "run" / "metrics.jsonl").read_text().splitlines())]
    assert [line["step"] for line in lines] == [*range(31, 41)]
    return lines


def read_file_layout(path):
    """Returns the integrity header's magic bytes, and the type of every dataset and attribute."""
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        types = {name: getattr(file[name], "dtype", None) for name in names}
        return path.read_bytes()[:8], types, {k: type(v) for k, v in file.attrs.items()}


@pytest.fixture
def release_directory(tmp_path):
    restore_run(tmp_path, RELEASE_CHECKPOINT)
    for name in ("chat.h5", "text.h5"):
        shutil.copy(RELEASE / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "documents", "tokens", "has_loss_mask"),
    [("chat.h5", 10, 350, True), ("text.h5", 5, 204, False)],
)
def test_release_1_0_token_files_verify(name, documents, tokens, has_loss_mask):
    report = inspect_and_verify(RELEASE / name)
    assert (report["documents"], report["tokens"], report["loss_mask"]) == (
        documents,
        tokens,
        has_loss_mask,
    )
    assert (report["vocab"], report["tokenizer"]) == (320, "tiny")


def test_release_1_0_checkpoint_verifies_and_exports(tmp_path):
    report = inspect_and_verify(RELEASE_CHECKPOINT)
    assert (report["step"], report["tokens"], report["parameters"]) == (30, 1650, 3032)
    for group in STATES:
        tensors = read_tensors(RELEASE_CHECKPOINT / "index.h5", group)
        assert {name: list(tensor.shape) for name, tensor in tensors.items()} == report["tensors"]
        assert all(np.isfinite(tensor).all() for tensor in tensors.values())
    run_longship("export", RELEASE_CHECKPOINT, tmp_path / "export")
    with h5py.File(RELEASE_CHECKPOINT / "index.h5") as index:
        tokenizer = index["hugging_face/tokenizer.json"][...].tobytes()
    assert (tmp_path / "export" / "tokenizer.json").read_bytes() == tokenizer


def test_release_1_0_checkpoint_evaluates(release_directory):
    arguments = ["stored.yaml", "parallel.tp=1", "data.valid=chat.h5", "--json"]
    assert "was trained on 10" in expect_input_error("eval", *arguments, cwd=release_directory)
    arguments += ["data.valid_overlap=keep", "data.seq_len=64"]
    report = json.loads(run_longship("eval", *arguments, cwd=release_directory).stdout)
    assert (report["loss"], report["targets"]) == (pytest.approx(2.8397010, rel=1e-5), 229)


def test_release_1_0_checkpoint_resumes_with_compatible_layout(release_directory):
    lines = finish_run(release_directory)
    assert [line["targets"] for line in lines] == [55, 11, 59, 61, 38, 60, 37, 60, 60, 39]
    assert [lines[0]["loss"], lines[-1]["loss"]] == pytest.approx([2.7101397, 2.8570514], rel=1e-5)
    written = release_directory / "run" / "checkpoints" / "step-00000040"
    for name in ("index.h5", "rank-00000.h5"):
        magic, *expected = read_file_layout(RELEASE_CHECKPOINT / name)
        written_magic, *actual = read_file_layout(written / name)
        assert written_magic == magic
        assert all(old.items() <= new.items() for old, new in zip(expected, actual, strict=True))
        assert read_file_layout(RELEASE_CHECKPOINT / name)[0] == b"longship"


@pytest.fixture
def split_run(tmp_path):
    return shutil.copytree(RELEASE / "split", tmp_path / "split")


def evaluate_split_run(directory, *arguments):
    return json.loads(run_longship("eval", "run.yaml", "--json", *arguments, cwd=directory).stdout)


def test_release_1_0_run_resumes_twice_with_same_data_order_and_split(split_run):
    run_longship("train", "run.yaml", "run.stop_at=6", cwd=split_run)
    errors = run_longship("train", "run.yaml", cwd=split_run).stderr
    assert "keeps the split of release 1.0" in errors
    lines = [*map(json.loads, (split_run / "run" / "metrics.jsonl").read_text().splitlines())]
    assert [line["targets"] for line in lines] == [32, 30, 29, 22, 32, 26, 32, 32]
    losses = [lines[-1]["loss"], lines[-1]["valid_loss"]]
    assert losses == pytest.approx([5.2028990, 5.5612044], rel=1e-5)


@pytest.mark.parametrize("resumes_first", [False, True])
def test_adding_file_to_release_1_0_run_keeps_split(split_run, resumes_first):
    """Release 1.0 validated on 98 targets, in five documents. It trained on a copy of one, of 8."""
    if resumes_first:
        run_longship("train", "run.yaml", "run.stop_at=5", cwd=split_run)
    before = evaluate_split_run(split_run)
    assert before["targets"] == 98 - 8
    added = make_random_documents([2], seed=9)
    write_tokens(split_run / "data" / "0.h5", added, vocab_size=258, tokenizer="bytes")
    assert evaluate_split_run(split_run) == before
    run_longship("train", "run.yaml", "run.allow_changes=[data.train]", cwd=split_run)
    assert evaluate_split_run(split_run)["targets"] == before["targets"]


def test_eval_rejects_unreproducible_release_1_0_split(split_run):
    (split_run / "data" / "README.md").unlink()
    assert "may have been trained on" in expect_input_error("eval", "run.yaml", cwd=split_run)


def test_eval_rejects_rewritten_file_of_release_1_0_run(split_run):
    path = split_run / "data" / "a.h5"
    with h5py.File(path) as file:
        documents = np.split(file["tokens"][:], file["offsets"][1:-1])
    write_tokens(path, documents[1:], vocab_size=258, tokenizer="bytes")
    message = expect_input_error("eval", "run.yaml", "data.valid=data/a.h5", cwd=split_run)
    assert "may have been trained on" in message


def test_warm_start_inherits_trained_files_of_release_1_0_run(split_run):
    write_tokens(split_run / "b.h5", make_random_documents([30]), vocab_size=258, tokenizer="bytes")
    arguments = ["model.from=run/checkpoints/step-00000004", "run.dir=stage", "train.steps=1"]
    run_longship(
        "train", "run.yaml", *arguments, "data.train=b.h5", "data.valid_fraction=0", cwd=split_run
    )
    assert "was trained on" in expect_input_error(
        "eval", "stage", "data.valid=data/a.h5", cwd=split_run
    )


def test_release_1_0_run_skips_new_validation_file(split_run):
    attributes = {"vocab_size": 258, "tokenizer": "bytes", "split": "valid"}
    write_tokens(split_run / "data" / "new.h5", make_random_documents([30]), **attributes)
    arguments = ["data.valid_fraction=0", "run.allow_changes=[data]"]
    run_longship("train", "run.yaml", *arguments, cwd=split_run, ranks=2)
    with h5py.File(split_run / "run" / "checkpoints" / "step-00000008" / "index.h5") as index:
        assert b"new.h5" not in index["manifest/data_files"][:].tobytes()


def test_eval_of_release_1_0_run_skips_documentation_in_data_valid(split_run):
    directory = split_run / "valid"
    directory.mkdir()
    write_tokens(directory / "b.h5", make_random_documents([30]), vocab_size=258, tokenizer="bytes")
    (directory / "README.md").write_text("A dataset card.")
    assert evaluate_split_run(split_run, "data.valid=valid")["targets"] == 29


def test_checkpoint_without_integrity_header_evaluates(tmp_path):
    inspect_and_verify(HEADERLESS_CHECKPOINT)
    shape = {"model.layers": 1, "model.dim": 8, "model.heads": 2, "model.ffn_dim": 8}
    job = Job(tmp_path, {**shape, "model.tie_embeddings": True})
    report = job.evaluate(
        {"data.valid": tmp_path / "tokens.h5"}, "--checkpoint", HEADERLESS_CHECKPOINT
    )
    assert (report["step"], report["targets"]) == (30, 282)
    assert report["loss"] == pytest.approx(3.1487022, rel=1e-5)


def test_checkpoint_without_integrity_header_resumes(tmp_path):
    restore_run(tmp_path, HEADERLESS_CHECKPOINT)
    inspect_and_verify(shutil.copy(FIXTURES / "format-1-tokens.h5", tmp_path / "tokens.h5"))
    lines = finish_run(tmp_path)
    assert [lines[0]["loss"], lines[-1]["loss"]] == pytest.approx([3.277696, 3.0369495], rel=1e-5)


def test_non_finite_checkpoint_with_no_steps_left_is_rejected(tmp_path):
    restore_run(tmp_path, write_non_finite_checkpoint(tmp_path / "edited", np.nan))
    shutil.copy(FIXTURES / "format-1-tokens.h5", tmp_path / "tokens.h5")
    message = expect_input_error(
        "train", "stored.yaml", "parallel.tp=1", "run.stop_at=30", cwd=tmp_path
    )
    assert "step-00000030" in message and "not finite" in message
