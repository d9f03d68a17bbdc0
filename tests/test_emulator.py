"""The emulator catches each injected fault, and passes the same code without it."""

import re
from collections import Counter

import pytest
from harness import BUILD, ROOT, run_longship

FAULTS = BUILD / "injected_faults"
NCCL_FAULTS = BUILD / "injected_nccl_faults"
KERNEL_CASES = BUILD / "test_kernels_emulated"

pytestmark = pytest.mark.emulated
needs_nccl = pytest.mark.skipif(not NCCL_FAULTS.exists(), reason="built without NCCL")

WRONG = "wrong result"
ORDERS = [{"EMULATOR_REVERSE": "0"}, {"EMULATOR_REVERSE": "1"}]


def make_last_stream_env(index):
    return {"EMULATOR_LAST_STREAM": str(index)}


def run_program(*arguments, program=FAULTS, **options):
    result = run_longship(*arguments, program=program, status=None, **options)
    assert (result.returncode == 0) == ("result" in result.stdout), result.stderr
    return result.stdout + result.stderr


def assert_fault_detected(name, message, environments):
    """In one environment at least, while the program without the fault passes in all."""
    for env in environments:
        assert run_program(name, env=env) == "correct result\n"
    outcomes = [run_program(name, "injected", env=env) for env in environments]
    assert any(re.search(message, text) for text in outcomes), outcomes


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing_barrier", WRONG),
        ("missing_barrier_before_reuse", WRONG),
        ("missing_warp_barrier", WRONG),
        ("divergent_barrier", r"divergent __syncthreads at .*: thread 32 is at the kernel's end"),
        ("divergent_shuffle", r"divergent warp instruction .* thread 5 .* in divergent_shuffle"),
        ("missing_copy_wait", WRONG),
        (
            "write_past_the_end",
            r"out of bounds, at byte 256 of 256 bytes of device .* \(63, 0, 0\)",
        ),
        ("write_past_an_odd_end", "write out of bounds, at byte 28 of 28 bytes of device"),
        ("write_past_shared_memory", "out of bounds, at byte 256 of 256 bytes of shared"),
        ("uninitialised_shared_memory", WRONG),
        ("uninitialised_device_memory", WRONG),
        ("misaligned_vector", r"misaligned .*kernel_faults\.cu|kernel_faults\.cu.* misaligned"),
        ("misaligned_copy", "misaligned access of 16 bytes, to the source of a cp.async"),
        ("misaligned_operand", "rejected: a misaligned operand"),
        ("misaligned_workspace", "rejected: the workspace is too small or misaligned"),
        ("upload_source_reused", WRONG),
        ("grid_too_tall", "rejected: a grid exceeds the device limits"),
        ("block_too_large", "rejected: a block exceeds the device limits"),
        ("missing_opt_in", "rejected: more shared memory than the kernel has opted in to"),
    ],
)
def test_injected_fault_is_detected(name, message):
    assert_fault_detected(name, message, ORDERS)


RACE = r"at \S+ races with "
UNOBSERVED_LOAD = RACE + "a TMA load whose mbarrier phase it has not waited for"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing_full_wait", UNOBSERVED_LOAD + "|tma_load .* races with a read by a wgmma"),
        ("late_full_wait", UNOBSERVED_LOAD + "|tma_load .* races with a read by a wgmma"),
        ("missing_empty_wait", "gets an arrival while its phase waits only for TMA loads"),
        ("wrong_parity", UNOBSERVED_LOAD + "|tma_load .* races with a read by a wgmma"),
        ("early_release", f"tma_load {RACE}a read by a wgmma"),
        ("too_few_bytes_expected", "expects 16368 bytes, and TMA loads deliver 16384"),
        ("too_many_bytes_expected", r"deadlock: mbarrier_wait at \S+hopper_pipeline.cu:\d+"),
        ("wrong_swizzle", WRONG),
        ("misaligned_descriptor", "start address is not aligned to its swizzle pattern"),
        ("descriptor_out_of_bounds", "wgmma at .* is out of bounds"),
        ("divergent_descriptor", "operands or its group differ between threads"),
        ("warp_skips_wgmma", "wait in wgmma_wait at (.|\n)*deadlock"),
        ("lane_skips_commit", "divergent wgmma or wgmma_commit .* lanes 0 and 9"),
        ("missing_wgmma_fence", "no wgmma_fence follows the last access to its registers"),
        ("missing_wgmma_commit", f"tma_load {RACE}a read by a wgmma or TMA store that is in"),
        ("accumulator_read_in_flight", WRONG),
        ("accumulator_written_in_flight", "its accumulators were written while it was in flight"),
        ("fragment_written_in_flight", "the registers of `a` were written"),
        ("operand_written_in_flight", f"st.shared {RACE}a read by a wgmma"),
        ("missing_proxy_fence", f"tma_reduce_add {RACE}a write by thread 135 that no fence"),
        ("missing_staging_wait", f"st.shared {RACE}a read by a wgmma or TMA store"),
        ("missing_source_wait", "the block ends before the TMA store at .* has read its source"),
        ("source_written_in_flight", f"st.shared {RACE}a read by .* TMA store that is in flight"),
        ("missing_arrival", r"deadlock: mbarrier_wait at \S+hopper_waits.cu:\d+ never returns"),
        ("unobserved_phase", "gets an arrival before any wait for its previous phase"),
        ("unpublished_mbarrier", "is not initialised|by another warp, with no barrier since"),
        ("overwritten_mbarrier", "is not initialised, or has been overwritten"),
        ("register_pool_exhausted", "deadlock: increase_registers at"),
        ("odd_register_count", "setmaxnreg to 28 .* not a multiple of 8"),
        ("increase_to_fewer_registers", "setmaxnreg to 160 .* an increase to fewer registers"),
        ("warp_skips_setmaxnreg", "divergent setmaxnreg: warp 4 executed 1, and warp 6 executed 0"),
        ("unsynchronized_setmaxnreg", "has not synchronised since its previous one"),
        ("timeout_with_flag", "^flag 1\ncorrect result\n$"),
        ("missing_counter_wait", WRONG),
        ("early_counter_increment", WRONG),
        ("misaligned_tensor", "rejected: .* globalAddress is not a multiple of 16"),
        ("empty_tensor", "rejected: .* globalDim is outside"),
        ("misaligned_stride", "rejected: .* globalStrides are not multiples of 16"),
        ("box_too_tall", "rejected: .* boxDim is outside 1 to 256"),
        ("box_of_partial_chunks", "rejected: .* is not a multiple of 16 bytes"),
        ("box_wider_than_swizzle", "rejected: .* exceeds the swizzle's span"),
        ("tensor_past_allocation", "a TMA box out of bounds"),
        ("map_not_encoded", "the tensor map is not encoded"),
        ("misaligned_box_address", "the shared address is not a multiple of 128"),
        ("box_off_swizzle_pattern", WRONG),
        ("box_past_shared_memory", "tma_load at .* is out of bounds"),
        ("misaligned_box_start", "start.x is not a multiple of 16 bytes"),
        ("negative_store_start", "a start coordinate is negative"),
        ("load_in_flight_at_exit", "the block ends with TMA loads in flight"),
        ("load_over_unordered_read", f"tma_load {RACE}a load or store by warp 1"),
        ("stmatrix_not_transposed", WRONG),
    ],
)
def test_hopper_fault_is_detected_in_both_orders(name, message):
    for env in ORDERS:
        assert_fault_detected(name, message, [env])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        *((env, "^correct result\n$") for env in ORDERS),
        ({"EMULATOR_HOPPER_FLAW": "wrong_wgmma"}, WRONG),
        ({"EMULATOR_HOPPER_FLAW": "wrong_reduction"}, WRONG),
        ({"EMULATOR_HOPPER_FLAW": "lost_load"}, "deadlock: mbarrier_wait"),
        ({"EMULATOR_HOPPER_FLAW": "other"}, "README.md does not list"),
        ({"EMULATOR_CARD": "a100"}, "rejected: a tensor map needs compute capability 9.0"),
    ],
)
def test_wgmma_is_exact_in_every_layout_without_injected_fault(env, message):
    assert re.search(message, run_program("wgmma_layouts", env=env))


@pytest.mark.parametrize(
    "name", ["missing_arrival", "odd_register_count", "stmatrix_not_transposed"]
)
@pytest.mark.parametrize("gpu_model", ["a100", "l40"])
def test_hopper_instruction_fails_on_older_gpu(name, gpu_model):
    assert "an sm_90a instruction on compute capability 8" in run_program(
        name, env={"EMULATOR_CARD": gpu_model}
    )


@pytest.mark.parametrize(
    ("count", "message"), [("1", "correct result"), ("2", WRONG), ("0", "must be from 1 to")]
)
def test_multiprocessor_count_limits_concurrent_blocks(count, message):
    env = {"EMULATOR_MULTIPROCESSORS": count}
    assert message in run_program("missing_counter_wait", "injected", env=env)


@pytest.mark.parametrize("gpu_model", ["h100", "a100", "l40"])
def test_shared_memory_above_device_limit_is_rejected(gpu_model):
    message = "rejected: shared memory size exceeds the device limits"
    assert_fault_detected("too_much_shared_memory", message, [{"EMULATOR_CARD": gpu_model}])


@pytest.mark.parametrize("keys", ["0", "1"])
def test_host_code_that_reads_device_memory_is_detected(keys):
    message = "host code accessed device memory, at byte 12 of 256"
    assert_fault_detected("host_reads_device_memory", message, [{"EMULATOR_PROTECTION_KEYS": keys}])


def test_host_pointer_kernel_argument_is_detected():
    compiler = next(BUILD.glob("CMakeFiles/*/CMakeCXXCompiler.cmake")).read_text()
    if 'CMAKE_CXX_COMPILER_ID "GNU"' not in compiler:
        pytest.skip("the check needs GCC")
    assert_fault_detected(
        "kernel_gets_host_memory", "fill_kernel.* is given a pointer to pageable", [{}]
    )


def test_missing_event_wait_corrupts_result():
    assert_fault_detected(
        "missing_event_wait", WRONG, [make_last_stream_env(0), make_last_stream_env(1)]
    )


def run_nccl_program(*fault, env=None):
    return run_program(*fault, program=NCCL_FAULTS, ranks=2, env=env)


@needs_nccl
@pytest.mark.parametrize("stream", range(3))
def test_matching_nccl_calls_pass_with_any_stream_last(stream):
    assert run_nccl_program(env=make_last_stream_env(stream)) == "correct result\n"


@needs_nccl
@pytest.mark.parametrize(
    ("fault", "message", "env"),
    [
        ("other_operation", "mismatched NCCL calls: .*ncclAllReduce", {}),
        ("other_count", "mismatched NCCL calls: .*ncclReduceScatter of 16 ", {}),
        ("other_type", "mismatched NCCL calls: .*ncclAllGather of 32 elements of type 2", {}),
        ("other_order", "has waited 2 s .* ncclReduceScatter", {"EMULATOR_NCCL_TIMEOUT": "2"}),
        ("ungrouped_sends", "has waited 2 s .* ncclSend", {"EMULATOR_NCCL_TIMEOUT": "2"}),
        ("repeated_sends", "several messages to or from rank", {}),
        ("not_in_place", "overlap in violation of NCCL's in-place rule", {}),
        ("shared_gpu", "rejected: two ranks of an NCCL communicator on one GPU", {}),
        ("unordered_communicators", "ordered neither by an event nor by", make_last_stream_env(1)),
        ("transfer_does_not_wait", WRONG, make_last_stream_env(0)),
        ("compute_does_not_wait", WRONG, make_last_stream_env(1)),
    ],
)
def test_injected_nccl_fault_is_detected(fault, message, env):
    assert re.search(message, run_nccl_program(fault, env=env))


def count_bank_conflicts(report, *arguments, program, **env):
    """By kernel and instruction, for each that ran."""
    run_longship(*arguments, program=program, env={"EMULATOR_BANK_REPORT": str(report), **env})
    conflicts = Counter()
    for line in report.read_text().splitlines():
        kernel, instruction, _site, _phases, count = line.split("\t")
        conflicts[kernel, instruction] += int(count)
    return conflicts


@pytest.mark.parametrize(("injected", "replays"), [([], (0, 0, 0)), (["injected"], (28, 28, 7))])
def test_bank_conflicts_are_counted(tmp_path, injected, replays):
    """Eight rows in the same banks cost seven replays: in each of four phases, or in one."""
    counted = count_bank_conflicts(tmp_path / "banks", "bank_conflict", *injected, program=FAULTS)
    instructions = [
        ("bank_conflict_kernel", name) for name in ("cp.async", "ldmatrix", "st.shared")
    ]
    assert dict(counted) == dict(zip(instructions, replays, strict=True))


@pytest.mark.parametrize("gpu_model", ["h100", "l40"])
@pytest.mark.parametrize("mode", [[], ["--nondeterministic"]])
def test_flash_attention_has_no_bank_conflicts(tmp_path, gpu_model, mode):
    cases = ["--device", "cuda", *mode, "attention/documents*/bf16/dense"]
    counted = count_bank_conflicts(
        tmp_path / "banks", *cases, program=KERNEL_CASES, EMULATOR_CARD=gpu_model
    )
    for kernel in ("forward<64", "forward<128", "backward_keys<64", "backward_keys<128"):
        seen = {instruction for name, instruction in counted if name.startswith(f"flash_{kernel}")}
        assert seen >= {"cp.async", "ldmatrix"}, counted
    assert not any(counted.values()), counted


def test_attention_accesses_shared_memory_only_by_counted_instructions():
    """The count sees the functions of ptx.cuh, and not accesses through a pointer."""
    sources = "".join(path.read_text() for path in (ROOT / "kernels/cuda").glob("attention*"))
    assert (
        sources.count("get_shared_memory()")
        == sources.count("to_shared_address(get_shared_memory())")
        > 0
    )
