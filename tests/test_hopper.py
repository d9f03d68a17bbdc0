"""The Hopper kernels in a run: their choice, their start-up check and fallback, and their bits."""

import re

import pytest
from harness import EMULATED, HOPPER_FALLBACK_WARNING, Job, count_launches
from meshes import make_long_row_settings
from planning import plan_job
from stored import assert_same_run

pytestmark = pytest.mark.emulated

HOPPER = {
    "run.device": "cuda",
    "train.precision": "bf16",
    "train.steps": 1,
    "model.layers": 1,
    "model.head_dim": 64,
    "model.moe.experts": 4,
    "model.moe.ffn_dim": 24,
}
USED = "Hopper kernels (wgmma, TMA), which agree with the portable ones"
PORTABLE = "attention: our own kernel, because run.deterministic is true"


def get_kernel_lines(result):
    return re.findall(r"^ {9}((?:no Hopper|attention:|experts:).*)", result.stdout, re.MULTILINE)


def describe_unused(name, reason):
    return f"no Hopper kernels for {name}, because {reason}"


@pytest.mark.parametrize(
    ("settings", "gpu_model", "expected"),
    [
        ({}, "h100", [f"attention: {USED}", f"experts: {USED}"]),
        ({"model.head_dim": 128, "model.moe.experts": 0}, "h100", [f"attention: {USED}"]),
        ({"run.deterministic": False}, "h100", [f"attention: {USED}", f"experts: {USED}"]),
        ({}, "a100", [PORTABLE]),
        (
            {"model.head_dim": 96},
            "h100",
            [
                describe_unused("attention", "the head size is not 64 or 128"),
                PORTABLE,
                f"experts: {USED}",
            ],
        ),
        (
            {"model.moe.ffn_dim": 20},
            "h100",
            [
                f"attention: {USED}",
                describe_unused(
                    "experts",
                    "model.dim or this rank's part of model.moe.ffn_dim is not a multiple of 8",
                ),
            ],
        ),
        *(
            (
                settings,
                "h100",
                [
                    describe_unused("attention", reason),
                    PORTABLE,
                    describe_unused("experts", reason),
                ],
            )
            for settings, reason in (
                ({"run.hopper_kernels": False}, "run.hopper_kernels is false"),
                ({"train.precision": "fp32"}, "train.precision is not bf16"),
            )
        ),
    ],
)
def test_start_up_lines_name_the_kernels_that_run(tmp_path, settings, gpu_model, expected):
    log = tmp_path / "calls"
    job = Job(tmp_path, {**HOPPER, **settings}, EMULATED)
    result = job.train(env={"EMULATOR_CARD": gpu_model, "EMULATOR_CALL_LOG": str(log)})
    assert get_kernel_lines(result) == expected
    launches = count_launches(log)
    # The check launches the backward kernel once, and the GEMM three times.
    assert (launches["sm90_attention_backward_kernel"] > 1) == (f"attention: {USED}" in expected)
    assert (launches["sm90_grouped_gemm_kernel"] > 3) == (f"experts: {USED}" in expected)
    assert launches["cudnnBackendExecute"] == 0
    assert plan_job(job)["peak_bytes"] == job.read_metrics()[0]["peak_bytes"]


@pytest.mark.parametrize(
    ("fault_name", "settings", "defect"),
    [
        ("wrong_wgmma", {}, "their (output|log-sum-exp) disagrees with the portable kernel's"),
        ("wrong_reduction", {"model.moe.experts": 0}, "their dQ disagrees with the portable"),
        ("lost_load", {}, "a wait inside one of them timed out"),
        ("rejected_map", {}, "cuTensorMapEncodeTiled returned 1"),
    ],
)
def test_a_failed_check_warns_and_equals_the_portable_run(tmp_path, fault_name, settings, defect):
    faulty, portable = (Job(tmp_path / name, HOPPER | settings, EMULATED) for name in "ab")
    result = faulty.train(env={"EMULATOR_HOPPER_FLAW": fault_name})
    assert re.search(f"no Hopper kernels for attention, because {defect}", result.stdout)
    assert USED not in result.stdout
    assert re.search(f"warning: .*{HOPPER_FALLBACK_WARNING} on 1 of 1 .*{defect}", result.stderr)
    portable.train({"run.hopper_kernels": False})
    assert_same_run(faulty, portable)


def test_a_failed_check_on_one_rank_is_reported_and_fails_other_tests(tmp_path):
    program = tmp_path / "fault-on-one-rank"
    program.write_text(f"""#!/bin/sh
[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export EMULATOR_HOPPER_FLAW=wrong_reduction
exec "{EMULATED}" "$@"
""")
    program.chmod(0o755)
    job = Job(tmp_path, {**HOPPER, "parallel.cp": 2}, program)
    with pytest.raises(AssertionError, match=r"on 1 of 2 ranks.* Rank 1 found that their dQ"):
        job.train(ranks=2)
    assert len(job.read_metrics()) == 1


def test_gradients_do_not_depend_on_the_block_count_or_the_schedule(tmp_path):
    settings = HOPPER | make_long_row_settings(tmp_path) | {"run.dump_gradients": True}
    gradients = []
    for block_count, reverse in ((132, 0), (1, 0), (2, 1), (5, 0)):
        job = Job(tmp_path / str(block_count), settings, EMULATED)
        job.train(
            env={"EMULATOR_MULTIPROCESSORS": str(block_count), "EMULATOR_REVERSE": str(reverse)}
        )
        # A norm's gradient is a sum of one part for each multiprocessor.
        matrices = {
            name: tensor for name, tensor in job.read_gradients().items() if "norm" not in name
        }
        gradients.append({name: tensor.tobytes() for name, tensor in matrices.items()})
    assert any("q_proj" in name for name in gradients[0])
    assert all(other == gradients[0] for other in gradients[1:])


def test_resume_is_bit_identical_under_context_parallelism(tmp_path):
    settings = HOPPER | make_long_row_settings(tmp_path) | {"train.steps": 2, "parallel.cp": 2}
    unbroken, resumed = (Job(tmp_path / name, settings, EMULATED) for name in "ab")
    unbroken.train(ranks=2)
    resumed.train({"run.stop_at": 1}, ranks=2)
    resumed.train(ranks=2, env={"EMULATOR_REVERSE": "1"})
    assert_same_run(resumed, unbroken)
