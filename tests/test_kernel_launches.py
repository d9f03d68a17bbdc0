"""Launches and host waits per dense layer. kernels/cuda/README.md has these counts."""

from collections import Counter

import pytest
from harness import EMULATED, Job, run_longship

pytestmark = pytest.mark.emulated

SINGLE_SEQUENCE = {
    "run.device": "cuda",
    "train.precision": "bf16",
    "train.steps": 1,
    "model.head_dim": 16,
    "model.kv_heads": 4,  # on so short a row, groups of heads would be split among more blocks
    "data.document_mask": False,
    "data.packing": "split",
    "memory.recompute": "none",
    "checkpoint.save": False,
}


def count_calls(directory, settings):
    log = directory / "calls"
    Job(directory, SINGLE_SEQUENCE, EMULATED).train(settings, env={"EMULATOR_CALL_LOG": str(log)})
    return Counter(line.split()[0] for line in log.read_text().splitlines())


@pytest.mark.parametrize(
    ("deterministic", "head_dim", "launches"), [(True, 16, 30), (False, 16, 37), (True, 64, 29)]
)
def test_layer_has_expected_launch_count_and_no_host_wait(
    tmp_path, deterministic, head_dim, launches
):
    """A second layer and a second micro-batch, less what each of those adds alone."""
    if not deterministic and "not built in" in run_longship("--version", program=EMULATED).stdout:
        pytest.skip("this build has no cuDNN")
    counts = {
        (layers, rows): count_calls(
            tmp_path / f"{layers}-{rows}",
            {
                "model.layers": layers,
                "train.rows": rows,
                "run.deterministic": deterministic,
                "model.head_dim": head_dim,
            },
        )
        for layers in (1, 2)
        for rows in (1, 2)
    }
    for kind, expected in {"launch": launches, "wait": 0}.items():
        assert counts[1, 1][kind] > 0
        per_micro_batch = [counts[layers, 2][kind] - counts[layers, 1][kind] for layers in (1, 2)]
        assert per_micro_batch[1] - per_micro_batch[0] == expected, kind
    assert counts[1, 2]["wait"] == counts[1, 1]["wait"]
