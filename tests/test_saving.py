"""Saves overlap with training steps, and a failed save never loses an older checkpoint."""

import errno
import os
import shutil
import signal

import numpy as np
import pytest
from harness import BUILD, EMULATED, LONGSHIP, Job, write_tokens
from processes import (
    TIMEOUT_SECONDS,
    UNBOUNDED_RUN_CONFIG,
    count_logged_steps,
    launch_job,
    start_job_and_wait,
    wait_for,
)
from stored import (
    assert_same_run,
    list_saved_steps,
    make_fault_injection_env,
    read_checkpoint_state,
)


@pytest.mark.parametrize(
    ("ranks", "program"), [(2, LONGSHIP), pytest.param(1, EMULATED, marks=pytest.mark.emulated)]
)
def test_training_continues_during_asynchronous_save(tmp_path, ranks, program):
    device = "cuda" if program == EMULATED else "cpu"
    settings = {"train.steps": 4, "checkpoint.every": 2, "run.device": device}
    job, stopped = (Job(tmp_path / name, settings, program) for name in ("job", "stopped"))
    hold_file = tmp_path / "hold"
    hold_file.touch()
    # A save starts by syncing the metrics file.
    with launch_job(
        job, ranks, make_fault_injection_env(path="metrics.jsonl", hold=hold_file)
    ) as process:
        wait_for(process, lambda: count_logged_steps(job) == 4)
        assert list_saved_steps(job) == []
        assert "saved" not in (job.directory / "output").read_text()
        hold_file.unlink()
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert (job.directory / "output").read_text().count("saved ") == 2
    stopped.train({"run.stop_at": 2}, ranks=ranks)
    assert read_checkpoint_state(job.list_checkpoints()[0]) == read_checkpoint_state(
        stopped.list_checkpoints()[0]
    )


@pytest.mark.emulated
def test_low_host_memory_falls_back_to_synchronous_save(tmp_path):
    settings = {"checkpoint.every": 1, "run.device": "cuda"}
    job, asynchronous = (
        Job(tmp_path / name, settings, EMULATED) for name in ("job", "asynchronous")
    )
    (tmp_path / "meminfo").write_text("MemAvailable: 100 kB\n")
    assert (
        "saving synchronously"
        in job.train(env=make_fault_injection_env(meminfo=tmp_path / "meminfo")).stderr
    )
    assert "saving synchronously" not in asynchronous.train().stderr
    assert list_saved_steps(job) == [1, 2]
    assert_same_run(job, asynchronous)


def test_pinning_failure_only_warns(tmp_path):
    settings, program = {"checkpoint.every": 1}, BUILD / "longship-instrumented"
    job, pinned = (Job(tmp_path / name, settings, program) for name in ("job", "pinned"))
    errors = job.train(ranks=2, env={"FAIL_PINNED_ALLOCATION": "1"}).stderr
    assert errors.count("warning: a rank cannot pin") == 1
    assert "cannot pin" not in pinned.train(ranks=2).stderr
    assert list_saved_steps(job) == [1, 2]
    assert_same_run(job, pinned)


def test_keep_1_stores_at_most_two_checkpoints(tmp_path):
    job = Job(tmp_path, {"train.steps": 4, "checkpoint.every": 1, "checkpoint.keep": 1})
    job.train(env=make_fault_injection_env(path=job.run / "checkpoints", log=tmp_path / "calls"))
    calls = [line.split(" ", 1) for line in (tmp_path / "calls").read_text().splitlines()]
    renamed = [os.path.basename(path) for call, path in calls if call == "rename"]
    saves = [f".step-{step:08}.partial" for step in range(1, 5)]
    first, second, third = (f"step-{step:08}" for step in range(1, 4))
    assert renamed == [saves[0], saves[1], first, saves[2], second, saves[3], third]


def test_invalid_token_on_one_rank_saves_last_step(tmp_path):
    """The dataset is too large for its tokens to be validated at start-up."""
    document = np.ones(2**24 + 1, "uint8")
    document[7 * 32 + 5] = 67
    tokens = write_tokens(tmp_path / "bad.h5", [document], dtype="uint8", vocab_size=67)
    rows = {"data.train": tokens, "data.shuffle": False, "data.packing": "split"}
    job = Job(tmp_path, {**rows, "train.steps": 6})
    for ranks in (2, 1):
        assert str(tokens) in job.expect_error(ranks=ranks)
        assert list_saved_steps(job) == [3]
    job.train({"data.skip_steps": [4]})


@pytest.mark.parametrize("expected_message", ["became inaccessible", "changed"])
def test_lost_data_file_saves_last_step(tmp_path, expected_message):
    job, tokens = Job(tmp_path, UNBOUNDED_RUN_CONFIG), tmp_path / "tokens.h5"
    content = tokens.read_bytes()
    with start_job_and_wait(job, 1) as (process, _):
        if expected_message == "became inaccessible":
            tokens.unlink()
        else:
            os.truncate(tokens, 0)
        assert process.wait(TIMEOUT_SECONDS) == 2
    assert f"{tokens} {expected_message} while it was in use" in (tmp_path / "errors").read_text()
    step = job.read_metrics()[-1]["step"]
    assert list_saved_steps(job) == [step]
    tokens.write_bytes(content)
    assert f"resuming after step {step}" in job.train({"run.stop_at": step + 1}).stdout


class ThirdSaveFixture:
    """A run at step 2 with keep=2, and the file I/O calls that it makes to save step 3."""

    def __init__(self, directory):
        settings = {"train.steps": 4, "checkpoint.every": 1, "checkpoint.keep": 2}
        settings["checkpoint.retry_seconds"] = 0
        self.uninterrupted = Job(directory / "uninterrupted", settings)
        self.uninterrupted.train()
        self.job = Job(directory / "job", settings)
        self.job.train({"run.stop_at": 2})
        self.initial_run = shutil.copytree(self.job.run, directory / "start")
        self.attempt_save(log=directory / "calls")
        self.calls = [line.split(" ", 1) for line in (directory / "calls").read_text().splitlines()]

    def attempt_save(self, status=0, **settings):
        shutil.rmtree(self.job.run)
        shutil.copytree(self.initial_run, self.job.run)
        env = make_fault_injection_env(path=self.job.run, **settings)
        return self.job.train({"run.stop_at": 3}, status=status, env=env)

    def find_call_numbers(self, call, path_suffix=""):
        """Returns the 1-based numbers of the calls to `call` whose path ends with `path_suffix`."""
        calls = enumerate(self.calls, 1)
        return [
            number for number, (name, path) in calls if name == call and path.endswith(path_suffix)
        ]

    def sample_call_numbers(self, stride):
        """Returns every `stride`-th call number, and all from the last write of index.h5 onward."""
        return sorted(
            {
                *range(1, len(self.calls), stride),
                *range(self.find_call_numbers("write", "index.h5")[-1], len(self.calls) + 1),
            }
        )

    def assert_recovers(self):
        assert list_saved_steps(self.job) in ([1, 2], [1, 2, 3], [2, 3])
        self.job.train()
        assert_same_run(self.job, self.uninterrupted)
        assert not list(self.job.run.glob("*.partial"))
        assert sorted(os.listdir(self.job.run / "checkpoints")) == [
            "step-00000003",
            "step-00000004",
        ]


@pytest.fixture(scope="module")
def third_save(tmp_path_factory):
    return ThirdSaveFixture(tmp_path_factory.mktemp("save").resolve())


def test_save_syncs_before_rename_and_renames_before_pruning(third_save):
    find_call_numbers = third_save.find_call_numbers
    [directory_synced], [renamed] = (
        find_call_numbers("sync", "3.partial"),
        find_call_numbers("rename", "3.partial"),
    )
    for name in ("rank-00000.h5", "index.h5"):
        assert (
            find_call_numbers("write", name)[-1]
            < find_call_numbers("sync", name)[-1]
            < directory_synced
            < renamed
        )
    assert find_call_numbers("sync", "metrics.jsonl")[-1] < renamed
    [pruned] = find_call_numbers("rename", "step-00000001")
    assert any(renamed < number < pruned for number in find_call_numbers("sync", "checkpoints"))
    assert pruned < find_call_numbers("delete")[0]


STRIDES = pytest.mark.parametrize("stride", [30, pytest.param(1, marks=pytest.mark.slow)])


@STRIDES
def test_kill_at_any_save_call_leaves_valid_checkpoint(third_save, stride):
    for number in third_save.sample_call_numbers(stride):
        third_save.attempt_save(status=-signal.SIGKILL, at=number)
        third_save.assert_recovers()


@pytest.mark.slow
@pytest.mark.parametrize(("error_number", "once"), [(errno.ENOSPC, 0), (errno.EIO, 1)])
def test_error_at_any_save_call_is_recoverable(third_save, error_number, once):
    """The job succeeds if the checkpoint is already committed, or if a retry succeeds."""
    commit_call = (
        third_save.find_call_numbers("rename", "3.partial")[0] + 2
    )  # its directory's sync follows
    for at, (_, path) in enumerate(third_save.calls, 1):
        if "/checkpoints" in path:
            status = 0 if once or at >= commit_call else 1
            result = third_save.attempt_save(status=status, at=at, errno=error_number, once=once)
            if status or at >= commit_call:
                assert os.strerror(error_number) in result.stderr
            assert status or 3 in list_saved_steps(third_save.job)
            third_save.assert_recovers()


@pytest.mark.parametrize("name", ["rank-00000.h5", "index.h5"])
@pytest.mark.parametrize(
    ("call", "call_index"), [("write", 0), ("write", -1), ("sync", 0), ("close", -1)]
)
def test_full_disk_error_names_path_and_cause(third_save, name, call, call_index):
    number = third_save.find_call_numbers(call, name)[call_index]
    result = third_save.attempt_save(status=1, at=number, errno=errno.ENOSPC)
    [message] = result.stderr.splitlines()
    assert f"{name}: No space left on device" in message
    assert message.endswith("step-00000002, and step 3 is not saved")
    assert "saved" not in result.stdout
    assert list_saved_steps(third_save.job) == [1, 2]
    third_save.assert_recovers()
