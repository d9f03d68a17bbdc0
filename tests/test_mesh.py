"""Training results on any mesh equal those of one rank."""

import itertools

import pytest
from comparison import assert_equals_one_rank, count_ranks, has_experts
from harness import EMULATED, LONGSHIP, count_launches, make_random_documents, write_tokens
from meshes import (
    FEATURES,
    SHAPE,
    format_case_name,
    make_long_row_settings,
    make_pairwise_cover,
    make_random_case,
)

CONTEXT_PARALLEL_CASES = [
    {
        "parallel.cp": cp,
        "parallel.dp": dp,
        "parallel.cp_method": method,
        "parallel.cp_layout": layout,
        "train.precision": precision,
    }
    for cp, dp, method, layout, precision in itertools.product(
        [2, 3, 4],
        [1, 2],
        ["ring", "allgather"],
        ["contiguous", "zigzag", "striped"],
        ["fp32", "bf16"],
    )
]

EVERY_AXIS = [
    {**SHAPE, **{f"parallel.{axis}": 2 for axis in ("tp", "cp", "pp", "dp")}, **method}
    for method in ({"parallel.cp_method": name} for name in FEATURES["parallel.cp_method"])
]

EXPERTS = {**SHAPE, "model.moe.experts": 8, "model.moe.shared": 1, "model.moe.bias_rate": 0.05}
EXPERT_MESHES = [
    {**EXPERTS, **{f"parallel.{axis}": degree for axis, degree in mesh.items()}}
    for mesh in (
        {"dp": 2, "ep": 2},
        {"cp": 2, "ep": 2},
        {"dp": 4, "ep": 2},
        {"dp": 4, "ep": 4},
        {"cp": 4, "ep": 4},
        {"dp": 2, "cp": 2, "ep": 4},
        {"dp": 4, "cp": 2, "ep": 2, "replicas": 2},
        {"tp": 2, "cp": 2, "pp": 2, "dp": 4, "ep": 4},
    )
]

# Degrees of 1 and 2, and a ring of 4, which uses both of its buffers.
GPU_FEATURES = {
    **FEATURES,
    **{f"parallel.{axis}": [1, 2] for axis in ("tp", "pp", "dp", "ep")},
    "parallel.cp": [1, 2, 4],
    "parallel.cp_layout": ["auto", "balanced"],
    "run.device": ["cuda"],
    "parallel.transport": ["nccl"],
}

# The backends round to bf16 in different operations, so their difference grows with depth: up to 2%
# per tensor at three layers. With too few tokens, a router's gradient also reaches that.
ON_GPU = {"train.rows": 7, "model.layers": 2, "model.init_std": 0.12}

# The Hopper kernels require bf16, these head sizes, and expert widths in multiples of 8.
HOPPER_FEATURES = {
    **GPU_FEATURES,
    "train.precision": ["bf16"],
    "model.heads": [4],
    "model.kv_heads": [1, 2, 4],
    "model.head_dim": [64, 128],
    "model.moe.ffn_dim": [48],
}

# Sequences of several tiles, which exercise ordered gradient accumulation under each CP method.
HOPPER_LONG_SEQUENCES = [
    {"parallel.cp": cp, "parallel.cp_method": method, "model.head_dim": head_dim, **extra_settings}
    for cp, method, head_dim, extra_settings in (
        (1, "ring", 128, {"model.moe.experts": 4, "model.moe.ffn_dim": 48}),
        (2, "ring", 64, {"parallel.cp_layout": "zigzag"}),
        (3, "ring", 64, {"parallel.cp_layout": "striped", "run.deterministic": False}),
        (2, "allgather", 128, {"parallel.cp_layout": "contiguous", "model.window": 150}),
        (2, "ulysses", 64, {"data.document_mask": False}),
    )
]

# Uses every stream: compute, offload, and one for each of four mesh axes.
EVERY_STREAM = {
    **EXPERTS,
    "parallel.cp": 4,
    "parallel.ep": 2,
    "memory.offload": True,
    "train.rows": 2,
    "run.device": "cuda",
}


def mark_large_mesh(case):
    """A mesh of more than 4 ranks takes seconds on two cores, so it runs in the slow tier."""
    return [pytest.mark.slow] if count_ranks(case) > 4 else []


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=mark_large_mesh(case)) for case in CONTEXT_PARALLEL_CASES],
    ids=format_case_name,
)
def test_every_method_and_layout_equals_one_rank(tmp_path, case):
    assert_equals_one_rank(tmp_path, case)


@pytest.mark.parametrize("case", make_pairwise_cover(FEATURES, 16), ids=format_case_name)
def test_every_pair_of_features_equals_one_rank(tmp_path, case):
    assert_equals_one_rank(tmp_path, case)


@pytest.mark.parametrize("case", EVERY_AXIS, ids=format_case_name)
def test_all_axes_combined_equal_one_rank(tmp_path, case):
    assert_equals_one_rank(tmp_path, case)


@pytest.mark.parametrize("case", EXPERT_MESHES, ids=format_case_name)
def test_expert_parallelism_over_any_axis_equals_one_rank(tmp_path, case):
    assert_equals_one_rank(tmp_path, case)


@pytest.mark.sanitize
def test_small_mesh_with_every_exchange_equals_one_rank(tmp_path):
    case = {**EXPERTS, "memory.offload": True, "memory.recompute": "keep_attention"}
    case |= {"parallel.cp": 4, "parallel.ulysses_ranks": 2, "parallel.ep": 2, "parallel.pp": 2}
    assert_equals_one_rank(tmp_path, case)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("index", "case"),
    [
        pytest.param(index, case, id=format_case_name(case), marks=mark_large_mesh(case))
        for index, case in enumerate(make_pairwise_cover(GPU_FEATURES, 8))
    ],
)
def test_every_pair_of_features_on_gpus_equals_one_cpu(tmp_path, index, case):
    stream_order_env = {"EMULATOR_LAST_STREAM": str(index), "EMULATOR_REVERSE": str(index // 2 % 2)}
    assert_equals_one_rank(tmp_path, {**case, **ON_GPU}, EMULATED, stream_order_env)


def assert_hopper_kernels_equal_one_cpu(directory, index, case):
    call_log = directory / "calls"
    env = {"EMULATOR_LAST_STREAM": str(index), "EMULATOR_REVERSE": str(index // 2 % 2)}
    assert_equals_one_rank(directory, case, EMULATED, {**env, "EMULATOR_CALL_LOG": str(call_log)})
    launches = count_launches(call_log)
    # Each rank's start-up check launches the portable kernels as often as Hopper's.
    portable_count = launches["flash_forward"]
    assert portable_count == 2 * count_ranks(case)
    assert launches["sm90_attention_forward_kernel"] > portable_count
    assert launches["sm90_attention_backward_kernel"] > count_ranks(case)
    if has_experts(case):
        assert (
            launches["sm90_grouped_gemm_kernel"]
            > launches["tensor_core::grouped_kernel"]
            == 3 * count_ranks(case)
        )


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("index", "case"),
    [
        pytest.param(index, case, id=format_case_name(case), marks=mark_large_mesh(case))
        for index, case in enumerate(make_pairwise_cover(HOPPER_FEATURES, 8))
    ],
)
def test_every_pair_of_features_on_hopper_kernels_equals_one_cpu(tmp_path, index, case):
    assert_hopper_kernels_equal_one_cpu(tmp_path, index, {**case, **ON_GPU})


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("index", "case"),
    [
        pytest.param(*indexed_case, id=format_case_name(indexed_case[1]))
        for indexed_case in enumerate(HOPPER_LONG_SEQUENCES)
    ],
)
def test_long_sequences_on_hopper_kernels_equal_one_cpu(tmp_path, index, case):
    settings = {**ON_GPU, "run.device": "cuda", "train.precision": "bf16"}
    settings |= make_long_row_settings(tmp_path) | case
    assert_hopper_kernels_equal_one_cpu(tmp_path, index, settings)


@pytest.mark.emulated
@pytest.mark.parametrize(("transport", "stream_count"), [("nccl", 6), ("mpi", 3)])
def test_gpus_equal_one_cpu_for_any_stream_order(tmp_path, transport, stream_count):
    case = {**EVERY_STREAM, "parallel.transport": transport}
    for last_stream in map(str, range(stream_count)):
        assert_equals_one_rank(
            tmp_path / last_stream, case, EMULATED, {"EMULATOR_LAST_STREAM": last_stream}
        )


@pytest.mark.parametrize(
    ("program", "device", "policy"),
    [
        (LONGSHIP, "cpu", "truncate"),
        pytest.param(EMULATED, "cuda", "drop", marks=pytest.mark.emulated),
    ],
    ids=["cpu", "emulated"],
)
def test_overlong_masked_documents_equal_one_rank(tmp_path, program, device, policy):
    documents = make_random_documents([40, 9, 21, 70, 13, 33, 17, 26, 50, 12])
    masks = [document % 3 > 0 for document in documents]
    path = write_tokens(tmp_path / "masked.h5", documents, masks, vocab_size=67)
    case = {"data.train": path, "data.overlong": policy, "parallel.cp": 2, "parallel.dp": 2}
    assert_equals_one_rank(tmp_path, {**case, "run.device": device}, program)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_random_mesh_and_shape_equals_one_rank(tmp_path, seed):
    assert_equals_one_rank(tmp_path, make_random_case(seed))
