"""A stop saves at a step that all ranks agree on."""

import os
import signal
import subprocess

import pytest
from harness import (
    EMULATED,
    LONGSHIP,
    Job,
    make_command,
    make_random_documents,
    read_tensors,
    write_tokens,
)
from processes import (
    TIMEOUT_SECONDS,
    UNBOUNDED_RUN_CONFIG,
    count_logged_steps,
    launch_job,
    start_job_and_wait,
    wait_for,
)
from stored import assert_same_run, list_saved_steps, read_checkpoint_state


def assert_resume_matches_uninterrupted_run(job, ranks):
    [step] = list_saved_steps(job)
    assert job.read_metrics()[-1]["step"] == step
    uninterrupted = Job(job.directory / "uninterrupted", job.settings)
    for current_job in (job, uninterrupted):
        current_job.train({"run.stop_at": step + 2}, ranks=ranks)
    assert_same_run(job, uninterrupted)


@pytest.mark.parametrize(
    ("ranks", "target", "signal_number"),
    [
        (1, 0, signal.SIGINT),
        (1, 0, signal.SIGHUP),
        (2, "mpirun", signal.SIGUSR1),
        (2, 1, signal.SIGTERM),
        (2, 0, signal.SIGINT),
    ],
)
def test_signal_saves_and_exits_75(tmp_path, ranks, target, signal_number):
    if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
        pytest.skip("the tests run under nohup")
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    with start_job_and_wait(job, ranks) as (process, pids):
        os.kill(process.pid if target == "mpirun" else pids[target], signal_number)
        assert process.wait(TIMEOUT_SECONDS) == 75
    assert_resume_matches_uninterrupted_run(job, ranks)


def test_job_under_nohup_ignores_sighup(tmp_path):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with launch_job(job, 1) as process:
            wait_for(process, lambda: count_logged_steps(job))
            process.send_signal(signal.SIGHUP)
            steps = count_logged_steps(job)
            wait_for(process, lambda: count_logged_steps(job) > steps + 5)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_broken_stdout_pipe_saves_and_exits_75(tmp_path):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        make_command(*job.make_arguments()), stdout=writer, timeout=TIMEOUT_SECONDS, check=False
    )
    os.close(writer)
    assert result.returncode == 75
    assert_resume_matches_uninterrupted_run(job, 1)


def test_stop_file_saves_and_is_removed(tmp_path):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    with start_job_and_wait(job, 2) as (process, _):
        (job.run / "STOP").touch()
        assert process.wait(TIMEOUT_SECONDS) == 75
    assert not (job.run / "STOP").exists()
    assert_resume_matches_uninterrupted_run(job, 2)


def test_stop_saves_when_gradients_directory_has_user_files(tmp_path):
    job = Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, "run.dump_gradients": True})
    with start_job_and_wait(job, 2) as (process, _):
        (job.run / "gradients").mkdir()
        (job.run / "gradients" / "plot.png").write_text("mine")
        (job.run / "STOP").touch()
        assert process.wait(TIMEOUT_SECONDS) == 75
    assert [path.name for path in (job.run / "gradients").iterdir()] == ["plot.png"]
    assert read_tensors(job.run / "gradients-1" / "index.h5", "gradients")
    assert job.list_checkpoints()[-1].name == f"step-{job.read_metrics()[-1]['step']:08}"


def test_time_budget_saves_and_exits_75(tmp_path):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    job.train({"run.max_minutes": 0.001}, ranks=2, status=75)
    assert_resume_matches_uninterrupted_run(job, 2)


def make_slow_second_step_settings(directory, seq_len):
    """Step 1 has short documents, and step 2 attends over all of `seq_len`."""
    documents = make_random_documents([9] * (seq_len // 4) + [seq_len + 1] * 4)
    tokens = write_tokens(directory / "long.h5", documents, vocab_size=67)
    rows = {"data.train": tokens, "data.shuffle": False, "data.packing": "split"}
    return {
        **UNBOUNDED_RUN_CONFIG,
        **rows,
        "data.seq_len": seq_len,
        "model.layers": 1,
        "model.ffn_dim": 8,
    }


@pytest.mark.parametrize(
    ("rank_count", "signal_number", "device"),
    [
        pytest.param(1, signal.SIGTERM, "cpu", id="rank"),
        pytest.param(2, signal.SIGINT, "cpu", id="mpirun"),
        pytest.param(1, signal.SIGTERM, "cuda", marks=[pytest.mark.emulated, pytest.mark.slow]),
    ],
)
def test_termination_signal_saves_mid_step(tmp_path, rank_count, signal_number, device):
    """mpirun's timeout before SIGKILL is raised, so that a busy host cannot decide the result."""
    seq_len, program = (2**11, EMULATED) if device == "cuda" else (2**16, LONGSHIP)
    settings = {**make_slow_second_step_settings(tmp_path, seq_len), "run.device": device}
    job = Job(tmp_path, settings, program)
    with launch_job(job, rank_count, {"OMPI_MCA_odls_base_sigkill_timeout": "60"}) as process:
        wait_for(process, lambda: count_logged_steps(job))
        process.send_signal(signal_number)
        wait_for(process, job.list_checkpoints)
        assert (list_saved_steps(job), count_logged_steps(job)) == ([1], 1)
    uninterrupted = Job(tmp_path / "uninterrupted", job.settings, program)
    uninterrupted.train({"run.stop_at": 1}, ranks=rank_count)
    assert read_checkpoint_state(job.list_checkpoints()[0]) == read_checkpoint_state(
        uninterrupted.list_checkpoints()[0]
    )
    if rank_count == 1:  # mpirun forwards output only after its timeout
        expected = "received SIGTERM: so far the run has no checkpoint, and step 1 is not saved"
        assert expected in (tmp_path / "output").read_text()


def test_stop_during_validation_saves_immediately(tmp_path):
    valid_path = write_tokens(tmp_path / "valid.h5", make_random_documents([2**22]), vocab_size=67)
    job = Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, "data.valid": valid_path, "run.valid_every": 2})
    with launch_job(job, 1) as process:
        wait_for(process, (job.run / ".longship.pending").exists)
        process.send_signal(signal.SIGUSR1)
        wait_for(process, job.list_checkpoints)
        assert (list_saved_steps(job), count_logged_steps(job)) == ([2], 1)
