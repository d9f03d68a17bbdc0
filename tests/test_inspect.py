"""longship inspect, on checkpoints and on datasets."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import Job, expect_input_error, make_command, run_longship, write_tokens


def run_inspect(*arguments, **options):
    return json.loads(run_longship("inspect", *arguments, "--json", **options).stdout)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    settings = {"checkpoint.every": 1, "run.dump_gradients": True}
    job = Job(tmp_path_factory.mktemp("inspect"), settings)
    job.train()
    return job


def test_inspect_run_reports_latest_checkpoint(job):
    report, tensors = run_inspect(job.run, "--verify"), job.read_tensors()
    assert report["checkpoint"] == str(job.list_checkpoints()[-1])
    assert (report["step"], report["finished"], report["verified"]) == (2, True, True)
    assert report["tokens"] == job.read_metrics()[-1]["tokens"]
    assert report["parameters"] == sum(tensor.size for tensor in tensors.values())
    assert report["tensors"] == {name: list(tensor.shape) for name, tensor in tensors.items()}
    shape = {"layers": 2, "dim": 32, "heads": 4, "kv_heads": 2, "head_dim": 8, "vocab": 67}
    assert shape.items() <= report["model"].items()
    rope = {"theta": 10000, "scaling": "none", "factor": 1, "original_length": None}
    assert report["model"]["rope"] == rope


def test_inspect_checkpoint_reports_losses_and_mesh(tmp_path):
    job = Job(tmp_path, {"checkpoint.every": 1, "data.valid_fraction": 0.3, "train.steps": 3})
    job.train({"parallel.cp": 2, "run.stop_at": 1}, ranks=2)
    job.train({"parallel.dp": 1})
    first, last = run_inspect(job.list_checkpoints()[0]), run_inspect(job.run)
    assert first["parallel"] == {"tp": 1, "cp": 2, "pp": 1, "dp": None, "ep": 1}
    assert last["parallel"] == {"tp": 1, "cp": 1, "pp": 1, "dp": 1, "ep": 1}
    lines = job.read_metrics()
    assert (first["loss"], first["valid_loss"]) == (lines[0]["loss"], None)
    assert (last["loss"], last["valid_loss"]) == (lines[2]["loss"], lines[2]["valid_loss"])


def test_inspect_checkpoint_outside_run_reports_no_loss(tmp_path):
    job = Job(tmp_path, {"checkpoint.every": 1})
    job.train()
    job.train({}, "--rewind", 1)
    (quarantined,) = job.run.glob("checkpoints/set-aside-*/step-*")
    copy = shutil.copytree(quarantined, job.run / "copies" / quarantined.name)
    assert [run_inspect(directory)["loss"] for directory in (quarantined, copy)] == [None, None]
    (job.run / "metrics.jsonl").unlink()
    assert run_inspect(job.run)["loss"] is None


@pytest.mark.parametrize("suffix", ["", "/", "/index.h5"])
def test_inspect_accepts_checkpoint_directory_or_index(job, suffix):
    report = run_inspect(f"{job.list_checkpoints()[0]}{suffix}")
    assert (report["step"], report["finished"], report["verified"]) == (1, False, False)


def test_inspect_accepts_relative_index_path(job):
    report = run_inspect("index.h5", cwd=job.list_checkpoints()[0])
    assert (report["step"], report["loss"]) == (1, job.read_metrics()[0]["loss"])


def test_inspect_prints_once_under_mpirun(job):
    lines = [line.split() for line in run_longship("inspect", job.run, ranks=2).stdout.splitlines()]
    assert lines.count(["step", "2"]) == 1
    assert ["theta", "10000"] in lines and ["verified", "no"] not in lines
    assert ["lm_head.weight", "67", "x", "32"] in lines


def test_inspect_rejects_non_checkpoint(job, tmp_path):
    assert "holds gradients" in expect_input_error("inspect", job.run / "gradients")
    assert str(tmp_path / "absent") in expect_input_error("inspect", tmp_path / "absent")
    unsaved = Job(tmp_path, {"checkpoint.save": False})
    unsaved.train()
    assert "has saved no checkpoint" in expect_input_error("inspect", unsaved.run)


def test_inspect_does_not_read_runs_or_export_as_text(job, tmp_path):
    assert f"name one, such as {job.run}" in expect_input_error("inspect", job.directory)
    run_longship("export", job.run, tmp_path / "export")
    assert "is a Hugging Face model" in expect_input_error("inspect", tmp_path / "export")


def test_inspect_reports_token_file(job):
    assert run_inspect(job.directory / "tokens.h5", "--verify") == {
        "dataset": str(job.directory / "tokens.h5"),
        "files": 1,
        "documents": 12,
        "tokens": 294,
        "pairs": 282,
        "longest": 70,
        "vocab": 67,
        "tokenizer": None,
        "loss_mask": False,
        "kinds": {"HDF5": 1},
        "lengths": {"2-3": 1, "4-7": 1, "8-15": 3, "16-31": 3, "32-63": 3, "64-127": 1},
        "verified": True,
    }


def test_inspect_reports_text_directory(tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    (tmp_path / "b.txt").write_text("longship")
    report = run_inspect(tmp_path, "--verify")
    assert (report["files"], report["tokens"], report["tokenizer"]) == (2, 17, "bytes")


@pytest.mark.parametrize(("token", "attributes"), [(67, {"vocab_size": 67}), (-5, {})])
def test_verify_detects_invalid_token(tmp_path, token, attributes):
    path = write_tokens(tmp_path / "bad.h5", [np.array([1, 2, token, 3])], **attributes)
    message = expect_input_error("inspect", path, "--verify")
    assert str(path) in message
    assert f" {token}" in message


def test_stdout_write_failure_is_runtime_error(tmp_path):
    job = Job(tmp_path, {"model.layers": 12})
    job.train()
    with Path("/dev/full").open("w") as full_device:
        command = make_command("inspect", job.run, "--json")
        result = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, check=False)
    assert result.returncode == 1
    assert b"cannot write to standard output: No space left" in result.stderr
