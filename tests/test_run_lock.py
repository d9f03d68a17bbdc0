"""One job at a time writes to a run directory, and a stale lock needs no cleanup."""

import errno
import os
import signal
import socket

import pytest
from harness import Job
from processes import (
    TIMEOUT_SECONDS,
    UNBOUNDED_RUN_CONFIG,
    count_logged_steps,
    launch_job,
    wait_for,
)
from stored import list_saved_steps, make_fault_injection_env, snapshot_directory

LOCK_FILE = ".longship.lock"


@pytest.mark.parametrize("flock", [0, errno.ENOLCK], ids=["locks", "no-locks"])
def test_lock_rejects_second_job_until_first_is_killed(tmp_path, flock):
    job, env = Job(tmp_path, UNBOUNDED_RUN_CONFIG), make_fault_injection_env(flock=flock)
    with launch_job(job, 1, env) as first:
        wait_for(first, lambda: count_logged_steps(job))
        first.send_signal(signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        before = snapshot_directory(job.run)
        assert f"pid {first.pid} on {socket.gethostname()}" in job.expect_error(env=env)
        assert snapshot_directory(job.run) == before
        first.kill()
        job.train({"run.stop_at": 2}, env=env)
    assert list_saved_steps(job) == [2]


def test_concurrent_start_rejects_one_job(tmp_path):
    """The first job has checked the run directory, and is blocked while creating it."""
    hold_file = tmp_path / "hold"
    hold_file.touch()
    job = Job(tmp_path)
    with launch_job(
        job, 1, make_fault_injection_env(path=tmp_path, hold=hold_file)
    ) as blocked_process:
        wait_for(blocked_process, job.run.exists)
        job.train()
        before = snapshot_directory(job.run)
        hold_file.unlink()
        assert blocked_process.wait(TIMEOUT_SECONDS) == 2
    assert "while this one started" in (job.directory / "output").read_text()
    assert snapshot_directory(job.run) == before


@pytest.mark.parametrize("error_number", [37, 38, 524])
def test_train_runs_on_file_system_without_locks(job, error_number):
    job.train({"run.stop_at": 1}, env=make_fault_injection_env(flock=error_number))
    assert (
        "warning: cannot lock" in job.train(env=make_fault_injection_env(flock=error_number)).stderr
    )
    assert list_saved_steps(job) == [1, 2]


def test_job_exits_when_another_host_takes_lock(tmp_path):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    with launch_job(job, 1, make_fault_injection_env(flock=errno.ENOLCK)) as process:
        wait_for(process, lambda: count_logged_steps(job))
        (job.run / LOCK_FILE).write_text("elsewhere 12 34\n")
        assert process.wait(TIMEOUT_SECONDS) == 1
    assert "(pid 12 on elsewhere) has acquired the lock" in (job.directory / "output").read_text()
    job.train({"run.stop_at": 2}, env=make_fault_injection_env(flock=errno.ENOLCK))


def test_finished_run_does_not_acquire_lock(job):
    job.train()
    for _ in ("with the old lock's file", "with none"):
        before = snapshot_directory(job.run)
        assert "nothing to do" in job.train().stdout
        assert snapshot_directory(job.run) == before
        (job.run / LOCK_FILE).unlink(missing_ok=True)
