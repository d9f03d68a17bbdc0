"""A run that is repeatedly killed at random times is bit-identical to an uninterrupted run."""

import contextlib
import os
import random
import signal
import time

import pytest
from harness import EMULATED, LONGSHIP, Job
from meshes import make_mesh
from processes import TIMEOUT_SECONDS, count_logged_steps, get_rank_pids, launch_job, wait_for
from stored import assert_same_run, list_saved_steps

RANK_COUNT = 4
SETTINGS = {
    **make_mesh(cp=2, pp=2, ep=2),
    **{"model.moe.experts": 4, "model.moe.ffn_dim": 8, "model.moe.bias_rate": 0.01},
    **{"train.steps": 10**6, "optimizer.lr": 1e-3, "checkpoint.every": 1, "checkpoint.keep": 1},
}


def kill_once(job, generator):
    """Kills one or all ranks after 1 to 4 steps and a random fraction of a step."""

    def get_config_mtime():
        config = job.run / "config.yaml"
        return config.exists() and config.stat().st_mtime_ns

    previous_mtime = get_config_mtime()
    with launch_job(job, RANK_COUNT) as launcher:
        wait_for(launcher, lambda: get_config_mtime() != previous_mtime)
        rank_pids, steps = get_rank_pids(launcher.pid), generator.randint(1, 4)
        assert len(rank_pids) == RANK_COUNT
        last, started = count_logged_steps(job) + steps, time.monotonic()
        wait_for(launcher, lambda: count_logged_steps(job) >= last)
        time.sleep(generator.random() * (time.monotonic() - started) / steps)
        for pid in rank_pids if generator.random() < 0.5 else [generator.choice(rank_pids)]:
            with contextlib.suppress(ProcessLookupError):  # mpirun already killed it
                os.kill(pid, signal.SIGKILL)
        assert launcher.wait(TIMEOUT_SECONDS) not in (0, 2, 75)
    output = (job.directory / "output").read_text()
    assert "damaged" not in output and "corrupt" not in output


@pytest.mark.parametrize(
    ("kill_count", "program"),
    [
        pytest.param(2, LONGSHIP, id="2"),
        pytest.param(200, LONGSHIP, id="200", marks=pytest.mark.slow),
        pytest.param(5, EMULATED, id="emulated", marks=[pytest.mark.slow, pytest.mark.emulated]),
    ],
)
def test_random_kills_keep_run_bit_identical(tmp_path, kill_count, program):
    settings = {**SETTINGS, "run.device": "cuda" if program == EMULATED else "cpu"}
    job, uninterrupted = (
        Job(tmp_path / name, settings, program) for name in ("killed", "uninterrupted")
    )
    generator, latest_step, mid_save_kill_count = random.Random(kill_count), 0, 0
    for _ in range(kill_count):
        kill_once(job, generator)
        assert max(list_saved_steps(job), default=0) >= latest_step
        latest_step = max(list_saved_steps(job), default=0)
        mid_save_kill_count += any(job.run.glob("checkpoints/.step-*"))
    print(
        f"{kill_count} kills, {mid_save_kill_count} of them inside a save, over {latest_step} steps"
    )
    assert min(mid_save_kill_count, latest_step) >= kill_count // 10
    job.train({"run.stop_at": latest_step + 2}, ranks=RANK_COUNT)
    uninterrupted.train({"run.stop_at": latest_step + 2, "checkpoint.every": 0}, ranks=RANK_COUNT)
    assert_same_run(job, uninterrupted)
    assert list_saved_steps(job) == [latest_step + 1, latest_step + 2]
    assert len(os.listdir(job.run / "checkpoints")) == 2
