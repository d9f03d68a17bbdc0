"""The executable on emulated GPUs: the choice of device and transport, failures, and resuming."""

import re

import numpy as np
import pytest
from comparison import BOUNDS, assert_steps_close, assert_tensors_close
from harness import EMULATED, Job
from stored import assert_same_run

pytestmark = pytest.mark.emulated

GROUPS = ("model", "optimizer/m", "optimizer/v")
NO_GPUS = {"EMULATOR_GPUS": "0"}


@pytest.fixture
def gpu_job(tmp_path):
    return Job(tmp_path / "gpu", {"run.device": "cuda", "train.steps": 1}, program=EMULATED)


def get_output_line(result, heading):
    (line,) = (line for line in result.stdout.splitlines() if line.startswith(heading))
    return line


def get_transport(result):
    return get_output_line(result, "mesh").split()[-1].lower()


def set_variable_per_rank(job, *values, variable="CUDA_VISIBLE_DEVICES"):
    """Starts the program as Slurm would, with its own value of `variable` for each rank."""
    job.program = job.directory / "task"
    job.program.write_text(
        f"#!/bin/bash\nvalues=({' '.join(map(repr, values))})\n"
        f'{variable}=${{values[OMPI_COMM_WORLD_RANK]}} exec "{EMULATED}" "$@"\n'
    )
    job.program.chmod(0o755)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"EMULATOR_GPUS": "4"}, "cuda:0, Emulated H100 .* because .*local rank 0 .* 4 usable"),
        ({"CUDA_VISIBLE_DEVICES": "3"}, "cuda:0, .* because it is the only usable GPU"),
        (NO_GPUS, "(?i)cpu.* because no GPU was found"),
        ({"CUDA_VISIBLE_DEVICES": ""}, '(?i)cpu.* because CUDA_VISIBLE_DEVICES="" leaves no GPU'),
        ({"EMULATOR_CARD": "t4"}, r"(?i)cpu.* because .*T4 has compute capability 7\.5"),
    ],
)
def test_auto_reports_selected_device_and_reason(gpu_job, env, expected):
    assert re.search(
        expected, get_output_line(gpu_job.train({"run.device": "auto"}, env=env), "device")
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_without_an_emulated_gpu_is_an_input_error(gpu_job, ranks):
    assert "run.device is cuda, but no GPU was found" in gpu_job.expect_error(
        env=NO_GPUS, ranks=ranks
    )


def test_the_real_executable_without_a_gpu_rejects_cuda_and_trains_under_auto(job):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    message = job.expect_error({"run.device": "cuda"}, env=hidden)
    reason = re.search("run.device is cuda, but (.+); set it to cpu or auto", message)[1]
    assert reason in get_output_line(job.train({"run.device": "auto"}, env=hidden), "device")


@pytest.mark.parametrize("env", [{"EMULATOR_GPUS": "2"}, {"CUDA_VISIBLE_DEVICES": "5,2"}])
def test_local_ranks_select_different_gpus(gpu_job, env):
    assert get_transport(gpu_job.train(ranks=2, env=env)) == "nccl"


def test_ranks_with_one_visible_gpu_each_select_it(gpu_job):
    set_variable_per_rank(gpu_job, "3", "1")
    result = gpu_job.train(ranks=2)
    assert "the only usable GPU" in get_output_line(result, "device")
    assert get_transport(result) == "nccl"


def test_one_gpu_under_two_ordinals_is_detected_as_shared(gpu_job):
    set_variable_per_rank(gpu_job, "0,1", "1,0")
    assert "ranks share a GPU" in gpu_job.expect_error({"parallel.transport": "nccl"}, ranks=2)


def test_nccl_accepts_a_shared_gpu_only_with_distinct_host_ids(gpu_job):
    settings, one_gpu = {"parallel.transport": "nccl"}, {"EMULATOR_GPUS": "1"}
    set_variable_per_rank(gpu_job, "a", "a", variable="NCCL_HOSTID")
    assert "ranks share a GPU" in gpu_job.expect_error(settings, ranks=2, env=one_gpu)
    set_variable_per_rank(gpu_job, "a", "b", variable="NCCL_HOSTID")
    assert get_transport(gpu_job.train(settings, ranks=2, env=one_gpu)) == "nccl"


def test_single_rank_without_gpu_is_an_input_error(gpu_job):
    set_variable_per_rank(gpu_job, "0", "")
    assert "other ranks found a GPU, but rank 1" in gpu_job.expect_error(
        {"run.device": "auto"}, ranks=2
    )


@pytest.mark.parametrize("env", [{"EMULATOR_GPUS": "1"}, {"CUDA_VISIBLE_DEVICES": "2"}])
def test_shared_gpu_selects_mpi_and_rejects_nccl(gpu_job, env):
    message = gpu_job.expect_error({"parallel.transport": "nccl"}, ranks=2, env=env)
    assert "parallel.transport is nccl" in message and "ranks share a GPU" in message
    result = gpu_job.train(ranks=2, env=env)
    assert get_transport(result) == "mpi"
    assert "ranks share a GPU" in result.stderr


def test_out_of_memory_reports_required_bytes_and_config_keys(gpu_job):
    reserved_mib = 256
    message = gpu_job.expect_error(env={"EMULATOR_MEMORY_MIB": str(reserved_mib + 16)})
    assert "16.0 MiB free" in message
    for key in ("parallel.tp", "parallel.cp", "train.micro_rows", "data.seq_len"):
        assert key in message
    required_bytes = int(re.search(r"out of memory.*\((\d+) bytes\)", message)[1])
    gpu_job.train(env={"EMULATOR_MEMORY_MIB": str(reserved_mib - (-required_bytes // 2**20))})
    assert gpu_job.read_metrics()[0]["peak_bytes"] == required_bytes


def test_save_without_pinned_memory_warns_and_is_identical(tmp_path):
    settings = {"run.device": "cuda", "checkpoint.every": 1}
    pinned, pageable = (Job(tmp_path / name, settings, EMULATED) for name in ("pinned", "pageable"))
    pinned.train()
    errors = pageable.train(env={"EMULATOR_PINNED_KIB": "100"}).stderr
    assert re.search("warning: .*cannot pin", errors), errors
    assert_same_run(pageable, pinned)


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("EMULATOR_NCCL_ERROR_AT", r"rank 1.* NCCL failed on the \w+ axis, during .*network error"),
        ("EMULATOR_NCCL_STALL_AT", r"rank 1.* 3 s \(run.timeout\); waiting for an? .* axis"),
    ],
)
def test_a_failure_inside_nccl_ends_the_job(gpu_job, variable, expected):
    """NCCL itself would wait for longer than the harness does."""
    env = {variable: "6", "EMULATOR_NCCL_TIMEOUT": "1000"}
    result = gpu_job.train({"run.timeout": 3}, ranks=2, env=env, status=1, timeout=60)
    assert re.search(expected, result.stderr), result.stderr
    assert not gpu_job.list_checkpoints()


def test_a_cuda_call_that_blocks_the_watchdog_ends_the_job(gpu_job):
    env = {"EMULATOR_QUERY_BLOCKS_AT": "1"}
    result = gpu_job.train({"run.timeout": 3}, ranks=2, env=env, status=1, timeout=60)
    assert "no progress for 3 s (run.timeout)" in result.stderr


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model.head_dim": 8}, None),
        ({"model.head_dim": 10, "train.precision": "fp32"}, None),
        ({"model.head_dim": 10}, "bf16 attention with head size 10"),
        ({"model.moe.experts": 4, "model.moe.ffn_dim": 16}, None),
        ({"model.moe.experts": 4, "model.moe.ffn_dim": 19}, "the experts' bf16 GEMMs"),
    ],
)
def test_bf16_without_tensor_cores_is_reported_once(gpu_job, settings, expected):
    errors = gpu_job.train({"train.precision": "bf16", **settings}).stderr
    warnings = re.findall("warning: (.*) takes? a much slower kernel: tensor cores", errors)
    assert warnings == ([expected] if expected else [])


def read_state(job):
    return {group: job.read_tensors(group) for group in GROUPS}


def read_losses(job):
    return [line["loss"] for line in job.read_metrics()]


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", 1), ("bf16", 1), ("bf16", 2)])
def test_resume_on_cuda_is_bit_identical(tmp_path, precision, ranks):
    """Whatever the order in which the GPU runs its blocks and streams."""
    settings = {
        "run.device": "cuda",
        "train.steps": 4,
        "train.precision": precision,
        "parallel.cp": ranks,
    }
    uninterrupted, resumed = (
        Job(tmp_path / name, settings, EMULATED) for name in ("uninterrupted", "resumed")
    )
    uninterrupted.train(ranks=ranks)
    resumed.train({"run.stop_at": 2}, ranks=ranks)
    result = resumed.train(ranks=ranks, env={"EMULATOR_REVERSE": "1", "EMULATOR_LAST_STREAM": "1"})
    assert "resuming after step 2" in result.stdout
    assert read_losses(resumed) == read_losses(uninterrupted)
    np.testing.assert_equal(read_state(resumed), read_state(uninterrupted))


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_resumes_on_the_other_device(tmp_path, first, second):
    settings = {"train.steps": 4, "optimizer.eps": 0.01}  # a large epsilon keeps updates smooth
    uninterrupted, moved = (
        Job(tmp_path / "uninterrupted", settings),
        Job(tmp_path / "moved", settings, EMULATED),
    )
    uninterrupted.train()
    moved.train({"run.device": first, "run.stop_at": 2})
    result = moved.train({"run.device": second})
    assert "resuming after step 2" in result.stdout
    assert ("cuda:0" in get_output_line(result, "device")) == (second == "cuda")
    assert_steps_close(moved.read_metrics(), uninterrupted.read_metrics(), BOUNDS["fp32"])
    for group in GROUPS:
        assert_tensors_close(
            moved.read_tensors(group), uninterrupted.read_tensors(group), BOUNDS["fp32"]
        )
