"""No target of a masked document is used without all of its context."""

import numpy as np
import pytest
from harness import expect_input_error
from stored import read_metric, read_metrics
from traceable import get_inputs, make_documents, make_job, read_trained_inputs, write_documents

# (tokens, prompt tokens): two that fit a row of 32, two that do not, and a long plain text.
SHAPES = [(20, 8), (33, 30), (50, 10), (70, 60), (90, 0)]
DOCUMENTS = make_documents([length for length, _ in SHAPES])
MASKS = [np.arange(length) >= prompt_length for length, prompt_length in SHAPES]


@pytest.fixture
def chat_job(tmp_path):
    path = write_documents(tmp_path / "chat.h5", DOCUMENTS, MASKS)
    return make_job(tmp_path, {"data.train": path, "train.epochs": 1})


@pytest.mark.parametrize("ranks", [1, 2])
def test_overlong_document_is_rejected_by_default(chat_job, ranks):
    message = chat_job.expect_error(ranks=ranks)
    assert "2 masked documents longer than data.seq_len (32)" in message
    assert "the longest has 70 tokens" in message
    assert "data.overlong" in message
    chat_job.train({"data.seq_len": 69})


@pytest.mark.parametrize("packing", ["fit", "split"])
@pytest.mark.parametrize(
    ("policy", "kept_length", "summary"),
    [("drop", 0, "0 truncated and 2 dropped"), ("truncate", 33, "1 truncated and 1 dropped")],
)
def test_policy_equals_training_on_shortened_documents(
    tmp_path, chat_job, packing, policy, kept_length, summary
):
    assert summary in chat_job.train({"data.overlong": policy, "data.packing": packing}).stdout
    lengths = [20, 33, kept_length, 0, 90]
    documents = [document[:length] for document, length in zip(DOCUMENTS, lengths, strict=True)]
    masks = [mask[:length] for mask, length in zip(MASKS, lengths, strict=True)]
    path = write_documents(tmp_path / "short.h5", documents, masks)
    expected = make_job(tmp_path / "short", {"data.train": path, "train.epochs": 1})
    expected.train()
    assert read_metrics(chat_job) == read_metrics(expected)
    assert read_trained_inputs(chat_job) == get_inputs(documents)


def test_eval_never_scores_answer_without_prompt(tmp_path):
    other = write_documents(tmp_path / "other.h5", make_documents([40], first_id=600))
    job = make_job(tmp_path, {"data.train": other})
    job.train()
    path = write_documents(tmp_path / "chat.h5", DOCUMENTS[:4], MASKS[:4])
    assert "data.overlong" in expect_input_error(*job.make_arguments({"data.valid": path}, "eval"))
    short_documents_path = write_documents(tmp_path / "whole.h5", DOCUMENTS[:2], MASKS[:2])
    dropped = job.evaluate({"data.valid": path, "data.overlong": "drop"})
    assert dropped == job.evaluate({"data.valid": short_documents_path})
    assert job.evaluate({"data.valid": path, "data.overlong": "truncate"})["targets"] == 12 + 3 + 23


def test_dropping_every_document_is_rejected(tmp_path):
    path = write_documents(tmp_path / "chat.h5", DOCUMENTS[2:4], MASKS[2:4])
    job = make_job(tmp_path, {"data.train": path, "data.overlong": "drop"})
    assert "data.overlong has dropped 2 documents" in job.expect_error()


def test_resume_rejects_changed_policy(chat_job):
    chat_job.train({"data.overlong": "drop", "run.stop_at": 1})
    assert "data.overlong" in chat_job.expect_error({"data.overlong": "truncate"})


def test_longer_phase_uses_dropped_documents_but_not_truncated_tails(tmp_path):
    path = write_documents(tmp_path / "chat.h5", DOCUMENTS[2:], MASKS[2:])
    settings = {"data.train": path, "data.shuffle": False, "train.rows": 1}
    first = make_job(tmp_path / "first", settings)
    first.train({"data.overlong": "truncate", "train.steps": 1})
    assert read_trained_inputs(first) == get_inputs([DOCUMENTS[2][:33]])
    settings |= {"model.from": first.run, "train.carry": ["data"], "data.seq_len": 100}
    second = make_job(tmp_path / "second", {**settings, "train.epochs": 1})
    second.train()
    assert read_trained_inputs(second) == get_inputs(DOCUMENTS[3:])
    assert read_metric(second, "targets") == [10, 89]
