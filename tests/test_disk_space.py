"""Insufficient disk space is rejected at startup, and a save that fails later is retried."""

import errno
import os
import re
import resource
import shlex
import subprocess

import pytest
from harness import LONGSHIP, Job, expect_input_error, make_command, run_longship
from processes import (
    TIMEOUT_SECONDS,
    UNBOUNDED_RUN_CONFIG,
    count_logged_steps,
    launch_and_pause_after_startup,
    launch_job,
    wait_for,
)
from stored import assert_same_run, list_saved_steps, make_fault_injection_env


@pytest.fixture(scope="module")
def checkpoint_bytes(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("size"))
    job.train()
    return sum(path.stat().st_size for path in job.list_checkpoints()[0].iterdir())


def train_on_tmpfs(job, size_bytes, *settings_list, flags=()):
    """Runs a job for each of `settings_list` in turn, on a tmpfs in a private mount namespace.

    `flags` are for the last job. If all succeed, the output ends with the checkpoints' names.
    """
    job.run.mkdir()
    script = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "none", str(job.run)])
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*unshare, script], capture_output=True, check=False).returncode != 0:
        pytest.skip("cannot mount a tmpfs in a mount namespace")
    for settings in settings_list:
        script += "\n" + shlex.join(make_command(*job.make_arguments(settings)))
    script += " " + shlex.join(map(str, flags))
    script += "\n" + shlex.join(["ls", str(job.run / "checkpoints")])
    return run_longship(*unshare[1:], script, program="unshare", status=None)


@pytest.mark.parametrize(
    ("settings", "required_count"),
    [
        ({}, 1),
        ({"checkpoint.every": 1, "checkpoint.keep": 1}, 2),
        ({"checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.keep_every": 3}, 4),
    ],
)
def test_startup_requires_space_for_peak_checkpoint_count(
    tmp_path, checkpoint_bytes, settings, required_count
):
    small, large = (Job(tmp_path / name, {"train.steps": 9, **settings}) for name in "ab")
    result = train_on_tmpfs(small, int((required_count - 0.1) * checkpoint_bytes), {})
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(
        rf"has \S+ \S+ free, and the job needs .* for {required_count} ", result.stderr
    )
    result = train_on_tmpfs(large, int((required_count + 0.4) * checkpoint_bytes), {})
    assert result.returncode == 0, result.stderr
    assert "No space" not in result.stderr


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--rewind", 3), 2)])
def test_resume_counts_pruned_checkpoints_as_free_and_quarantined_as_used(
    tmp_path, checkpoint_bytes, flags, status
):
    job = Job(tmp_path, {"train.steps": 9, "checkpoint.every": 1, "checkpoint.keep": 1})
    result = train_on_tmpfs(job, int(2.4 * checkpoint_bytes), {"run.stop_at": 4}, {}, flags=flags)
    assert result.returncode == status, result.stderr


@pytest.mark.parametrize(
    ("capacity", "settings", "expected_steps"),
    [
        (1.4, {}, [6]),
        (2.4, {}, [5, 6]),
        (2.4, {"checkpoint.every": 3, "checkpoint.keep_every": 3}, [3, 6]),
    ],
)
def test_timed_saves_replace_older_checkpoints_on_a_small_disk(
    tmp_path, checkpoint_bytes, capacity, settings, expected_steps
):
    job = Job(tmp_path, {"train.steps": 6, "checkpoint.every_minutes": 1e-9, **settings})
    result = train_on_tmpfs(job, int(capacity * checkpoint_bytes), {})
    assert result.returncode == 0, result.stderr
    assert re.findall(r"saved \S+/step-0*(\d+)", result.stdout) == list("123456")
    assert result.stderr.count("each save now first deletes an older one") == 1
    assert "No space" not in result.stderr
    listing = result.stdout.splitlines()[-len(expected_steps) :]
    assert listing == [f"step-{step:08}" for step in expected_steps]


def test_file_size_limit_is_rejected_at_startup(job):
    message = expect_input_error(
        "--fsize=51200", LONGSHIP, *job.make_arguments(), program="prlimit"
    )
    assert re.search(r"needs \S+ KiB, and the limit on file size is 50.0 KiB", message)
    assert not job.run.exists()


def read_output(job):
    return (job.directory / "output").read_text()


@pytest.mark.parametrize("is_stopping", [False, True], ids=["periodic save", "last save"])
def test_failed_save_succeeds_once_the_cause_is_gone(tmp_path, is_stopping):
    job = Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, "checkpoint.every": 0 if is_stopping else 50})
    blocker = job.run / "checkpoints"
    with launch_and_pause_after_startup(job, 2) as (process, resume):
        blocker.touch()
        if is_stopping:
            (job.run / "STOP").touch()
        resume()
        wait_for(process, lambda: "the save is retried for 60 s" in read_output(job))
        if not is_stopping:
            step_count = count_logged_steps(job)
            wait_for(process, lambda: count_logged_steps(job) > step_count + 5)
        blocker.unlink()
        if not is_stopping:
            wait_for(process, job.list_checkpoints)
            (job.run / "STOP").touch()
        assert process.wait(TIMEOUT_SECONDS) == 75
    uninterrupted = Job(tmp_path / "unbroken", job.settings)
    uninterrupted.train({"run.stop_at": list_saved_steps(job)[-1]}, ranks=2)
    assert_same_run(job, uninterrupted)


def test_save_that_fails_on_one_rank_keeps_older_checkpoints(tmp_path):
    settings = {"train.steps": 6, "checkpoint.every": 2, "checkpoint.keep": 1}
    job = Job(tmp_path, {**settings, "checkpoint.retry_seconds": 0.3})
    job.train({"run.stop_at": 2}, ranks=2)
    injection = make_fault_injection_env(path=".partial/rank-00001.h5", at=1, errno=errno.ENOSPC)
    errors = job.train(ranks=2, status=1, env=injection).stderr
    assert "rank-00001.h5: No space left on device; the state is still in memory" in errors
    assert "step-00000002, and steps 3 to 6 are not saved" in errors
    assert count_logged_steps(job) == 6
    assert os.listdir(job.run / "checkpoints") == ["step-00000002"]


def test_file_size_limit_lowered_during_run_is_retried(tmp_path):
    job = Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, "model.dim": 256, "model.ffn_dim": 512})
    with launch_job(job, 1) as process:
        wait_for(process, lambda: count_logged_steps(job))
        limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2**22, limits[1]))
        (job.run / "STOP").touch()
        wait_for(process, lambda: "File too large" in read_output(job))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
        assert process.wait(TIMEOUT_SECONDS) == 75
    assert list_saved_steps(job) == [count_logged_steps(job)]
