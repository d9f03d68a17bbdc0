"""A training phase that carries `data` continues each source, and repeats or skips no pair."""

import random

import pytest
from stored import assert_same_run
from traceable import get_inputs, make_documents, make_job, read_trained_inputs, write_documents

DOCUMENTS = make_documents([90, 7, 33, 150, 2, 1, 64, 18, 41, 12, 77, 25])


def run_phase(directory, settings, previous=None, ranks=1):
    """Returns the job and the inputs that it trained on, after checking that they are unique."""
    carry = {"model.from": previous.run, "train.carry": ["data"]} if previous else {}
    job = make_job(directory, {**settings, **carry})
    job.train(ranks=ranks)
    inputs = read_trained_inputs(job)
    assert len(inputs) == job.read_metrics()[-1]["tokens"]
    return job, inputs


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]
)
def test_phases_with_new_layouts_train_each_pair_once(tmp_path, seed):
    generator = random.Random(seed)
    path = write_documents(tmp_path / "corpus.h5", DOCUMENTS)
    job, seen = None, set()
    for index, length in enumerate([{"train.steps": 2}] * 3 + [{"train.epochs": 1}]):
        layout = {
            "data.seq_len": generator.randrange(5, 40),
            "data.packing": generator.choice(["fit", "split"]),
            "data.shuffle": generator.random() < 0.7,
            "train.seed": generator.randrange(9),
        }
        settings = {"data.train": path, **layout, **length}
        job, inputs = run_phase(tmp_path / str(index), settings, job, ranks=1 + (index == 2))
        assert not inputs & seen
        seen |= inputs
    assert seen == get_inputs(DOCUMENTS)


def test_new_weights_order_and_sources_continue_each_source(tmp_path):
    groups = [make_documents([17] * 14, first_id) for first_id in (0, 300, 600)]
    a, b, c = (write_documents(tmp_path / f"{i}.h5", group) for i, group in enumerate(groups))

    def make_settings(weights, seq_len):
        sources = [{"path": path, "weight": weight} for path, weight in weights.items()]
        return {"data.train": sources, "data.seq_len": seq_len, "train.steps": 4}

    first, first_inputs = run_phase(tmp_path / "first", make_settings({a: 3, b: 1}, 16))
    second, second_inputs = run_phase(tmp_path / "second", make_settings({b: 3, a: 1}, 16), first)
    _, third_inputs = run_phase(tmp_path / "third", make_settings({c: 2, a: 1, b: 1}, 32), second)
    assert not first_inputs & second_inputs
    assert not (first_inputs | second_inputs) & third_inputs
    assert [len(second_inputs & get_inputs(group)) for group in groups] == [32, 96, 0]
    assert [len(third_inputs & get_inputs(group)) for group in groups] == [64, 64, 128]


def test_source_continues_with_added_files_but_not_removed_files(tmp_path):
    directory = tmp_path / "corpus"
    write_documents(directory / "b.h5", DOCUMENTS[:4])
    removed_path = write_documents(directory / "d.h5", DOCUMENTS[4:8])
    first, first_inputs = run_phase(tmp_path / "first", {"data.train": directory})
    write_documents(directory / "a.h5", DOCUMENTS[8:10])
    write_documents(directory / "c.h5", DOCUMENTS[10:])
    settings = {"data.train": directory, "train.epochs": 1}
    second, inputs = run_phase(tmp_path / "second", settings, first)
    assert inputs == get_inputs(DOCUMENTS) - first_inputs
    removed_path.unlink()
    assert "d.h5 is missing" in make_job(tmp_path / "third", second.settings).expect_error()


def test_continued_epoch_resumes_bit_identically(tmp_path):
    path = write_documents(tmp_path / "corpus.h5", DOCUMENTS)
    first, _ = run_phase(tmp_path / "first", {"data.train": path, "train.steps": 3})
    settings = {"data.train": path, "model.from": first.run, "train.carry": ["data"]}
    settings |= {"data.seq_len": 50, "train.steps": 8}
    uninterrupted, resumed = (
        make_job(tmp_path / name, settings) for name in ("unbroken", "resumed")
    )
    uninterrupted.train()
    for stop_at in (1, 2, 6, None):
        resumed.train({"run.stop_at": stop_at})
    assert_same_run(resumed, uninterrupted)
