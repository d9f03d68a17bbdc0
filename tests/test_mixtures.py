"""Weighted sources in data.train, and named sets in data.valid."""

import re

import numpy as np
import pytest
import yaml
from harness import Job, make_random_documents, run_longship, write_tokens
from stored import read_metric

# Each sequence is one document, so its target count identifies both the source and the document.
TARGETS = {"a": [17, 18, 19], "b": [20, 21, 22, 23, 24], "c": [25, 26, 27, 28, 29, 30, 31]}


def write_source(directory, name, **attributes):
    documents = make_random_documents([count + 1 for count in TARGETS[name]], seed=ord(name))
    return str(write_tokens(directory / f"{name}.h5", documents, vocab_size=67, **attributes))


def write_mixture(directory, **weights):
    return [
        {"path": write_source(directory, name), "weight": weight}
        for name, weight in weights.items()
    ]


def assert_no_repeat_within_epoch(target_counts):
    for counts in TARGETS.values():
        source_counts = [target_count for target_count in target_counts if target_count in counts]
        for first in range(0, len(source_counts), len(counts)):
            epoch = source_counts[first : first + len(counts)]
            assert len(set(epoch)) == len(epoch)


def assert_proportions_within_one_sequence(target_counts, **weights):
    for name, weight in weights.items():
        expected_counts = np.arange(1, len(target_counts) + 1) * weight / sum(weights.values())
        assert np.abs(np.cumsum(np.isin(target_counts, TARGETS[name])) - expected_counts).max() < 1


@pytest.mark.sanitize
def test_mixture_keeps_proportions_and_per_source_epochs(job):
    weights = {"a": 0.7, "b": 2, "c": 1}
    settings = {
        "data.train": write_mixture(job.directory, **weights),
        "train.rows": 1,
        "train.steps": 60,
    }
    assert "54.1% of the rows" in job.train(settings).stdout
    assert_proportions_within_one_sequence(read_metric(job, "targets"), **weights)
    assert_no_repeat_within_epoch(read_metric(job, "targets"))


def test_mixture_is_independent_of_mesh_and_resume(tmp_path):
    settings = {
        "data.train": write_mixture(tmp_path, a=3, b=1, c=2),
        "train.rows": 5,
        "train.steps": 6,
    }
    settings["data.valid_fraction"] = 0.3
    uninterrupted, resumed, resharded = (Job(tmp_path / name, settings) for name in ("1", "2", "3"))
    uninterrupted.train()
    resumed.train({"run.stop_at": 2})
    run_longship("train", resumed.run / "config.yaml", "run.stop_at=null")
    assert read_metric(resumed, "loss") == read_metric(uninterrupted, "loss")
    resharded.train({"run.stop_at": 3}, ranks=3)
    resharded.train({"parallel.cp": 2}, ranks=2)
    assert read_metric(resharded, "targets") == read_metric(uninterrupted, "targets")
    assert read_metric(resharded, "loss") == pytest.approx(
        read_metric(uninterrupted, "loss"), rel=1e-4
    )
    assert (
        5 * 17 <= uninterrupted.evaluate()["targets"] <= 19 + 2 * 24 + 2 * 31
    )  # 1, 2 and 2 documents


@pytest.mark.sanitize
def test_weight_change_needs_allow_changes_and_keeps_source_positions(job):
    job.settings = {"train.rows": 1, "train.steps": 40}
    job.train({"data.train": write_mixture(job.directory, a=1, c=1), "run.stop_at": 9})
    weights = {"c": 3, "b": 1, "a": 1}
    changed = {"data.train": write_mixture(job.directory, **weights)}
    assert "data.train is" in job.expect_error(changed)
    assert "1 of the 3 sources" in job.train({**changed, "run.allow_changes": "data.train"}).stderr
    assert_no_repeat_within_epoch(read_metric(job, "targets"))
    assert_proportions_within_one_sequence(read_metric(job, "targets")[9:], **weights)


def test_warm_start_carries_source_positions(tmp_path):
    settings = {"data.train": write_mixture(tmp_path, a=1, c=2), "train.rows": 1, "train.steps": 5}
    first, second = Job(tmp_path / "1", settings), Job(tmp_path / "2", settings)
    first.train()
    carry = {"model.from": first.run, "train.carry": ["data"]}
    second.train(carry)
    target_counts = read_metric(first, "targets") + read_metric(second, "targets")
    assert_no_repeat_within_epoch(target_counts)
    assert_proportions_within_one_sequence(target_counts, a=1, c=2)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("settings", "expected_pattern"),
    [
        ({"data.train": {"path": "a", "weight": 1}, "train.epochs": 1}, "set train.steps"),
        ({"data.train": [{"path": "a", "weight": 1}, "b"]}, "a weight on every source"),
        ({"data.train": ["b", {"path": "a", "weight": 1}]}, "a weight on every source"),
        ({"data.train": [{"path": "a", "weight": 0}]}, "a weight.*must be a number"),
        ({"data.train": [{"path": "a", "wieght": 1}]}, "takes `path` and `weight`"),
        ({"data.train": [{"path": "a", "weight": 1}] * 257}, "can have 256"),
        ({"data.train": {"books": "a"}}, "must be a path.*not a map"),
        ({"data.valid": {"books": []}}, '"books".*names no path'),
        ({"data.valid": {"books": "absent"}}, "data.valid.books: cannot open absent"),
    ],
)
def test_invalid_mixture_or_validation_set_is_rejected(job, settings, expected_pattern):
    assert re.search(expected_pattern, job.expect_error(settings))


def test_sources_with_different_tokenizers_are_rejected(job):
    sources = [
        {"path": write_source(job.directory, name, tokenizer=name), "weight": 1} for name in "ab"
    ]
    assert 'b.h5 has the tokenizer "b"' in job.expect_error({"data.train": sources})


@pytest.mark.sanitize
def test_named_sets_are_reported_separately_and_combined(job):
    sets = {
        "short ones": write_source(job.directory, "a"),
        "c4.en": [write_source(job.directory, "c")],
    }
    stdout = job.train({"data.valid": sets}).stdout
    assert re.search(r"valid_loss [\d.]+ \(short ones [\d.]+, c4.en [\d.]+\)", stdout)
    separate_results = {name: job.evaluate({"data.valid": path}) for name, path in sets.items()}
    last, result = job.read_metrics()[-1], job.evaluate({"data.valid": sets})
    assert last["valid_losses"] == {
        name: set_result["loss"] for name, set_result in separate_results.items()
    }
    for name, set_result in separate_results.items():
        assert result["sets"][name] == {
            key: set_result[key] for key in ("loss", "targets", "by_position")
        }
    assert result["targets"] == sum(TARGETS["a"] + TARGETS["c"])
    losses = sum(
        set_result["loss"] * set_result["targets"] for set_result in separate_results.values()
    )
    assert result["loss"] == last["valid_loss"] == pytest.approx(losses / result["targets"])
    assert (
        "\nc4.en: loss " in run_longship(*job.make_arguments({"data.valid": sets}, "eval")).stdout
    )


@pytest.mark.sanitize
def test_named_sets_merge_by_name(job):
    a, b, c = (write_source(job.directory, name) for name in "abc")
    child = job.directory / "child.yaml"
    data = {"valid": {"x": a, "y": b, "z": b}}
    child.write_text(yaml.safe_dump({"extends": "tiny.yaml", "data": data}))
    changes = [f"data.valid={{w: {c}, y: null}}", f"data.valid.z={c}", f"run.dir={job.run}"]
    run_longship("train", child, *changes)
    resolved = yaml.safe_load((job.run / "config.yaml").read_text())
    assert resolved["data"]["valid"] == {"x": [a], "w": [c], "z": [c]}
