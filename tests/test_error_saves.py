"""Errors that leave the weights intact save first, and the resume equals an uninterrupted run."""

import errno
import os
import resource

import numpy as np
import pytest
from harness import EMULATED, LONGSHIP, Job, make_random_documents, write_tokens
from processes import (
    TIMEOUT_SECONDS,
    UNBOUNDED_RUN_CONFIG,
    count_logged_steps,
    launch_and_pause_after_startup,
    launch_job,
    wait_for,
)
from stored import assert_same_run, list_saved_steps, make_fault_injection_env, read_metric


def assert_resume_equals_uninterrupted(job, rank_count=1):
    [step] = list_saved_steps(job)
    uninterrupted = Job(job.directory / "unbroken", job.settings, job.program)
    for run_job in (job, uninterrupted):
        run_job.train({"run.stop_at": step + 2}, ranks=rank_count)
    assert_same_run(job, uninterrupted)
    assert [line.get("valid_loss") for line in job.read_metrics()] == [
        line.get("valid_loss") for line in uninterrupted.read_metrics()
    ]


@pytest.mark.parametrize(
    ("program", "device"),
    [(LONGSHIP, "cpu"), pytest.param(EMULATED, "cuda", marks=pytest.mark.emulated)],
    ids=["cpu", "emulated"],
)
def test_bad_validation_token_on_one_rank_saves_first(tmp_path, program, device):
    """The file changes after start-up has checked it. Row 3 is rank 1's, in the second batch."""
    document = np.ones(2**18, "int32")
    valid_path = write_tokens(tmp_path / "valid.h5", [document], vocab_size=67)
    valid_content = valid_path.read_bytes()
    document[3 * 32 + 5] = 67
    invalid_content = write_tokens(tmp_path / "bad.h5", [document], vocab_size=67).read_bytes()
    settings = {"data.valid": valid_path, "data.valid_rows": 600, "run.valid_every": 2}
    job = Job(tmp_path, {**settings, "train.steps": 6, "run.device": device}, program)
    with launch_and_pause_after_startup(job, 2) as (process, resume):
        valid_path.write_bytes(invalid_content)
        resume()
        assert process.wait(TIMEOUT_SECONDS) == 2
    output = (tmp_path / "output").read_text()
    assert output.count(f"{valid_path}: token id 67") == 1
    assert f"; step 2 is saved in {job.list_checkpoints()[0]}" in output
    valid_path.write_bytes(valid_content)
    job.settings["data.valid_rows"] = 4  # the 600 only moved HDF5's read buffer past row 3
    assert_resume_equals_uninterrupted(job, 2)


@pytest.mark.parametrize("change", ["append", "delete"])
def test_changed_validation_file_saves_first(tmp_path, change):
    documents = make_random_documents([30, 20], seed=1)
    valid_path = write_tokens(tmp_path / "valid.h5", documents, vocab_size=67)
    content = valid_path.read_bytes()
    job = Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, "data.valid": valid_path, "run.valid_every": 5})
    with launch_job(job, 1) as process:
        wait_for(process, lambda: count_logged_steps(job))
        if change == "append":
            os.truncate(valid_path, len(content) + 1)
        else:
            valid_path.unlink()
        assert process.wait(TIMEOUT_SECONDS) == 2
    valid_path.write_bytes(content)
    assert_resume_equals_uninterrupted(job)


@pytest.mark.parametrize(
    ("file_name", "settings", "rank_count"),
    [
        ("trace.json", {"run.trace": True}, 1),
        ("gradients", {"run.dump_gradients": True, "run.stop_at": 2}, 1),
        ("gradients.partial/rank-00001", {"run.dump_gradients": True, "run.stop_at": 2}, 2),
        (".longship.pending", {"data.valid_fraction": 0.3, "run.valid_every": 2}, 1),
    ],
)
def test_failed_write_saves_first(tmp_path, file_name, settings, rank_count):
    job = Job(tmp_path, {"train.steps": 6, **settings})
    injection = make_fault_injection_env(path=file_name, at=1, errno=errno.ENOSPC, once=1)
    stderr = job.train(status=1, ranks=rank_count, env=injection).stderr
    assert "No space left on device" in stderr
    assert f"is saved in {job.list_checkpoints()[0]}" in stderr
    assert_resume_equals_uninterrupted(job, rank_count)


def test_unwritable_metrics_save_first_and_lose_no_line(tmp_path):
    """Each step reopens the file, which is now a symlink into a missing directory."""
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    with launch_job(job, 1) as process:
        wait_for(process, lambda: count_logged_steps(job) > 1)
        path = job.run / "metrics.jsonl"
        os.link(path, tmp_path / "original")
        (tmp_path / "link").symlink_to(tmp_path / "absent" / "metrics.jsonl")
        (tmp_path / "link").replace(path)
        assert process.wait(TIMEOUT_SECONDS) == 1
    (tmp_path / "original").replace(path)
    assert_resume_equals_uninterrupted(job)


def test_metrics_past_file_size_limit_save_first(tmp_path):
    """The checkpoint's files fit the limit, which the metrics and their events outgrow."""
    job = Job(
        tmp_path, {**UNBOUNDED_RUN_CONFIG, "model.layers": 1, "model.dim": 8, "model.ffn_dim": 8}
    )
    with launch_job(job, 1) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (70_000, 70_000))
        assert process.wait(TIMEOUT_SECONDS) == 1
    assert "File too large" in (tmp_path / "output").read_text()
    assert list_saved_steps(job)[0] > 100
    assert_resume_equals_uninterrupted(job)
    assert read_metric(job, "step") == list(range(1, list_saved_steps(job)[-1] + 1))
