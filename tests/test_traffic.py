"""The transport's byte counts match the analytic counts, and token layouts meet their bounds."""

from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, ROOT, Job, make_random_documents, run_longship, write_tokens

LAYERS, HEADS, KV_HEADS, HEAD_DIM = 2, 8, 4, 6
WIDTH, KV_WIDTH = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
SEQ_LEN = 48

# The segment lengths of each packed sequence.
SEQUENCES = [[48], [5, 30, 13], [1, 2, 19, 3, 23], [1] * 48]

MANUALS = [ROOT / "build/python-manual", Path("/usr/share/doc/python3/html/_sources")]


def train_on_sequences(directory, sequences, settings):
    """Returns the metrics of one step per sequence, unless `settings` overrides that."""
    job = Job(directory)
    documents = make_random_documents([length + 1 for sequence in sequences for length in sequence])
    base_settings = {
        "model.layers": LAYERS,
        "model.heads": HEADS,
        "model.kv_heads": KV_HEADS,
        "model.head_dim": HEAD_DIM,
        "data.train": write_tokens(job.directory / "rows.h5", documents, vocab_size=67),
        "data.seq_len": SEQ_LEN,
        "data.packing": "split",
        "data.shuffle": False,
        "train.rows": 1,
        "train.steps": len(sequences),
        "checkpoint.save": False,
    }
    job.train(
        base_settings | settings, ranks=settings["parallel.cp"] * settings.get("parallel.dp", 1)
    )
    return job.read_metrics()


def make_attention_mask(segment_lengths, window):
    """Returns a boolean mask of shape (query, key)."""
    document = np.repeat(np.arange(len(segment_lengths)), segment_lengths)
    distance = np.subtract.outer(np.arange(SEQ_LEN), np.arange(SEQ_LEN))
    return np.equal.outer(document, document) & (distance >= 0) & (distance < (window or SEQ_LEN))


def compute_token_ranks(layout, ranks):
    token = np.arange(SEQ_LEN)
    chunk = token * 2 * ranks // SEQ_LEN
    return {
        "contiguous": chunk // 2,
        "zigzag": np.minimum(chunk, 2 * ranks - 1 - chunk),
        "striped": token % ranks,
    }[layout]


@pytest.mark.parametrize(
    ("method", "layout", "ranks", "window"),
    [
        ("ring", "contiguous", 4, 0),
        ("ring", "zigzag", 3, 0),
        ("ring", "zigzag", 4, 5),
        ("ring", "striped", 4, 3),
        ("allgather", "contiguous", 3, 7),
        ("allgather", "zigzag", 4, 0),
    ],
)
def test_only_attended_keys_are_transferred(tmp_path, method, layout, ranks, window):
    settings = {"parallel.cp": ranks, "parallel.cp_method": method, "parallel.cp_layout": layout}
    steps = train_on_sequences(tmp_path, SEQUENCES, settings | {"model.window": window})
    is_local = np.equal.outer(np.arange(ranks), compute_token_ranks(layout, ranks))
    for segment_lengths, metrics in zip(SEQUENCES, steps, strict=True):
        pair_counts = is_local.astype(int) @ make_attention_mask(
            segment_lengths, window
        )  # (rank, key)
        fetched = (pair_counts > 0) & ~is_local
        recv_counts, send_counts = fetched.sum(axis=1), is_local @ fetched.sum(axis=0)
        # Keys are received in both passes, and gradients are received for the keys that were sent.
        max_bytes = (2 * recv_counts + send_counts).max() * 2 * KV_WIDTH * 4 * LAYERS
        assert metrics["received_bytes"].get("context", 0) == max_bytes
        assert metrics["attended_pairs"] == pair_counts.sum()
        assert metrics["cp_traffic"] == pytest.approx(recv_counts.sum() / (SEQ_LEN * (ranks - 1)))
        pairs_by_rank = pair_counts.sum(axis=1)
        assert metrics["cp_imbalance"] == pytest.approx(pairs_by_rank.max() / pairs_by_rank.mean())


@pytest.mark.parametrize("layout", ["balanced", "auto"])
def test_planned_layout_bytes_match_reported_traffic(tmp_path, layout):
    """In bf16 the query rank receives 2 x 2 bytes per key element, and the KV rank 4 for the
    gradient. So two ranks receive equal totals, in either direction of transfer."""
    settings = {"parallel.cp": 2, "parallel.cp_layout": layout, "train.precision": "bf16"}
    steps = train_on_sequences(tmp_path, SEQUENCES, settings)
    assert 0 < steps[1]["cp_traffic"] < 1
    for metrics in steps:
        expected = round(metrics["cp_traffic"] * SEQ_LEN) * 2 * KV_WIDTH * 4 * LAYERS
        assert metrics["received_bytes"].get("context", 0) == expected


def measure_pass_bytes(directory, axis, settings):
    """Returns a layer's forward and backward bytes, in bf16 on one document. Full recomputation
    repeats the forward exchange, which separates the two counts."""
    settings = settings | {"parallel.cp_layout": "striped", "train.precision": "bf16"}
    once, twice = (
        train_on_sequences(directory / mode, SEQUENCES[:1], settings | {"memory.recompute": mode})[
            0
        ]["received_bytes"][axis]
        for mode in ("none", "full")
    )
    return (twice - once) / LAYERS, (2 * once - twice) / LAYERS


@pytest.mark.parametrize("method", ["ring", "allgather"])
def test_full_key_exchange_matches_formula(tmp_path, method):
    """In the striped layout the last rank reads every remote key. No other rank reads its last key,
    so it receives no gradient for that key."""
    ranks = 3
    settings = {"parallel.cp": ranks, "parallel.cp_method": method}
    forward, backward = measure_pass_bytes(tmp_path, "context", settings)
    assert forward == 4 * SEQ_LEN * KV_WIDTH * (ranks - 1) / ranks
    assert backward == 3 * forward - (ranks - 1) * 2 * KV_WIDTH * 4


def test_ulysses_traffic_matches_formula(tmp_path):
    """The backward pass transfers the output gradient in bf16, the Q, K and V gradients in fp32,
    and one fp32 softmax delta per token and head."""
    ranks = 4
    settings = {"parallel.cp": ranks, "parallel.cp_method": "ulysses"}
    forward, backward = measure_pass_bytes(tmp_path, "ulysses", settings)
    transferred_tokens = SEQ_LEN / ranks * (ranks - 1) / ranks
    assert forward == 4 * transferred_tokens * (WIDTH + KV_WIDTH)
    assert backward == forward + transferred_tokens * (2 * (WIDTH + 2 * KV_WIDTH) + 4 * HEADS)


def test_expensive_sequences_are_balanced_across_data_parallel_ranks(tmp_path):
    """Only the single-document sequences transfer keys, and they are first in the batch."""
    settings = {"parallel.cp": 2, "parallel.cp_layout": "zigzag"}
    (one,) = train_on_sequences(tmp_path / "one", SEQUENCES[:1], settings)
    settings |= {"parallel.dp": 2, "train.rows": 4, "train.micro_rows": 2, "train.steps": 1}
    (four,) = train_on_sequences(
        tmp_path / "four", [SEQUENCES[0], SEQUENCES[0], SEQUENCES[3], SEQUENCES[3]], settings
    )
    assert four["received_bytes"]["context"] == one["received_bytes"]["context"]


def test_sliding_window_boundary_is_exact(tmp_path):
    """One layer and one target, whose query is the token before it."""
    window, length = 9, 25

    def compute_loss_with_changed_token(distance):
        (document,) = make_random_documents([length])
        if distance is not None:
            document[-2 - distance] = (document[-2 - distance] + 1) % 67
        job = Job(tmp_path / str(distance), {"model.layers": 1, "model.window": window})
        mask = [np.arange(length) == length - 1]
        data = write_tokens(job.directory / "one.h5", [document], mask, vocab_size=67)
        job.train({"data.train": data, "train.steps": 1, "model.init_std": 0.15})
        return job.read_metrics()[0]["loss"]

    unchanged = compute_loss_with_changed_token(None)
    assert compute_loss_with_changed_token(window) == unchanged
    assert abs(compute_loss_with_changed_token(window - 1) - unchanged) > 1e-4


@pytest.mark.parametrize("packing", ["fit", "split"])
@pytest.mark.parametrize("ranks", [8, 16])
def test_layouts_meet_bounds_on_python_manual(ranks, packing):
    manual = next((directory for directory in MANUALS if directory.exists()), None)
    if not manual:
        pytest.skip("needs the Python manual: scripts/setup --manual")
    table = run_longship(manual, 131072, ranks, packing, program=BUILD / "bench/layouts").stdout
    heading, *lines = (line.replace("%", "").split() for line in table.splitlines())
    statistics = {
        name: dict(zip(heading[1:], map(float, rest), strict=True)) for name, *rest, _ in lines
    }
    assert statistics["balanced"]["imbalance"] <= 1.05
    assert statistics["balanced"]["traffic"] <= 0.45
    assert statistics["auto"]["time"] <= statistics["zigzag"]["time"]
    assert statistics["auto"]["waits"] <= 20
