"""Runs the checks in ranks/, which inspect the internal state of every rank of a job."""

import pytest
from comparison import count_ranks
from harness import BUILD, Job, run_longship
from meshes import FEATURES, format_case_name, make_mesh

# The checks read no data, so the config sets every key that is otherwise derived from it.
RESOLVED_SETTINGS = {
    "model.vocab": 67,
    "model.head_dim": 8,
    "model.init_std": 0.15,
    "train.rows": 1,
}

# Enables every kind of parameter that can be replicated across ranks.
REPLICATED_PARAMETER_SETTINGS = {
    "model.kv_heads": 1,
    "model.tie_embeddings": True,
    "model.qkv_bias": True,
    "model.qk_norm": True,
    "model.moe.experts": 4,
    "model.moe.ffn_dim": 12,
    "model.moe.bias_rate": 0.01,
    "optimizer.clip": 0.1,
}


def run_rank_check(directory, name, settings):
    arguments = Job(directory, RESOLVED_SETTINGS).make_arguments(settings, name)
    result = run_longship(
        *arguments, ranks=count_ranks(settings), program=BUILD / "tests" / "rank_checks"
    )
    assert result.stdout == "passed\n"


@pytest.mark.sanitize
def test_empty_messages_do_not_block_or_corrupt_transfers(tmp_path):
    run_rank_check(tmp_path, "messages", make_mesh(dp=4))


@pytest.mark.sanitize
def test_collectives_are_exact_at_any_size(tmp_path):
    run_rank_check(tmp_path, "collectives", make_mesh(dp=3))


@pytest.mark.slow
def test_transfer_over_2_gib_is_complete(tmp_path):
    run_rank_check(tmp_path, "huge", make_mesh(dp=2))


def test_heartbeat_from_distant_rank_prevents_timeout(tmp_path):
    """Of 18 ranks, the last is not a neighbour of rank 0, so its heartbeat must be relayed."""
    run_rank_check(tmp_path, "heartbeat", make_mesh(dp=18))


def test_ulysses_all_to_all_permutes_elements_correctly(tmp_path):
    rows = {"train.rows": 3, "train.micro_rows": 3, "data.seq_len": 7}
    run_rank_check(tmp_path, "ulysses", {**rows, **make_mesh(dp=2, cp=2, cp_method="ulysses")})


def make_context_parallel_cases():
    """Each method is paired with one cp degree. The other combinations are marked slow."""
    for i, method in enumerate(FEATURES["parallel.cp_method"]):
        for cp in (2, 3, 4):
            for layout in ["auto"] if method == "ulysses" else FEATURES["parallel.cp_layout"]:
                case = make_mesh(cp=cp, cp_method=method, cp_layout=layout)
                marks = [] if cp == 4 - i and layout == "auto" else [pytest.mark.slow]
                yield pytest.param(case, marks=marks, id=format_case_name(case))


@pytest.mark.parametrize("case", list(make_context_parallel_cases()))
@pytest.mark.slow
def test_context_parallelism_keeps_every_token_at_lengths_1_to_33(tmp_path, case):
    shape = {"model.layers": 1, "model.heads": 12, "model.kv_heads": 1, "data.seq_len": 33}
    run_rank_check(tmp_path, "lengths", {**shape, **case})


@pytest.mark.parametrize("case", [make_mesh(tp=1), make_mesh(tp=2)], ids=format_case_name)
def test_logit_chunk_size_does_not_change_results(tmp_path, case):
    run_rank_check(tmp_path, "chunks", {"data.seq_len": 75, **case})


MESHES_WITH_REPLICAS = pytest.mark.parametrize(
    "case",
    [make_mesh(tp=2, pp=2, dp=2), make_mesh(cp=2, dp=2, ep=2, replicas=2, shard="optimizer")],
    ids=format_case_name,
)


@MESHES_WITH_REPLICAS
def test_gradient_norm_counts_replicated_parameters_once(tmp_path, case):
    run_rank_check(tmp_path, "norm", {**REPLICATED_PARAMETER_SETTINGS, **case})


@MESHES_WITH_REPLICAS
def test_weight_replicas_stay_identical(tmp_path, case):
    run_rank_check(tmp_path, "copies", {**REPLICATED_PARAMETER_SETTINGS, **case})


@pytest.mark.parametrize(
    "case",
    [make_mesh(dp=1), make_mesh(dp=2), make_mesh(dp=2, shard="optimizer")],
    ids=format_case_name,
)
def test_frozen_parameter_has_no_gradient_or_optimizer_state(tmp_path, case):
    run_rank_check(tmp_path, "frozen", case)
