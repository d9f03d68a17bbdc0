"""Starts jobs in the background, so that tests can monitor and signal them."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from harness import make_command, make_environment
from stored import make_fault_injection_env

UNBOUNDED_RUN_CONFIG = {"train.steps": 10**7, "checkpoint.every": 0}
TIMEOUT_SECONDS = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def get_rank_pids(launcher_pid):
    """Returns the pids of the launcher's children, in rank order."""
    pids_by_rank = {}
    for proc_directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                int((proc_directory / "stat").read_text().rpartition(") ")[2].split()[1])
                == launcher_pid
            ):
                variables = (proc_directory / "environ").read_bytes().split(b"\0")
                rank = next(v for v in variables if v.startswith(b"OMPI_COMM_WORLD_RANK="))
                pids_by_rank[int(rank.partition(b"=")[2])] = int(proc_directory.name)
    return [pids_by_rank[rank] for rank in sorted(pids_by_rank)]


@contextlib.contextmanager
def start_job_and_wait(job, ranks):
    """Yields the launcher and rank pids after the first step. On exit, checks that all ended."""
    metrics_path = job.run / "metrics.jsonl"
    with (job.directory / "errors").open("w") as stderr_file:
        process = subprocess.Popen(
            make_command(*job.make_arguments(), ranks=ranks, program=job.program),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
            env=make_environment(),
        )
    pids = []
    try:
        wait_until(lambda: metrics_path.exists() or process.poll() is not None)
        assert process.poll() is None, (job.directory / "errors").read_text()
        pids = get_rank_pids(process.pid) if ranks > 1 else [process.pid]
        assert len(pids) == ranks
        yield process, pids
        wait_until(lambda: not any(map(is_alive, pids)))
    finally:
        for pid in filter(is_alive, pids):
            os.kill(pid, signal.SIGKILL)
        process.kill()
        process.wait()


@contextlib.contextmanager
def launch_job(job, ranks, env=None):
    """Yields the launcher without waiting for a step. Its output goes to the file `output`."""
    with (job.directory / "output").open("w") as output:
        process = subprocess.Popen(
            make_command(*job.make_arguments(), ranks=ranks, program=job.program),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=make_environment(**(env or {})),
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for pid in get_rank_pids(process.pid) if ranks > 1 else []:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.kill()
        process.wait()


@contextlib.contextmanager
def launch_and_pause_after_startup(job, rank_count):
    """Yields the launcher, paused in the sync of config.yaml, and a function that resumes it."""
    hold_path = job.directory / "hold"
    hold_path.touch()
    with launch_job(
        job, rank_count, make_fault_injection_env(path="config.yaml", hold=hold_path)
    ) as process:
        wait_for(process, (job.run / ".config.yaml.partial").exists)
        yield process, hold_path.unlink


def wait_for(process, condition):
    """Waits for `condition`, and fails if `process` exits first."""
    wait_until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None


def count_logged_steps(job):
    metrics_path = job.run / "metrics.jsonl"
    return metrics_path.read_bytes().count(b"\n") if metrics_path.exists() else 0
