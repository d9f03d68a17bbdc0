"""No validation document is trained on, whatever happens to the files."""

import random
import shutil

import h5py
import numpy as np
import pytest
from corpora import write_shards
from harness import Job, run_longship, write_tokens
from preparing import PYTHON
from stored import read_metrics
from traceable import (
    get_inputs,
    make_documents,
    make_job,
    read_trained_inputs,
    write_documents,
)

ONE_EPOCH = {"train.epochs": 1, "train.rows": 4}


def write_corpus(directory, documents):
    """Writes one file for each document, and returns the documents by path."""
    return {
        write_documents(directory / f"m{index:02}.h5", [document]): document
        for index, document in enumerate(documents)
    }


def count_validation_targets(job):
    return job.evaluate()["targets"]


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", make_documents(range(5, 25)))


@pytest.fixture
def trained(tmp_path, corpus):
    settings = {"data.train": tmp_path / "corpus", "data.valid_fraction": 0.3, **ONE_EPOCH}
    job = make_job(tmp_path / "first", settings)
    job.train()
    return job


def apply_random_change(generator, corpus, unused_documents):
    path = generator.choice(sorted(corpus))
    new_path = path.with_name(f"{generator.choice('amz')}{generator.getrandbits(32)}.h5")
    operation = generator.choice(["add", "copy", "rename", "remove"])
    if operation == "add":
        corpus[new_path] = unused_documents.pop()
        write_documents(new_path, [corpus[new_path]])
    elif operation == "copy":
        corpus[shutil.copy(path, new_path)] = corpus[path]
    elif operation == "rename":
        corpus[path.rename(new_path)] = corpus.pop(path)
    else:
        path.unlink()
        del corpus[path]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_file_changes_never_validate_on_trained_document(tmp_path, seed):
    generator = random.Random(seed)
    documents = make_documents(generator.sample(range(3, 45), 36))
    corpus = write_corpus(tmp_path / "corpus", documents[:16])
    unused_documents = documents[16:]
    settings = {"data.train": tmp_path / "corpus", "data.valid_fraction": 0.3, **ONE_EPOCH}
    settings["run.allow_changes"] = ["data.train", "train.epochs"]
    job = make_job(tmp_path / "stage-0", settings)
    trained_inputs, held_out_inputs = set(), set()
    for round_index in range(1, 7):
        job.train()
        trained_inputs |= read_trained_inputs(job)
        held_out = [document for document in corpus.values() if document[0] not in trained_inputs]
        held_out_inputs |= get_inputs(held_out)
        assert held_out
        assert not held_out_inputs & trained_inputs
        expected_targets = sum(len(document) - 1 for document in held_out)
        assert count_validation_targets(job) == expected_targets

        for _ in range(3):
            apply_random_change(generator, corpus, unused_documents)
        if generator.random() < 0.5:
            job.settings["train.epochs"] += 1
        else:
            job = make_job(tmp_path / f"stage-{round_index}", {**settings, "model.from": job.run})


def test_adding_file_keeps_split_in_new_run(tmp_path, corpus, trained):
    (added,) = make_documents([9], first_id=600)
    write_documents(tmp_path / "corpus" / "a.h5", [added])
    other = make_job(tmp_path / "other", trained.settings)
    other.train()
    assert read_trained_inputs(other) - get_inputs([added]) == read_trained_inputs(trained)


def test_eval_after_adding_file_uses_same_documents(tmp_path, trained):
    """The new file sorts first, and its hash is on the training side."""
    before = trained.evaluate()
    write_documents(tmp_path / "corpus" / "a.h5", make_documents([10], first_id=600))
    assert trained.evaluate() == before


@pytest.mark.parametrize("command", ["eval", "stage", "resume"])
def test_larger_fraction_is_rejected_unless_overlaps_are_dropped(tmp_path, trained, command):
    expected_targets = count_validation_targets(trained)
    settings = {"data.valid_fraction": 0.7}
    job = trained
    if command == "stage":
        job = make_job(tmp_path / "second", {**trained.settings, "model.from": trained.run})
    elif command == "resume":
        settings |= {"train.epochs": 2, "run.allow_changes": ["data", "train"]}
    arguments = job.make_arguments(settings, "eval" if command == "eval" else "train")
    assert "was trained on" in run_longship(*arguments, status=2).stderr
    run_longship(*arguments, "data.valid_overlap=drop")
    assert job.evaluate({**settings, "data.valid_overlap": "drop"})["targets"] == expected_targets


def test_third_phase_rejects_validation_on_first_phase_data(tmp_path, corpus):
    first = make_job(tmp_path / "first", {"data.train": tmp_path / "corpus"})
    first.train()
    other = write_documents(tmp_path / "other.h5", make_documents([30, 40], first_id=600))
    second = make_job(tmp_path / "second", {"data.train": other, "model.from": first.run})
    second.train()
    shutil.rmtree(first.run)
    copy = shutil.copy(min(corpus), tmp_path / "copy.h5")
    settings = {"data.train": other, "data.valid": copy, "model.from": second.run}
    message = make_job(tmp_path / "third", settings).expect_error()
    assert "was trained on 1 of the documents" in message
    assert "copy.h5" in message
    assert second.evaluate({"data.valid": copy, "data.valid_overlap": "keep"})["targets"] == 4


@pytest.mark.parametrize("ranks", [1, 3])
def test_duplicate_documents_share_one_split(tmp_path, corpus, trained, ranks):
    expected_targets = 2 * count_validation_targets(trained)
    write_documents(tmp_path / "corpus" / "copies.h5", [*corpus.values()])
    job = make_job(tmp_path / "copies", {**trained.settings, "train.rows": 3})
    job.train(ranks=ranks)
    assert read_trained_inputs(job) == read_trained_inputs(trained)
    assert count_validation_targets(job) == expected_targets


def test_split_matches_prepare(tmp_path):
    texts = tmp_path / "texts"
    texts.mkdir()
    for index in range(30):
        (texts / f"{index}.txt").write_text("text " * index + ".")
    output = tmp_path / "corpus.h5"
    flags = ["--tokenizer", "bytes", "--out", output, "--valid-fraction", 0.2]
    run_longship("prepare", texts, *flags, env=PYTHON)
    job = Job(tmp_path / "job", {"data.train": texts, "data.valid_fraction": 0.2})
    job.train()
    assert job.evaluate() == job.evaluate({"data.valid": tmp_path / "corpus.valid.h5"})


def test_small_source_keeps_one_document_per_split(tmp_path):
    for first_id in range(0, 80, 10):
        documents = make_documents([4, 6], first_id)
        path = write_documents(tmp_path / f"{first_id}.h5", documents)
        job = make_job(tmp_path / str(first_id), {"data.train": path, "data.valid_fraction": 0.5})
        job.train()
        assert {len(read_trained_inputs(job)), count_validation_targets(job)} == {3, 5}


def test_data_valid_documents_are_excluded_from_training(tmp_path, corpus):
    paths = sorted(corpus)
    copy = shutil.copy(paths[1], tmp_path / "copy.h5")
    settings = {"data.train": tmp_path / "corpus", "data.valid": [paths[0], copy], **ONE_EPOCH}
    job = make_job(tmp_path / "job", settings)
    assert "2 documents of data.train are held out" in job.train().stdout
    expected_inputs = get_inputs(corpus[path] for path in paths[2:])
    assert read_trained_inputs(job) == expected_inputs
    job.train({"data.valid": None, "train.epochs": 2, "run.allow_changes": ["train.epochs"]})
    assert read_trained_inputs(job) == expected_inputs


def test_validating_on_training_data_requires_valid_overlap(job):
    settings = {"data.valid": job.directory / "tokens.h5"}
    assert "data.valid_overlap=keep" in job.expect_error(settings)
    job.train({**settings, "data.valid_overlap": "keep"})
    assert job.read_metrics()[-1]["valid_loss"] > 0


def test_linked_file_counts_once(tmp_path, corpus):
    once = make_job(tmp_path / "once", {"data.train": tmp_path / "corpus", **ONE_EPOCH})
    once.train()
    (tmp_path / "corpus" / "symbolic.h5").symlink_to(min(corpus))
    (tmp_path / "corpus" / "with-hard-link.h5").hardlink_to(max(corpus))
    paths = [tmp_path / "corpus", tmp_path / "corpus" / "m0*", min(corpus)]
    repeated = make_job(tmp_path / "repeated", {"data.train": paths, **ONE_EPOCH})
    repeated.train()
    assert read_metrics(repeated) == read_metrics(once)


@pytest.mark.parametrize(
    ("name", "attributes"), [("held.h5", {"split": "valid"}), ("corpus.valid.h5", {})]
)
def test_prepared_validation_file_is_excluded_from_training(tmp_path, name, attributes):
    *training, validation = make_documents([20, 30, 40])
    write_documents(tmp_path / "data" / "corpus.h5", training)
    path = write_documents(tmp_path / "data" / name, [validation], **attributes)
    job = make_job(tmp_path, {"data.train": tmp_path / "data", **ONE_EPOCH})
    assert "is validation data" in job.expect_error({"data.train": path})
    job.train()
    assert read_trained_inputs(job) == get_inputs(training)
    for index, (source, expected) in enumerate([(path.parent, training), (path, [validation])]):
        settings = {"data.train": source, "data.valid_overlap": "keep", **ONE_EPOCH}
        job = make_job(tmp_path / f"keep-{index}", settings)
        job.train()
        assert read_trained_inputs(job) == get_inputs(expected)


def test_documentation_beside_shards_is_skipped(tmp_path):
    shards = write_shards(tmp_path / "shards", [50256, 1, 2, 3, 50256, 4, 5, 6, 7])
    clean = Job(tmp_path / "clean", {"data.train": shards})
    clean.train()
    for name in ("README.md", "LICENSE", "dataset_info.json", "Readme.txt"):
        (shards / name).write_text('{"description": "a dataset"}\n')
    job = Job(tmp_path / "documented", {"data.train": shards})
    job.train()
    assert read_metrics(job) == read_metrics(clean)
    assert "bytes" not in (job.run / "config.yaml").read_text()


@pytest.mark.parametrize("dataset", ["tokens", "loss_mask"])
def test_resume_rejects_length_preserving_edit(tmp_path, dataset):
    documents = np.ones((2**24 // 32 + 1, 32), "uint8")
    path = write_tokens(tmp_path / "large.h5", documents, documents, "uint8", vocab_size=67)
    job = Job(tmp_path, {"data.train": path, "train.steps": 3})
    job.train({"run.stop_at": 1})
    (cache,) = job.run.glob("documents-*.index")
    cache_time = cache.stat().st_mtime_ns
    job.train({"run.stop_at": 2})
    assert cache.stat().st_mtime_ns == cache_time
    with h5py.File(path, "r+") as file:
        file[dataset][1_000_001] = 0
    assert "large.h5 has changed" in job.expect_error()
