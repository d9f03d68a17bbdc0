"""Which config changes a resume accepts, and which checkpoint it resumes from."""

import re
import shutil

import numpy as np
import pytest
from harness import Job, make_random_documents, make_validation_settings, run_longship, write_tokens
from stored import read_metric, snapshot_directory

SETTINGS = {"train.steps": 6, "checkpoint.every": 1, "checkpoint.keep": 10}


@pytest.fixture
def job(tmp_path):
    """A job stopped after step 3 of 6."""
    stopped = Job(tmp_path, SETTINGS)
    stopped.train({"run.stop_at": 3})
    return stopped


def train_uninterrupted(directory, settings):
    other = Job(directory / "uninterrupted", {**SETTINGS, **settings})
    other.train()
    return other


def test_resume_rejects_changed_config_and_lists_every_key(job):
    before = snapshot_directory(job.run)
    message = job.expect_error({"optimizer.lr": 0.02, "train.seed": 5, "data.packing": "split"})
    assert "optimizer.lr is 0.01 there and 0.02 here" in message
    assert "train.seed is 0 there and 5 here" in message
    assert message.endswith("command: 'run.allow_changes=[data.packing,train.seed,optimizer.lr]'")
    assert snapshot_directory(job.run) == before


@pytest.mark.parametrize(("key", "value"), [("optimizer.lr", 0.02), ("model.dim", 64)])
def test_suggested_run_directory_works(job, key, value):
    directory = re.search(r"such as 'run.dir=(.*?)'", job.expect_error({key: value}))[1]
    run_longship(*job.make_arguments({key: value}), f"run.dir={directory}")
    assert (job.directory / f"run-{value}" / "metrics.jsonl").exists()


def test_multiple_ranks_report_one_error(job):
    assert "optimizer.lr" in job.expect_error({"optimizer.lr": 0.02}, ranks=2)


def test_resume_accepts_result_invariant_changes(job):
    changes = {
        "train.micro_rows": 2,
        "parallel.shard": "optimizer",
        "checkpoint.keep": 1,
        "run.valid_every": 1,
        **make_validation_settings(job.directory / "tokens.h5"),
        "data.valid_rows": 1,
        "model.head_dim": 8,
    }
    job.train(changes)
    assert read_metric(job, "loss") == pytest.approx(
        read_metric(train_uninterrupted(job.directory, {}), "loss"), 1e-4
    )


@pytest.mark.parametrize("allowed", ["optimizer.lr", "optimizer"])
def test_allowed_changes_apply_and_persist(job, allowed):
    message = job.expect_error({"train.seed": 1, "run.allow_changes": [allowed]})
    assert f"'run.allow_changes=[train.seed,{allowed}]'" in message
    job.train({"optimizer.lr": 0.02, "run.allow_changes": [allowed], "run.stop_at": 4})
    job.train({"optimizer.lr": 0.02})
    assert read_metric(job, "lr")[-1] == pytest.approx(0.002)


def test_resume_rejects_shape_change_even_if_allowed(job):
    message = job.expect_error({"model.ffn_dim": 64, "run.allow_changes": ["model"]})
    assert "model.ffn_dim is 48 there and 64 here (the tensors would not fit)" in message


def test_rerun_of_finished_or_stopped_run_modifies_nothing(job):
    before = snapshot_directory(job.run)
    job.train({"run.stop_at": 3})
    job.train({"run.stop_at": 2})
    assert snapshot_directory(job.run) == before
    job.train()
    before = snapshot_directory(job.run)
    job.train()
    assert snapshot_directory(job.run) == before
    assert read_metric(job, "step") == [1, 2, 3, 4, 5, 6]


def test_resume_rejects_step_count_that_changes_past_learning_rates(job):
    assert "the learning rates so far would differ" in job.expect_error({"train.steps": 8})
    allowed = {"run.allow_changes": ["train.steps"]}
    assert "already at step 3" in job.expect_error({"train.steps": 2, **allowed})
    job.train({"train.steps": 4, **allowed})
    assert read_metric(job, "lr")[3:] == pytest.approx([0.001])


def test_extending_finished_run_suggests_both_options(job):
    job.train()
    message = job.expect_error({"train.steps": 12})
    suggestion = "for longer, add to the command: 'run.allow_changes=[train.steps]'"
    assert message.startswith(f"longship: to train {job.run} {suggestion}")
    assert f"with model.from={job.run} " in message
    assert "--rewind" not in message
    assert "another experiment" in job.expect_error({"train.steps": 12, "train.seed": 1})
    assert "for longer" not in job.expect_error({"train.steps": 5})
    errors = job.train({"train.steps": 12, "run.allow_changes": ["train.steps"]}).stderr
    before, after = read_metric(job, "lr")[5:7]
    assert f"the learning rate goes from {before:.3g} to {after:.3g} at step 7" in errors


@pytest.mark.parametrize(
    ("schedule", "first_settings"),
    [
        ({"optimizer.schedule": "constant"}, {"train.steps": 3}),
        ({"optimizer.warmup": 2}, {"train.steps": 4, "run.stop_at": 2}),
        ({"optimizer.schedule": "wsd"}, {"train.steps": 9, "run.stop_at": 3}),
    ],
)
def test_resume_accepts_step_count_that_keeps_past_learning_rates(
    tmp_path, schedule, first_settings
):
    job = Job(tmp_path, {**SETTINGS, **schedule})
    job.train(first_settings)
    job.train()
    assert read_metric(job, "loss") == read_metric(train_uninterrupted(tmp_path, schedule), "loss")


def test_extending_wsd_run_requires_rewind_before_decay(tmp_path):
    job = Job(tmp_path, {**SETTINGS, "optimizer.schedule": "wsd"})
    job.train({"train.steps": 4})
    assert "learning rates" in job.expect_error()
    assert "--rewind to a checkpoint of step 3 or earlier" in job.expect_error()
    job.train({}, "--rewind", 3)
    assert read_metric(job, "lr") == pytest.approx([0.01] * 5 + [0.001])


def test_resume_accepts_only_future_skip_steps(job):
    assert "data.skip_steps" in job.expect_error({"data.skip_steps": [3]})
    job.train({"data.skip_steps": [4], "run.stop_at": 5})
    assert "data.skip_steps" in job.expect_error()
    job.train({"data.skip_steps": [6, 4]})
    assert read_metric(job, "step")[-1] == 6


def test_rewind_with_skip_steps_skips_past_step(job):
    original_tensors = job.read_tensors()
    job.train({"data.skip_steps": [2]}, "--rewind", 1)
    expected = train_uninterrupted(job.directory, {"data.skip_steps": [2]})
    assert read_metric(job, "loss") == read_metric(expected, "loss")
    for name, tensor in expected.read_tensors().items():
        np.testing.assert_array_equal(job.read_tensors()[name], tensor)
        assert not np.array_equal(original_tensors[name], tensor)
    assert list(job.run.glob("checkpoints/*/step-00000003"))


def test_rejected_rewind_modifies_nothing(job):
    before = snapshot_directory(job.run)
    assert "its newest is" in job.expect_error({}, "--rewind", 5)
    assert "run.stop_at" in job.expect_error({"run.stop_at": 2}, "--rewind", 2)
    assert "optimizer.lr" in job.expect_error({"optimizer.lr": 1}, "--rewind", 2)
    assert snapshot_directory(job.run) == before
    assert "none at all" in job.expect_error({"run.dir": job.directory / "new"}, "--rewind", 2)


def test_resume_rejects_validation_change_that_alters_training_set(tmp_path):
    job = Job(tmp_path, {**SETTINGS, "data.valid_fraction": 0.3})
    job.train({"run.stop_at": 1})
    assert "held out" in job.expect_error({"data.valid_fraction": 0.4})
    assert "held out" in job.expect_error({"data.valid": tmp_path / "tokens.h5"})


def test_resume_rejects_changed_documents_unless_allowed(job):
    write_tokens(job.directory / "tokens.h5", make_random_documents([90, 80, 70]), vocab_size=67)
    assert "documents in data.train have changed" in job.expect_error()
    reseeded = {"train.seed": 1, "run.allow_changes": ["train.seed"]}
    assert "documents in data.train have changed" in job.expect_error(reseeded)
    assert "starts from its first row" in job.train({"run.allow_changes": ["data.train"]}).stderr


def test_moved_data_keeps_loader_position(job):
    moved = (job.directory / "tokens.h5").rename(job.directory / "moved.h5")
    assert "data.train" in job.expect_error({"data.train": moved})
    job.train({"data.train": moved, "run.allow_changes": ["data.train"]})
    assert read_metric(job, "loss") == read_metric(train_uninterrupted(job.directory, {}), "loss")


def test_allowed_seq_len_change_continues_epoch(job):
    longer = {"data.seq_len": 48}
    assert "max_length" not in job.expect_error(longer)
    job.train({**longer, "run.allow_changes": ["data.seq_len", "train"], "train.epochs": 1})
    assert read_metric(job, "tokens")[-1] == 282


def test_stored_config_is_compared_without_checkpoints(job):
    shutil.rmtree(job.run / "checkpoints")
    assert "optimizer.lr" in job.expect_error({"optimizer.lr": 0.02})
    job.train({"train.steps": 2})
    assert read_metric(job, "step") == [1, 2]
    assert len(list(job.run.glob("metrics*.jsonl"))) == 2


def test_epoch_run_resumes_and_ends_with_data(tmp_path):
    epochs = {"train.epochs": 2, "train.rows": 3}
    job = Job(tmp_path, epochs)
    job.train({"run.stop_at": 2})
    job.train()
    assert read_metric(job, "loss") == read_metric(train_uninterrupted(tmp_path, epochs), "loss")
    assert sum(read_metric(job, "targets")) == 2 * 282
    assert read_metric(job, "lr")[-1] == pytest.approx(0.001)
    before = snapshot_directory(job.run)
    job.train()
    assert "train.epochs" in job.expect_error({"train.epochs": 3})
    assert snapshot_directory(job.run) == before


@pytest.mark.parametrize("change", [{"train.epochs": 2}, {"train.rows": 1}])
def test_allowed_change_recomputes_epoch_run_length(tmp_path, change):
    job = Job(tmp_path, {"train.epochs": 1})
    job.train({"run.stop_at": 2})
    job.train({**change, "run.allow_changes": list(change)})
    assert sum(read_metric(job, "targets")) == change.get("train.epochs", 1) * 282
    *_, before_last, last = read_metric(job, "lr")
    assert before_last > last == pytest.approx(0.001)
