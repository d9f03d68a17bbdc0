"""The contents of the run directory, and the preservation of user files in it."""

import json
import os
import shutil

import pytest
import yaml
from harness import Job, make_random_documents, run_longship, write_tokens
from stored import (
    assert_same_run,
    list_saved_steps,
    read_checkpoint_state,
    read_metrics,
    snapshot_directory,
)


@pytest.mark.parametrize(
    ("settings", "expected_steps"),
    [
        ({"checkpoint.every": 2}, [6, 8, 9]),
        ({"checkpoint.every": 1, "checkpoint.keep": 1}, [9]),
        ({"checkpoint.every": 1, "checkpoint.keep": 2, "checkpoint.keep_every": 3}, [3, 6, 8, 9]),
        ({"checkpoint.every": 0}, [9]),
        ({"checkpoint.every_minutes": 1e-9}, [7, 8, 9]),
        ({"checkpoint.every_minutes": 1000}, [9]),
        ({"checkpoint.every_minutes": 0}, [9]),
        ({"checkpoint.every": 1, "checkpoint.save": False}, []),
    ],
)
def test_retention_keeps_expected_checkpoints(tmp_path, settings, expected_steps):
    job = Job(tmp_path, {"train.steps": 9, **settings})
    job.train()
    assert list_saved_steps(job) == expected_steps


def test_extending_run_keeps_its_final_checkpoint(tmp_path):
    job = Job(tmp_path, {"optimizer.schedule": "constant", "checkpoint.keep": 1})
    job.train()
    job.train({"train.steps": 5, "checkpoint.every": 1})
    assert list_saved_steps(job) == [2, 5]


def test_pruning_skips_user_files_symlinks_and_corrupt_checkpoints(tmp_path):
    job = Job(tmp_path, {"train.steps": 5, "checkpoint.every": 1, "checkpoint.keep": 4})
    job.train({"run.stop_at": 4})
    with_notes, linked, corrupt, _ = job.list_checkpoints()
    (with_notes / "notes.txt").write_text("mine")
    linked.symlink_to(linked.rename(tmp_path / "archive"))
    os.truncate(corrupt / "index.h5", 100)
    archive = snapshot_directory(tmp_path / "archive")
    warnings = job.train({"checkpoint.keep": 1}).stderr
    assert list_saved_steps(job) == [1, 2, 3, 5]
    assert f"{with_notes} is not pruned" in warnings
    assert f"{corrupt} is not pruned" in warnings
    assert snapshot_directory(tmp_path / "archive") == archive


def test_cleanup_does_not_follow_symlinks(tmp_path):
    job = Job(tmp_path)
    job.train({"run.stop_at": 1})
    user_directory = tmp_path / "mine"
    user_directory.mkdir()
    (user_directory / "index.h5").write_text("mine")
    checkpoints = job.run / "checkpoints"
    (checkpoints / ".step-00000002.partial").symlink_to(user_directory)
    (checkpoints / ".step-00000009.deleted").mkdir()
    (checkpoints / ".step-00000009.deleted" / "link").symlink_to(user_directory)
    (job.run / ".config.yaml.partial").symlink_to(user_directory / "index.h5")
    job.train()
    assert sorted(os.listdir(checkpoints)) == ["step-00000001", "step-00000002"]
    assert (user_directory / "index.h5").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.jsonl", "checkpoints/step-00000001/index.h5", "STOP"]
)
def test_train_rejects_directory_with_user_files(tmp_path, name):
    job = Job(tmp_path)
    (job.run / name).parent.mkdir(parents=True)
    (job.run / name).write_text('{"step": 1}\n')
    before = snapshot_directory(job.run)
    assert str(job.run / name.split("/")[0]) in job.expect_error()
    assert snapshot_directory(job.run) == before


@pytest.mark.parametrize("name", ["notes", "notes/run"])
def test_train_rejects_file_as_run_directory(tmp_path, name):
    (tmp_path / "notes").write_text("mine")
    assert str(tmp_path / name) in Job(tmp_path).expect_error({"run.dir": tmp_path / name})
    assert (tmp_path / "notes").read_text() == "mine"


def test_gradient_dump_does_not_overwrite_user_files(tmp_path):
    job = Job(tmp_path, {"train.steps": 3, "run.dump_gradients": True})
    job.train({"run.stop_at": 1})
    first = job.read_gradients()["model.norm.weight"]
    job.train({"run.stop_at": 2})
    assert (job.read_gradients()["model.norm.weight"] != first).any()
    (job.run / "gradients" / "plot.png").write_text("mine")
    before = snapshot_directory(job.run / "gradients")
    assert str(job.run / "gradients") in job.expect_error()
    assert snapshot_directory(job.run / "gradients") == before


def test_stored_config_resumes_run(tmp_path):
    job, uninterrupted = Job(tmp_path / "job"), Job(tmp_path / "uninterrupted")
    uninterrupted.train()
    job.train({"run.stop_at": 1})
    run_longship("train", job.run / "config.yaml", "run.stop_at=null")
    assert_same_run(job, uninterrupted)


def test_resume_needs_only_checkpoint_directory(tmp_path):
    source = Job(tmp_path)
    source.train({"checkpoint.every": 1})
    copy = tmp_path / "copy" / "checkpoints"
    shutil.copytree(source.list_checkpoints()[0], copy / "step-00000001")
    source.train({"run.dir": copy.parent})
    assert len((copy.parent / "metrics.jsonl").read_text().splitlines()) == 1
    assert read_checkpoint_state(copy / "step-00000002") == read_checkpoint_state(
        source.list_checkpoints()[1]
    )


@pytest.mark.parametrize("tail", ['{"step": 3, "lo', "\0" * 50])
def test_resume_drops_partial_metrics_line(tmp_path, tail):
    job = Job(tmp_path, {"train.steps": 4})
    job.train({"run.stop_at": 2})
    with (job.run / "metrics.jsonl").open("a") as metrics:
        metrics.write(tail)
    job.train()
    assert read_metrics(job, ["step"]) == [[1], [2], [3], [4]]


def test_restart_without_checkpoint_renames_old_metrics(tmp_path):
    job = Job(tmp_path, {"checkpoint.save": False})
    texts = []
    for _ in range(3):
        job.train()
        texts.append((job.run / "metrics.jsonl").read_text())
    assert [(job.run / f"metrics-{number}.jsonl").read_text() for number in (1, 2)] == texts[:2]
    assert len(job.read_metrics()) == 2


def test_rewind_keeps_quarantined_checkpoints(tmp_path):
    job = Job(tmp_path, {"train.steps": 3, "checkpoint.every": 1})
    job.train()
    first, last = read_metrics(job), read_checkpoint_state(job.list_checkpoints()[-1])
    for _ in range(2):
        job.train({}, "--rewind", 1)
    assert read_metrics(job) == first
    assert list_saved_steps(job) == [1, 2, 3]
    for number in (1, 2):
        quarantine_directory = job.run / "checkpoints" / f"set-aside-{number}"
        assert sorted(p.name for p in quarantine_directory.glob("step-*")) == [
            "step-00000002",
            "step-00000003",
        ]
        assert read_checkpoint_state(quarantine_directory / "step-00000003") == last


@pytest.mark.parametrize(
    ("rewind_step", "directory_name"), [(2, "set-aside-1"), (4, "set-aside-1"), (None, "damaged-1")]
)
def test_rollback_quarantines_later_metrics(tmp_path, rewind_step, directory_name):
    job = Job(tmp_path, {"train.steps": 5, "checkpoint.every": 2})
    job.train()
    original_lines = job.read_metrics()
    if rewind_step == 4:  # as after a kill: a line with no checkpoint
        shutil.rmtree(job.list_checkpoints()[-1])
    if rewind_step is None:
        (job.list_checkpoints()[-1] / "rank-00000.h5").unlink()
    job.train({}, *(["--rewind", rewind_step] if rewind_step else []))
    directory = job.run / "checkpoints" / directory_name
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == original_lines[rewind_step or 4 :]
    assert len(list(directory.glob("events.out.tfevents.*"))) == 1
    assert read_metrics(job, ["step"]) == [[1], [2], [3], [4], [5]]


def test_checkpoints_of_skipped_steps_are_pruned(tmp_path):
    settings = {"train.steps": 20, "checkpoint.every": 1, "checkpoint.keep": 1}
    job = Job(tmp_path, {**settings, "data.skip_steps": list(range(3, 13))})
    job.train({"run.stop_at": 12})
    assert list_saved_steps(job) == [1, 12]  # the first is from before the last update
    job.train()
    assert list_saved_steps(job) == [20]


def test_timed_saves_default_to_15_minutes(job):
    """Release 1.0 stored the key as null."""
    job.train({"run.stop_at": 1})
    config_path = job.run / "config.yaml"
    assert yaml.safe_load(config_path.read_text())["checkpoint"]["every_minutes"] == 15
    run_longship("train", config_path, "run.stop_at=null", "checkpoint.every_minutes=null")
    assert yaml.safe_load(config_path.read_text())["checkpoint"]["every_minutes"] == 15


def test_step_without_targets_counts_no_work(tmp_path):
    documents = make_random_documents([33] * 4)
    masks = [[0] * 33] * 2 + [[1] * 33] * 2
    tokens = write_tokens(tmp_path / "masked.h5", documents, masks, vocab_size=67)
    job = Job(tmp_path, {"data.train": tokens, "data.shuffle": False})
    job.train()
    idle, trained = job.read_metrics()
    assert (idle["targets"], idle["model_flops"], idle["tokens_per_second"]) == (0, 0, 0)
    assert not idle["utilisation"]
    assert trained["model_flops"] > 0


def test_metrics_have_expected_fields_and_floats_round_trip(tmp_path):
    lr = 0.1 / 3
    settings = {"optimizer.lr": lr, "optimizer.schedule": "constant", "data.skip_steps": [1]}
    job = Job(tmp_path, {**settings, "data.valid_fraction": 0.3, "parallel.cp": 2})
    job.train(ranks=2)
    skipped, last = job.read_metrics()
    assert (skipped["loss"], last["lr"]) == (None, lr)
    assert set(last) - set(skipped) <= {"valid_loss", "cp_imbalance", "cp_traffic"}
    assert "valid_loss" not in skipped
    assert set(last) == {
        *("step", "loss", "grad_norm", "lr", "targets", "tokens", "attended_pairs", "seconds"),
        *("tokens_per_second", "peak_bytes", "valid_loss", "cp_imbalance", "cp_traffic"),
        *("received_bytes", "model_flops", "utilisation", "time", "wait_seconds"),
    }
    assert set(last["received_bytes"]) == {"context", "shard"}
