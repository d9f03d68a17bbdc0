"""A checkpoint precedes its step's validation, and a kill between the two loses no metric."""

import itertools
import signal

import numpy as np
import pytest
from harness import Job, write_tokens
from processes import launch_job, wait_for
from stored import (
    assert_same_run,
    list_saved_steps,
    make_fault_injection_env,
    read_metrics,
    snapshot_directory,
)

PENDING_FILE = ".longship.pending"
VALIDATION_SETTINGS = {"data.valid_fraction": 0.3, "run.valid_every": 2, "checkpoint.every": 2}


def read_validation_losses(job):
    return {line["step"]: line["valid_loss"] for line in job.read_metrics() if "valid_loss" in line}


def assert_metrics_complete(job, uninterrupted):
    assert_same_run(job, uninterrupted)
    assert read_validation_losses(job) == read_validation_losses(uninterrupted)
    assert [line.keys() for line in job.read_metrics()] == [
        line.keys() for line in uninterrupted.read_metrics()
    ]
    assert not (job.run / PENDING_FILE).exists()


def make_long_validation_settings(directory, settings):
    valid = write_tokens(directory / "long.h5", [np.arange(2**22) % 67], vocab_size=67)
    return {"data.valid": valid, "run.valid_every": 2, "checkpoint.every": 2, **settings}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {"train.steps": 3}), (1, {"train.steps": 2}), (1, {"train.steps": 3, "run.stop_at": 2})],
    ids=["midway", "last step", "stop_at"],
)
def test_kill_during_validation_loses_no_step(tmp_path, ranks, settings):
    settings = make_long_validation_settings(tmp_path, settings)
    job, uninterrupted = (Job(tmp_path / name, settings) for name in ("killed", "uninterrupted"))
    with launch_job(job, ranks) as process:
        wait_for(process, job.list_checkpoints)
    assert list_saved_steps(job) == [2]
    assert read_metrics(job, ["step"]) == [[1]]

    short_validation = {"data.valid_rows": 3}
    output = job.train(short_validation, ranks=ranks).stdout
    uninterrupted.train(short_validation, ranks=ranks)
    assert "resuming after step 2" in output
    assert f"step 2  valid_loss {read_validation_losses(uninterrupted)[2]:.4f}\n" in output
    assert_metrics_complete(job, uninterrupted)
    before = snapshot_directory(job.run)
    assert "nothing to do" in job.train(short_validation).stdout
    assert snapshot_directory(job.run) == before


def test_kill_during_final_validation_keeps_gradients(tmp_path):
    job = Job(tmp_path, make_long_validation_settings(tmp_path, {"run.dump_gradients": True}))
    with launch_job(job, 1) as process:
        wait_for(process, job.list_checkpoints)
    job.train({"data.valid_rows": 3})
    assert job.read_gradients().keys() == job.read_tensors().keys()


@pytest.mark.parametrize("is_corrupt", [False, True], ids=["rewind", "corruption"])
def test_rollback_from_pending_step_repeats_step(tmp_path, is_corrupt):
    settings = make_long_validation_settings(tmp_path, {"checkpoint.every": 1})
    job, uninterrupted = (Job(tmp_path / name, settings) for name in ("killed", "uninterrupted"))
    with launch_job(job, 1) as process:
        wait_for(process, lambda: list_saved_steps(job) == [1, 2])
    if is_corrupt:
        (job.list_checkpoints()[-1] / "rank-00000.h5").unlink()

    short_validation = {"data.valid_rows": 3}
    assert (
        "resuming after step 1"
        in job.train(short_validation, *([] if is_corrupt else ["--rewind", 1])).stdout
    )
    uninterrupted.train(short_validation)
    assert_metrics_complete(job, uninterrupted)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("uninterrupted"), VALIDATION_SETTINGS)
    job.train()
    return job


def test_resume_deduplicates_logged_pending_line(tmp_path, uninterrupted):
    job = Job(tmp_path, VALIDATION_SETTINGS)
    job.train()
    (job.run / PENDING_FILE).write_text((job.run / "metrics.jsonl").read_text().splitlines(True)[1])
    job.train()
    assert_metrics_complete(job, uninterrupted)


def test_resume_drops_pending_line_of_unsaved_step(tmp_path, uninterrupted):
    job = Job(tmp_path, VALIDATION_SETTINGS)
    job.train({"run.stop_at": 1})
    (job.run / PENDING_FILE).write_text(
        (uninterrupted.run / "metrics.jsonl").read_text().splitlines(True)[1]
    )
    job.train()
    assert_metrics_complete(job, uninterrupted)


def test_resume_without_validation_set_logs_pending_line_unchanged(job):
    job.train()
    expected_metrics = read_metrics(job)
    first, second = (job.run / "metrics.jsonl").read_text().splitlines(True)
    (job.run / "metrics.jsonl").write_text(first)
    (job.run / PENDING_FILE).write_text(second)
    job.train()
    assert (read_metrics(job), read_validation_losses(job)) == (expected_metrics, {})


@pytest.mark.parametrize("name", [PENDING_FILE, "metrics.jsonl"])
def test_kill_at_any_metrics_write_loses_no_line(tmp_path, uninterrupted, name):
    for call_number in itertools.count(1):
        job = Job(tmp_path / str(call_number), {**VALIDATION_SETTINGS, "checkpoint.every": 1})
        if (
            job.train(
                env=make_fault_injection_env(path=name, at=call_number), status=None
            ).returncode
            != -signal.SIGKILL
        ):
            break
        job.train()
        assert_metrics_complete(job, uninterrupted)
    assert call_number > 3
