"""scripts/train.sbatch and srun, under a real Slurm, whose daemons the test starts.

scripts/setup --test --slurm
sudo build/venv/bin/pytest -m slow tests/test_slurm.py
"""

import pytest
from harness import LONGSHIP, ROOT, Job
from slurm import cluster, wait_until
from stored import assert_same_run, list_saved_steps, read_metrics

pytestmark = pytest.mark.slow

UNBOUNDED_RUN_CONFIG = {"train.steps": 10**7, "checkpoint.every": 0, "parallel.cp": 2}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as running_cluster:
        yield running_cluster


def submit_job(slurm, job, *options, flags=()):
    output_flag = f"--output={job.directory / 'output'}"
    script = [ROOT / "scripts" / "train.sbatch", *job.make_arguments()[1:], *flags]
    return int(
        slurm.run("sbatch", "--parsable", "--ntasks=2", output_flag, *options, *script).stdout
    )


def read_output(job):
    path = job.directory / "output"
    return path.read_text() if path.exists() else ""


def test_job_saves_before_time_limit_requeues_and_resumes(slurm, tmp_path):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    job_id = submit_job(slurm, job, "--time=2", "--signal=B:USR1@85")
    wait_until(
        lambda: "resuming after step" in read_output(job) or "not requeueing" in read_output(job)
    )
    (job.run / "STOP").touch()
    final_state = slurm.finish(job_id)
    assert (final_state["Restarts"], final_state["ExitCode"]) == ("1", "75:0"), read_output(job)

    first, last = list_saved_steps(job)
    assert f"stopped after step {first} by SIGUSR1" in read_output(job)
    assert f"resuming after step {first}\n" in read_output(job)
    assert f"stopped after step {last} by the STOP file" in read_output(job)
    assert read_output(job).count("2 ranks: tp 1 x cp 2") == 2
    assert [line[0] for line in read_metrics(job)] == list(range(1, last + 1))


def test_time_budget_requeues_until_completion_and_rewinds_once(slurm, tmp_path):
    settings = {"train.steps": 3, "parallel.cp": 2, "checkpoint.every": 1}
    job, uninterrupted = Job(tmp_path, settings), Job(tmp_path / "uninterrupted", settings)
    uninterrupted.train(ranks=2)
    job.train({"run.stop_at": 2}, ranks=2)
    final_state = slurm.finish(
        submit_job(slurm, job, flags=["--rewind", 1, "run.max_minutes=1e-6"])
    )
    assert (final_state["JobState"], final_state["Restarts"]) == ("COMPLETED", "1"), read_output(
        job
    )
    assert_same_run(job, uninterrupted)


@pytest.mark.parametrize("options", [["--signal=USR1"], []], ids=["USR1", "cancel"])
def test_scancel_saves_without_requeue(slurm, tmp_path, options):
    job = Job(tmp_path, UNBOUNDED_RUN_CONFIG)
    job_id = submit_job(slurm, job)
    wait_until((job.run / "metrics.jsonl").exists)
    slurm.run("scancel", *options, job_id)
    final_state = slurm.finish(job_id)
    assert final_state["Restarts"] == "0" and "exit 75: not requeueing" in read_output(job), (
        read_output(job)
    )
    assert list_saved_steps(job) == [job.read_metrics()[-1]["step"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.stepz": 1}, "unknown key"),
        ({"optimizer.lr": 1e30, "optimizer.clip": 0}, "diverged"),
        ({"checkpoint.save": False, "run.max_minutes": 1e-6}, "nothing was saved"),
    ],
    ids=["input error", "divergence", "no checkpoint"],
)
def test_failed_job_is_not_requeued(slurm, tmp_path, settings, message):
    job = Job(tmp_path, {**UNBOUNDED_RUN_CONFIG, **settings})
    final_state = slurm.finish(submit_job(slurm, job))
    assert (final_state["JobState"], final_state["Restarts"]) == ("FAILED", "0"), read_output(job)
    assert message in read_output(job), read_output(job)


def test_srun_without_pmix_is_rejected(slurm, job):
    result = slurm.run(
        "srun", "--mpi=none", "--ntasks=2", LONGSHIP, *job.make_arguments(), check=False
    )
    assert result.returncode == 2
    assert "use srun --mpi=pmix" in result.stderr
    assert not job.run.exists()
