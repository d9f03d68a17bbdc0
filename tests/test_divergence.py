"""Non-finite steps update no weights, and too many stop the run with recovery instructions."""

import shlex

import numpy as np
import pytest
from harness import EMULATED, Job, write_tokens
from hf_files import make_import_job, make_random_model, write_model
from stored import list_saved_steps, read_checkpoint_state, read_metrics, snapshot_directory

OVERFLOW_TOKEN = 66


def make_overflowing_job(directory, overflow_steps, settings=None):
    """Returns a job whose gradient overflows in each of `overflow_steps`.

    The second sequence of those steps starts with OVERFLOW_TOKEN. Its embedding is zero, so each
    RMSNorm multiplies its gradient by norm_eps ** -0.5.
    """
    config, tensors = make_random_model()
    config["rms_norm_eps"] = 1e-30
    tensors["model.embed_tokens.weight"][OVERFLOW_TOKEN] = 0
    sequences = np.random.default_rng(0).integers(0, OVERFLOW_TOKEN, (40, 33))
    for step in overflow_steps:
        sequences[2 * step - 1, 0] = OVERFLOW_TOKEN
    data = {
        "data.train": write_tokens(directory / "rows.h5", list(sequences)),
        "data.shuffle": False,
    }
    training = {"train.steps": 12, "optimizer.lr": 0.01, "checkpoint.every": 1}
    model = write_model(directory / "model", config, tensors)
    return make_import_job(directory, model, {**data, **training, **(settings or {})})


def parse_recovery_arguments(result):
    [message] = [line for line in result.stderr.splitlines() if "training diverged" in line]
    return shlex.split(message.rpartition("add to the command: ")[2])


def list_steps_without_update(job):
    return [step for step, norm in read_metrics(job, ("step", "grad_norm")) if norm is None]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.emulated)])
def test_nan_on_one_rank_skips_update_on_all_ranks(tmp_path, device):
    job = make_overflowing_job(tmp_path, [2], {"train.steps": 3, "run.device": device})
    job.program = EMULATED if device == "cuda" else job.program
    assert "step 2 has a loss or gradient that is not finite" in job.train(ranks=2).stderr
    assert list_steps_without_update(job) == [2]
    first, second, third = map(read_checkpoint_state, job.list_checkpoints())
    assert first == second != third


@pytest.mark.parametrize(
    ("settings", "recovery_arguments"),
    [
        ({}, ["--rewind", "2", "data.skip_steps=[3,4,5,6,7,8]"]),
        ({"checkpoint.keep": 1}, ["--rewind", "2", "data.skip_steps=[3,4,5,6,7,8]"]),
        ({"checkpoint.every": 5}, ["--rewind", "5", "data.skip_steps=[6,7,8]"]),
        (
            {"checkpoint.every": 0, "data.skip_steps": [1]},
            ["--rewind", "3", "data.skip_steps=[1,4,5,6,7,8]"],
        ),
    ],
)
def test_suggested_arguments_recover_from_divergence(tmp_path, settings, recovery_arguments):
    job = make_overflowing_job(tmp_path, range(4, 9), settings)
    assert parse_recovery_arguments(job.train(status=1)) == recovery_arguments
    assert list_steps_without_update(job)[-5:] == [4, 5, 6, 7, 8]
    job.train({}, *recovery_arguments)
    assert list_saved_steps(job)[-1] == 12
    assert max(list_steps_without_update(job)) == 8


@pytest.mark.parametrize("overflow_steps", [range(4, 9), [11, 12]], ids=["midway", "at the end"])
def test_divergence_on_bad_data_saves_last_update(tmp_path, overflow_steps):
    job = make_overflowing_job(tmp_path, overflow_steps, {"checkpoint.every": 0})
    for _ in range(2):
        job.train(status=1)
        assert list_saved_steps(job) == [overflow_steps[0] - 1]
    saved_state = read_checkpoint_state(job.list_checkpoints()[0])
    job.train({"run.dir": tmp_path / "unbroken", "run.stop_at": overflow_steps[0] - 1})
    [checkpoint] = (tmp_path / "unbroken" / "checkpoints").iterdir()
    assert read_checkpoint_state(checkpoint) == saved_state


def test_stop_after_rewind_does_not_suggest_rewind(job):
    job.settings |= {"train.steps": 9, "checkpoint.every": 1}
    job.train({"run.stop_at": 2})
    immediate_stop = {"run.max_minutes": 1e-9}
    assert "without --rewind" in job.train(immediate_stop, "--rewind", "1", status=75).stdout
    assert "--rewind" not in job.train(immediate_stop, status=75).stdout


def test_diverging_run_prunes_no_checkpoint(job):
    settings = {"optimizer.lr": 1e30, "checkpoint.every": 1, "checkpoint.keep": 1}
    stderr = job.train({**settings, "train.steps": 20}, status=1).stderr
    assert "diverged" in stderr
    assert "Every checkpoint holds that update" in stderr
    assert list_saved_steps(job) == [1, 2, 3, 4, 5]


DIVERGENT_SETTINGS = {"optimizer.lr": 1e30, "run.allow_changes": ["optimizer.lr"]}


def test_save_after_divergent_update_keeps_previous_checkpoint(job):
    job.settings |= {"train.steps": 20, "checkpoint.every": 1, "checkpoint.keep": 1}
    job.train({"run.stop_at": 2})
    recovery_arguments = parse_recovery_arguments(job.train(DIVERGENT_SETTINGS, status=1))
    assert recovery_arguments == ["--rewind", "2", "data.skip_steps=[3,4,5,6,7,8]"]
    job.train({}, *recovery_arguments)
    assert list_saved_steps(job) == [20]
    assert list_steps_without_update(job) == [3, 4, 5, 6, 7, 8]


def test_resume_preserves_non_finite_step_count(tmp_path):
    job = make_overflowing_job(tmp_path, range(4, 9))
    job.train({"run.stop_at": 6})
    before = snapshot_directory(job.run / "checkpoints")
    result = job.train(status=1, ranks=2)
    assert "Every checkpoint" not in result.stderr
    assert parse_recovery_arguments(result) == ["--rewind", "2", "data.skip_steps=[3,4,5,6,7,8]"]
    assert before.items() <= snapshot_directory(job.run / "checkpoints").items()


def test_finite_step_resets_non_finite_step_count(tmp_path):
    job = make_overflowing_job(tmp_path, [2, 3, 4, 5, 7, 8, 9, 10])
    job.train()
    assert list_saved_steps(job) == [10, 11, 12]


def test_single_non_finite_last_step_saves_final_checkpoint(tmp_path):
    job = make_overflowing_job(tmp_path, [12], {"checkpoint.every": 0})
    assert "step 12 has a loss or gradient that is not finite" in job.train().stderr
    assert list_saved_steps(job) == [12]


def test_run_ending_on_non_finite_steps_is_unfinished(tmp_path):
    job = make_overflowing_job(tmp_path, [11, 12])
    for _ in range(2):
        recovery_arguments = parse_recovery_arguments(job.train(status=1))
        assert list_saved_steps(job) == [8, 9, 10, 11]
    job.train({}, *recovery_arguments)
    assert list_saved_steps(job)[-1] == 12


def assert_finite_checkpoints(job):
    for checkpoint in job.list_checkpoints():
        for name, (_, data) in read_checkpoint_state(checkpoint).items():
            assert np.isfinite(np.frombuffer(data, "float32")).all(), (checkpoint, name)


@pytest.mark.parametrize(
    ("settings", "rank_count"),
    [
        ({"train.steps": 1, "optimizer.lr": 1e40}, 1),
        ({"train.steps": 1, "optimizer.lr": 1e40, "checkpoint.save": False}, 1),
        ({"train.steps": 2, "optimizer.lr": 1e7}, 1),
        ({"train.steps": 1, "optimizer.lr": 1e30, "parallel.pp": 2}, 2),
        pytest.param(
            {"train.steps": 1, "optimizer.lr": 1e40, "run.device": "cuda"},
            1,
            marks=pytest.mark.emulated,
        ),
        pytest.param(
            {"train.steps": 1, "optimizer.lr": 1e30, "run.device": "cuda"},
            1,
            marks=pytest.mark.emulated,
        ),
    ],
)
def test_divergent_last_update_fails_on_every_attempt(tmp_path, settings, rank_count):
    job = Job(tmp_path, settings)
    job.program = EMULATED if "run.device" in settings else job.program
    for _ in range(2):
        assert "training diverged" in job.train(status=1, ranks=rank_count).stderr
        assert list_saved_steps(job) == []


@pytest.mark.parametrize("lr", [1e30, 1e40], ids=["finite weights", "non-finite weights"])
@pytest.mark.parametrize(
    "stop_settings",
    [{"train.steps": 3}, {"run.stop_at": 3}, {"run.max_minutes": 1e-9}, {"run.stop_at": 6}],
    ids=["last step", "stop_at", "requested stop", "periodic save"],
)
def test_divergent_update_keeps_last_valid_checkpoint(job, lr, stop_settings):
    job.settings |= {"train.steps": 20, "checkpoint.every": 1, "checkpoint.keep": 1}
    job.settings |= {"optimizer.schedule": "constant"}
    job.train({"run.stop_at": 2})
    valid_state = read_checkpoint_state(job.list_checkpoints()[-1])
    recovery_arguments = parse_recovery_arguments(
        job.train({**DIVERGENT_SETTINGS, "optimizer.lr": lr, **stop_settings}, status=1)
    )
    assert recovery_arguments[:2] == ["--rewind", "2"]
    assert read_checkpoint_state(job.run / "checkpoints" / "step-00000002") == valid_state
    assert_finite_checkpoints(job)
    assert (
        job.train(
            {**DIVERGENT_SETTINGS, "optimizer.lr": lr, **stop_settings}, status=None
        ).returncode
        != 0
    )


def test_non_finite_model_is_rejected_at_startup(tmp_path):
    config, tensors = make_random_model()
    tensors["model.embed_tokens.weight"][OVERFLOW_TOKEN] = np.nan
    model_directory = write_model(tmp_path / "model", config, tensors)
    message = make_import_job(tmp_path, model_directory, {}).expect_error()
    assert f"{model_directory} has weights or moments that are not finite" in message
