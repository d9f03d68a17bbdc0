"""Faults injected in the product's sm_90a kernels are caught, and their layouts equal CuTe's."""

import re

import pytest
from harness import BUILD, run_longship

pytestmark = pytest.mark.emulated

# By a part of the kernel's name, a case of the kernel table that runs it.
CASES = {
    "attention_forward": "attention/causal_330/*",
    "attention_backward": "attention/causal_330/*",
    "grouped": "grouped/deep/*",
}
UNOBSERVED_LOAD = "races with a TMA load whose mbarrier phase it has not waited for"
LOAD_OVER_READ = "tma_load at .* races with a (read by a wgmma|load or store)"


def run_case(kernel, fault, reverse=0, in_check=0):
    env = {"PLANTED_FAULT": fault, "PLANTED_KERNEL": kernel, "EMULATOR_REVERSE": str(reverse)}
    env["PLANTED_IN_CHECK"] = str(in_check)
    program = BUILD / "test_kernels_with_faults"
    return run_longship("--device", "cuda", CASES[kernel], program=program, env=env, status=None)


def expect_failure(result, message):
    assert result.returncode != 0
    assert re.search(message, result.stdout + result.stderr), result.stderr


@pytest.mark.parametrize("kernel", ["attention_backward", "grouped"])
def test_kernels_pass_without_a_fault(kernel):
    result = run_case(kernel, "none")
    assert result.returncode == 0, result.stderr
    assert re.search(r"PASSED  \] [1-9]", result.stdout + result.stderr)


@pytest.mark.parametrize(
    ("kernel", "fault", "message"),
    [
        *((kernel, "missing_wait", UNOBSERVED_LOAD) for kernel in CASES),
        *((kernel, "wrong_phase", UNOBSERVED_LOAD) for kernel in CASES),
        *((kernel, "wrong_swizzle", r"ERROR: \w+ has relative error") for kernel in CASES),
        *((kernel, "early_release", LOAD_OVER_READ) for kernel in CASES),
        ("attention_backward", "missing_proxy_fence", "that no fence_async_shared has followed"),
    ],
)
def test_injected_fault_is_detected(kernel, fault, message):
    expect_failure(run_case(kernel, fault), message)


@pytest.mark.parametrize("kernel", CASES)
def test_start_up_check_reuses_a_stage_in_the_second_warpgroup(kernel):
    expect_failure(run_case(kernel, "early_release", in_check=1), LOAD_OVER_READ)


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("fault", ["unordered_dq", "unordered_dk_dv"])
def test_unordered_accumulation_changes_the_bits(fault, reverse):
    expect_failure(
        run_case("attention_backward", fault, reverse), "the second run is not bit-identical"
    )


def test_descriptors_and_fragments_equal_cute():
    program = BUILD / "compare_with_cute"
    assert program.exists(), "CuTe's headers are missing: run scripts/setup --test, then CMake"
    lines = run_longship(program=program).stdout.splitlines()
    assert {line.split("<")[0].split()[0] for line in lines} == {"emulator", "SharedTile"}
    assert all(re.search(r": 0 of [1-9]\d* differ$", line) for line in lines), lines
