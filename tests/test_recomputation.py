"""Recomputation and offloading reduce peak memory, with bit-identical results."""

import pytest
from comparison import EXPERIMENT, assert_steps_close, assert_tensors_close, count_ranks
from harness import EMULATED, LONGSHIP, Job

MODEL = {
    "model.layers": 5,
    "model.qk_norm": True,
    "model.qkv_bias": True,
    "model.moe.experts": 4,
    "model.moe.shared": 1,
    "model.moe.dense_layers": 1,
}
MEMORY_SETTINGS = [
    {"memory.recompute": "keep_attention"},
    {"memory.recompute": "full"},
    {"memory.offload": True},
    {"memory.recompute": "full", "memory.offload": True},
]
MESH = {"parallel.cp": 2, "parallel.pp": 2, "parallel.ep": 2, "train.precision": "bf16"}


def train_job(directory, settings, program=LONGSHIP):
    job = Job(directory, {**EXPERIMENT, **MODEL, **settings}, program)
    job.train(ranks=count_ranks(settings))
    return job


@pytest.mark.parametrize(
    ("program", "mesh"),
    [
        pytest.param(LONGSHIP, {}, marks=pytest.mark.sanitize),
        (LONGSHIP, MESH),
        (LONGSHIP, {"parallel.tp": 2, "parallel.cp": 2, "parallel.cp_method": "ulysses"}),
        pytest.param(EMULATED, {"run.device": "cuda", "train.rows": 2}, marks=pytest.mark.emulated),
    ],
)
def test_recomputation_and_offload_are_bit_identical(tmp_path, program, mesh):
    baseline = train_job(tmp_path / "plain", mesh, program)
    for index, memory_settings in enumerate(MEMORY_SETTINGS):
        job = train_job(tmp_path / str(index), {**mesh, **memory_settings}, program)
        assert_steps_close(job.read_metrics(), baseline.read_metrics(), 0)
        assert_tensors_close(job.read_gradients(), baseline.read_gradients(), 0)


def test_recomputation_and_offload_reduce_peak_memory(tmp_path):
    def measure_peak_bytes(name, memory_settings):
        job = train_job(tmp_path / name, {"data.seq_len": 512, "train.rows": 1, **memory_settings})
        return job.read_metrics()[0]["peak_bytes"]

    baseline = measure_peak_bytes("plain", {})
    keep_attention, full, offload, both = (
        measure_peak_bytes(str(i), settings) for i, settings in enumerate(MEMORY_SETTINGS)
    )
    assert baseline > keep_attention > full > both
    assert baseline > offload


@pytest.mark.parametrize(("method", "axis"), [("ring", "context"), ("ulysses", "ulysses")])
def test_keep_attention_does_not_repeat_exchange(tmp_path, method, axis):
    def measure_received_bytes(recompute):
        settings = {"parallel.cp": 2, "parallel.cp_method": method, "memory.recompute": recompute}
        return train_job(tmp_path / recompute, settings).read_metrics()[0]["received_bytes"][axis]

    assert (
        measure_received_bytes("none")
        == measure_received_bytes("keep_attention")
        < measure_received_bytes("full")
    )


def test_train_rejects_offload_exceeding_host_memory(job):
    oversized_settings = {"model.layers": 4096, "data.seq_len": 1 << 22, "memory.offload": True}
    assert "out of host memory: memory.offload needs" in job.expect_error(oversized_settings)
