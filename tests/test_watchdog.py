"""A dead or stalled rank aborts the job, and a slow rank does not."""

import os
import re
import signal
import subprocess
import time

import pytest
from harness import EMULATED, LONGSHIP, Job, make_command, make_random_documents, write_tokens
from meshes import make_mesh
from processes import TIMEOUT_SECONDS, UNBOUNDED_RUN_CONFIG, start_job_and_wait, wait_until
from stored import make_fault_injection_env

SHORT_TIMEOUT_CONFIG = {**UNBOUNDED_RUN_CONFIG, "run.timeout": 3}
STALL_PATTERN = r"longship: rank (\d+), step \d+, [\w ]+: no progress for 3 s \(run.timeout\)(.*)"

BACKENDS = pytest.mark.parametrize(
    ("program", "device"),
    [(LONGSHIP, "cpu"), pytest.param(EMULATED, "cuda", marks=pytest.mark.emulated)],
    ids=["mpi", "nccl"],
)


def read_stall_reports(job):
    """Returns the detail text of each stall report, by rank."""
    matches = re.findall(STALL_PATTERN, (job.directory / "errors").read_text())
    assert len(matches) == len(dict(matches))
    return {int(rank): detail for rank, detail in matches}


@BACKENDS
def test_killed_rank_aborts_job(tmp_path, program, device):
    with start_job_and_wait(
        Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, "run.device": device}, program), 2
    ) as (process, pids):
        os.kill(pids[1], signal.SIGKILL)
        assert process.wait(TIMEOUT_SECONDS) not in (0, 2, 75)


@pytest.mark.parametrize(
    ("program", "device", "ranks", "stopped_rank"),
    [
        (LONGSHIP, "cpu", 3, 2),
        (LONGSHIP, "cpu", 2, 0),
        pytest.param(EMULATED, "cuda", 2, 1, marks=pytest.mark.emulated),
    ],
    ids=["last", "first", "nccl"],
)
def test_other_ranks_report_stopped_rank(tmp_path, program, device, ranks, stopped_rank):
    job = Job(tmp_path, {**SHORT_TIMEOUT_CONFIG, "run.device": device}, program)
    with start_job_and_wait(job, ranks) as (process, pids):
        os.kill(pids[stopped_rank], signal.SIGSTOP)
        assert process.wait(TIMEOUT_SECONDS) == 1
    stall_reports = read_stall_reports(job)
    assert stall_reports.keys() == set(range(ranks)) - {stopped_rank}
    assert all("; waiting for " in detail for detail in stall_reports.values())
    assert stall_reports[min(stall_reports)].endswith(f"; rank {stopped_rank} does not answer")


@pytest.mark.parametrize("ranks", [1, 2])
def test_rank_blocked_in_system_call_reports_stall(tmp_path, ranks):
    """Opening a FIFO with no reader blocks, which simulates an unresponsive file server."""
    job = Job(tmp_path, SHORT_TIMEOUT_CONFIG)
    os.mkfifo(tmp_path / "pipe")
    with start_job_and_wait(job, ranks) as (process, _):
        (tmp_path / "pipe").replace(job.run / "metrics.jsonl")
        assert process.wait(TIMEOUT_SECONDS) == 1
    stall_reports = read_stall_reports(job)
    assert stall_reports.keys() == set(range(ranks))
    assert stall_reports[0] == ""
    assert ranks == 1 or stall_reports[1].startswith("; waiting for ")


def test_rank_blocked_in_save_reports_no_peer_wait(tmp_path):
    job = Job(tmp_path, {**SHORT_TIMEOUT_CONFIG, "checkpoint.every": 1})
    env = make_fault_injection_env(path="rank-00001.h5", hold=job.config)
    stall_reports = dict(re.findall(STALL_PATTERN, job.train(ranks=2, status=1, env=env).stderr))
    assert stall_reports == {"0": "; waiting for an all-gather over all ranks", "1": ""}


def test_stall_kills_process_with_blocked_stderr(tmp_path):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, b" ")
    os.set_blocking(writer, True)
    arguments = Job(tmp_path, UNBOUNDED_RUN_CONFIG).make_arguments({"run.timeout": 1})
    result = subprocess.run(
        make_command(*arguments), stdout=writer, stderr=writer, timeout=TIMEOUT_SECONDS, check=False
    )
    os.close(reader)
    os.close(writer)
    assert result.returncode == -signal.SIGALRM


def test_suspended_job_continues(tmp_path):
    job = Job(tmp_path, SHORT_TIMEOUT_CONFIG)
    with start_job_and_wait(job, 2) as (process, pids):
        for signal_number, seconds in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0.2)):
            for pid in pids:
                os.kill(pid, signal_number)
            time.sleep(seconds)
        (job.run / "STOP").touch()
        wait_until(lambda: process.poll() is not None)
    assert process.returncode == 75


@BACKENDS
def test_data_open_failure_on_one_rank_aborts_job(tmp_path, program, device):
    job = Job(tmp_path, {"data.train": "tokens.h5", "run.device": device}, tmp_path / "task")
    (tmp_path / "node-1").mkdir()
    job.program.write_text(
        f'#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK" = 0 ] || cd node-1\nexec "{program}" "$@"\n'
    )
    job.program.chmod(0o755)
    assert "tokens.h5" in job.expect_error(ranks=2, cwd=tmp_path)


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("ranks", [1, 2])
def test_step_longer_than_timeout_is_not_a_stall(tmp_path, program, device, ranks):
    """With one micro-batch, each pipeline stage is idle during the other's passes."""
    timeout = 2
    settings = {
        "run.timeout": timeout,
        "run.device": device,
        "data.seq_len": 8192 if device == "cpu" else 128,
        "data.packing": "split",
        "data.document_mask": False,
        "train.steps": 1,
        "train.rows": 1,
        "checkpoint.save": False,
        **make_mesh(pp=ranks),
    }
    # Doubles the layer count until the step is long enough on this machine.
    for layers in (2**power for power in range(4, 14)):
        job = Job(tmp_path / str(layers), {**settings, "model.layers": layers}, program)
        write_tokens(job.directory / "tokens.h5", make_random_documents([8193]), vocab_size=67)
        job.train(ranks=ranks)
        if job.read_metrics()[0]["seconds"] > 4 * timeout:
            return
    pytest.fail("no step was long")
