"""Documents in which every id occurs once, so that a checkpoint shows which were trained on."""

from itertools import pairwise

import numpy as np
from harness import Job, write_tokens

VOCAB_SIZE = 1200
SETTINGS = {
    "model.layers": 1,
    "model.dim": 8,
    "model.heads": 2,
    "model.ffn_dim": 8,
    "model.vocab": VOCAB_SIZE,
    "optimizer.lr": 1e-3,
    "optimizer.schedule": "constant",
}


def make_documents(lengths, first_id=0):
    bounds = first_id + np.cumsum([0, *lengths])
    assert bounds[-1] <= VOCAB_SIZE
    return [np.arange(first, end) for first, end in pairwise(bounds)]


def write_documents(path, documents, loss_mask=None, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_tokens(path, documents, loss_mask, vocab_size=VOCAB_SIZE, **attributes)


def make_job(directory, settings):
    return Job(directory, {**SETTINGS, **settings})


def get_inputs(documents):
    return {int(token) for document in documents for token in document[:-1]}


def read_trained_inputs(job):
    """The ids whose embedding has had a gradient since the optimizer's state was created."""
    second_moment = job.read_tensors("optimizer/v")["model.embed_tokens.weight"]
    return set(np.flatnonzero(second_moment.any(axis=1)).tolist())
