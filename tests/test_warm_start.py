"""Runs and evaluations that start from another run's checkpoint."""

import json
import shutil

import numpy as np
import pytest
import yaml
from harness import (
    Job,
    expect_input_error,
    make_random_documents,
    make_validation_settings,
    run_longship,
    write_tokens,
)
from planning import plan_job
from stored import read_metric

CONSTANT_SCHEDULE = {"optimizer.schedule": "constant"}
NO_SHAPE = {"model": None}


@pytest.fixture(scope="module")
def source_job(tmp_path_factory):
    """A finished run of 3 steps, which no test changes."""
    model = {"model.rope.theta": 500, "model.tie_embeddings": True, "data.tokenizer": "mine"}
    job = Job(tmp_path_factory.mktemp("first"), {**CONSTANT_SCHEDULE, **model, "train.steps": 3})
    job.train({"checkpoint.every": 1})
    return job


@pytest.fixture
def target_job(source_job, tmp_path):
    return Job(tmp_path, {**NO_SHAPE, **CONSTANT_SCHEDULE, "model.from": source_job.run})


def read_stored_config(job):
    return yaml.safe_load((job.run / "config.yaml").read_text())


def test_warm_start_inherits_model_config_and_weights(source_job, target_job):
    target_job.train({"optimizer.lr": 0, "data.seq_len": 16})
    assert {**read_stored_config(target_job)["model"], "from": None} == read_stored_config(
        source_job
    )["model"]
    assert read_stored_config(target_job)["data"]["tokenizer"] == "mine"
    assert read_metric(target_job, "step") == [1, 2]
    for name, tensor in source_job.read_tensors().items():
        np.testing.assert_array_equal(target_job.read_tensors()[name], tensor)


def test_explicit_keys_override_checkpoint_even_at_default_values(target_job):
    target_job.train({"model.rope.theta": 10000, "model.dim": 32, "data.seq_len": 64})
    model = read_stored_config(target_job)["model"]
    assert (model["rope"]["theta"], model["max_length"]) == (10000, 64)


def test_warm_start_rejects_shape_mismatch(target_job):
    message = target_job.expect_error({"model.layers": 3, "model.tie_embeddings": False})
    assert "model.layers is 2 there and 3 here" in message
    assert "model.tie_embeddings is true there and false here" in message
    assert not target_job.run.exists()


def test_warm_start_rejects_different_tokenizer(target_job):
    write_tokens(
        target_job.directory / "tokens.h5", make_random_documents([50]), tokenizer="theirs"
    )
    message = target_job.expect_error()
    assert "theirs" in message
    assert "mine" in message


def test_warm_start_rejects_unfinished_run_but_accepts_its_checkpoint(target_job):
    unfinished = Job(target_job.directory / "early")
    unfinished.train({"run.stop_at": 1})
    assert "has not finished: it is at step 1 of 2" in target_job.expect_error(
        {"model.from": unfinished.run}
    )
    target_job.train({"model.from": unfinished.list_checkpoints()[-1]})
    assert read_metric(target_job, "step") == [1, 2]


def test_warm_start_rejects_non_checkpoint_path(target_job):
    directory = target_job.directory / "llama"
    assert "No such file" in target_job.expect_error({"model.from": directory})
    directory.mkdir()
    assert "not a checkpoint" in target_job.expect_error({"model.from": directory})
    (directory / "config.json").write_text("{}")
    for path in (directory, directory / "config.json"):
        assert "model_type is missing" in target_job.expect_error({"model.from": path})


def test_resume_does_not_read_model_from(source_job, target_job):
    copy = shutil.copytree(source_job.run, target_job.directory / "copy")
    target_job.train({"model.from": copy, "run.stop_at": 1})
    shutil.rmtree(copy)
    assert "model.from" in target_job.expect_error()
    target_job.train({"model.from": copy})
    uninterrupted = Job(target_job.directory / "uninterrupted", target_job.settings)
    uninterrupted.train()
    assert read_metric(target_job, "loss") == read_metric(uninterrupted, "loss")


def test_resume_rejects_changed_model_from_and_warns_if_allowed(source_job, target_job):
    target_job.train({"run.stop_at": 1})
    other = {"model.from": source_job.list_checkpoints()[0]}
    for changes in (other, {**other, "optimizer.lr": 0.02}):
        message = target_job.expect_error(changes)
        assert "does not read model.from, so starting from it needs a new run.dir" in message
        assert "allow_changes" not in message
    allowed = {**other, "run.allow_changes": ["model.from"]}
    assert "model.from is not read" in target_job.train(allowed).stderr

    shutil.rmtree(target_job.run / "checkpoints")  # the run then starts again, and does read it
    assert "not read" not in target_job.train({"run.allow_changes": ["model.from"]}).stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_carrying_all_state_continues_source_run(source_job, target_job, ranks):
    target_job.train({"train.carry": ["optimizer", "step", "data"], "train.steps": 6}, ranks=ranks)
    uninterrupted = Job(
        target_job.directory / "uninterrupted", {**source_job.settings, "train.steps": 6}
    )
    uninterrupted.train()
    for name in ("step", "tokens"):
        assert read_metric(target_job, name) == read_metric(uninterrupted, name)[3:]
    tolerance = 0 if ranks == 1 else 1e-5
    assert read_metric(target_job, "loss") == pytest.approx(
        read_metric(uninterrupted, "loss")[3:], tolerance
    )


def test_each_carry_option_applies_independently(source_job, target_job):
    uninterrupted = Job(
        target_job.directory / "uninterrupted", {**source_job.settings, "train.steps": 5}
    )
    uninterrupted.train()

    def train_with_carry(*carry, steps=2):
        job = Job(target_job.directory / "-".join(carry), target_job.settings)
        job.train({"train.carry": carry, "train.steps": steps})
        return job

    expected_losses = read_metric(uninterrupted, "loss")[3:]
    assert read_metric(train_with_carry("optimizer", "data"), "loss") == expected_losses
    fresh_moments = read_metric(train_with_carry("data"), "loss")
    assert fresh_moments[0] == expected_losses[0]
    assert fresh_moments[1] != expected_losses[1]
    continued = train_with_carry("step", steps=5)
    assert read_metric(continued, "step") == [4, 5]
    assert read_metric(continued, "targets") == read_metric(uninterrupted, "targets")[:2]


def test_carried_step_must_precede_last_step(target_job):
    target_job.settings["train.carry"] = ["step"]
    assert "must be greater than step 3" in target_job.expect_error({"train.steps": 3})
    assert "run.stop_at" in target_job.expect_error({"train.steps": 9, "run.stop_at": 2})


def test_carrying_data_position_rejects_different_documents(target_job):
    target_job.settings["train.carry"] = ["data"]
    write_tokens(target_job.directory / "tokens.h5", make_random_documents([50, 60]))
    assert "is not a source of that run" in target_job.expect_error()


def test_epoch_estimate_excludes_carried_steps(target_job):
    tokens = write_tokens(target_job.directory / "new.h5", [[1] * 41], vocab_size=67)
    rows = {"data.train": tokens, "data.seq_len": 10, "train.rows": 2}
    target_job.settings |= {**rows, "train.carry": ["step"], "train.steps": 7}
    planned = plan_job(target_job)
    assert (planned["steps"], planned["epochs"]) == (4, [2])
    assert "about 2 more epochs" in target_job.train().stdout


def test_epochs_continue_from_carried_position(source_job, target_job):
    target_job.train(
        {"train.carry": ["step", "data"], "train.epochs": 1, "optimizer.schedule": "linear"}
    )
    assert sum(read_metric(source_job, "targets") + read_metric(target_job, "targets")) == 282
    assert read_metric(target_job, "lr")[-1] == pytest.approx(0.001)
    third = Job(target_job.directory / "third", {**NO_SHAPE, "model.from": target_job.run})
    assert "already finished 1" in third.expect_error({"train.carry": ["data"], "train.epochs": 1})


def test_eval_prefers_checkpoint_flag_then_run_then_model_from(source_job, target_job):
    valid = make_validation_settings(target_job.directory / "tokens.h5")
    assert target_job.evaluate(valid)["step"] == 3
    target_job.train()
    assert target_job.evaluate(valid)["step"] == 2
    assert target_job.evaluate(valid, "--checkpoint", source_job.list_checkpoints()[0])["step"] == 1


def test_eval_needs_only_weights_and_validation_data(source_job, target_job):
    valid = make_validation_settings(target_job.directory / "tokens.h5")
    minimal_settings = {"train": None, "data": None, **valid, "train.precision": "fp32"}
    loss = target_job.evaluate(valid)["loss"]
    assert target_job.evaluate(minimal_settings)["loss"] == loss
    assert target_job.evaluate({**valid, "data.train": "absent.h5"})["loss"] == loss
    assert target_job.evaluate({**valid, "model.rope.theta": 2})["loss"] != loss

    assert "with --checkpoint" in expect_input_error("eval", source_job.list_checkpoints()[0])
    assert "nothing to evaluate on" in expect_input_error(*target_job.make_arguments({}, "eval"))
    no_weights = target_job.make_arguments({**valid, "model.from": None}, "eval")
    assert "no weights to evaluate" in expect_input_error(*no_weights)
    assert "model.dim" in expect_input_error(
        *target_job.make_arguments({**valid, "model.dim": 64}, "eval")
    )


def test_eval_of_held_out_fraction_matches_logged_validation_loss(tmp_path):
    job = Job(tmp_path, {"data.valid_fraction": 0.3, "train.epochs": 1})
    job.train()
    result = job.evaluate({"train.precision": "auto"})
    assert result["loss"] == job.read_metrics()[-1]["valid_loss"]
    assert result["targets"] + sum(read_metric(job, "targets")) == 282


def test_eval_rejects_only_fraction_overlapping_trained_documents(tmp_path):
    job = Job(tmp_path, {"data.valid_fraction": 0.3})
    job.train()
    for fraction in (0.2, 0.3, 0.4):
        arguments = job.make_arguments({"data.valid_fraction": fraction}, "eval")
        run_longship(*arguments, status=2 if fraction > 0.3 else 0)


def test_eval_warns_of_ignored_model_from(source_job, target_job):
    target_job.settings |= make_validation_settings(target_job.directory / "tokens.h5")
    target_job.train()
    assert run_longship(*target_job.make_arguments({}, "eval")).stderr == ""
    other = target_job.make_arguments({"model.from": source_job.list_checkpoints()[0]}, "eval")
    assert "model.from is not used" in run_longship(*other).stderr


def test_eval_accepts_moved_run_directory(tmp_path):
    job = Job(tmp_path, {"data.valid_fraction": 0.3})
    job.train()
    loss = job.read_metrics()[-1]["valid_loss"]
    moved = job.run.rename(tmp_path / "moved{1}")
    for name, directory in ((moved, moved), (f"{moved}/", moved), (moved.name, moved.name)):
        result = json.loads(run_longship("eval", name, "--json", cwd=tmp_path).stdout)
        assert result["loss"] == loss
        assert result["checkpoint"] == f"{directory}/checkpoints/step-00000002"
    assert "elsewhere has no checkpoint" in expect_input_error("eval", moved, "run.dir=elsewhere")


def test_eval_accepts_run_directory_on_any_rank_count(tmp_path):
    job = Job(tmp_path, {"data.valid_fraction": 0.3})
    job.train({"parallel.cp": 2, "parallel.cp_method": "ulysses"}, ranks=2)
    loss = job.read_metrics()[-1]["valid_loss"]
    for ranks, tolerance in ((2, 0), (1, 1e-5), (3, 1e-5)):
        result = run_longship("eval", job.run, "--json", ranks=ranks)
        assert abs(json.loads(result.stdout)["loss"] - loss) <= tolerance * loss
        assert result.stderr.count("the run's mesh does not fit") == (ranks != 2)
    assert "1 rank does not fit tp=2" in expect_input_error("eval", job.run, "parallel.tp=2")
    assert "1 rank does not fit" in expect_input_error("eval", job.run / "config.yaml")


def test_eval_warns_if_named_run_has_no_checkpoint(source_job, target_job):
    target_job.settings |= make_validation_settings(target_job.directory / "tokens.h5")
    warning = f"{target_job.run} has no checkpoint, so this measures model.from"
    arguments = target_job.make_arguments({"run.dir": target_job.run}, "eval")
    assert warning in run_longship(*arguments).stderr
    assert run_longship(*arguments, "--checkpoint", source_job.run).stderr == ""
    assert run_longship(*target_job.make_arguments({}, "eval")).stderr == ""
    target_job.train({"checkpoint.save": False})
    assert warning in run_longship("eval", target_job.run).stderr
    target_job.train()
    assert run_longship(*arguments).stderr == ""


def test_eval_warns_of_valid_rows_only_on_command_line(tmp_path):
    job = Job(tmp_path, {"data.valid_fraction": 0.3, "data.valid_rows": 1})
    job.train()
    config = job.run / "config.yaml"
    baseline = run_longship("eval", config)
    assert baseline.stderr == ""
    for override in ("data.valid_rows=1", "data={valid_rows: 1}"):
        result = run_longship("eval", config, override)
        assert "data.valid_rows limits only validation during training" in result.stderr
        assert result.stdout == baseline.stdout
