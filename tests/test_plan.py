"""The predictions of `longship plan` match the metrics of a run."""

import json
import subprocess
import sys

import pytest
from comparison import count_ranks
from harness import BUILD, EMULATED, Job, make_command, make_environment, run_longship, write_tokens
from meshes import FEATURES, SHAPE, format_case_name, make_mesh, make_pairwise_cover
from planning import plan_job

BASE_SETTINGS = {**SHAPE, "data.seq_len": 30, "train.rows": 5, "checkpoint.save": False}
BF16, EXPERTS = {"train.precision": "bf16"}, {"model.moe.experts": 4}
OFFLOAD = {"memory.offload": True, "memory.recompute": "keep_attention"}

MESHES = [
    {**make_mesh(dp=3), **OFFLOAD},
    {**make_mesh(tp=4), "model.qkv_bias": True, "model.qk_norm": True, **BF16},
    {**make_mesh(cp=3), "train.micro_rows": 2, "memory.recompute": "full"},
    {**make_mesh(cp=2, dp=2, cp_method="allgather", replicas=2), "model.window": 7},
    {**make_mesh(cp=4, ulysses_ranks=2, cp_layout="zigzag"), "model.kv_heads": 1, **BF16},
    {**make_mesh(pp=2, dp=2, virtual_stages=2, shard="optimizer"), "model.tie_embeddings": True},
    {
        **make_mesh(tp=2, cp=2, pp=2, cp_layout="striped"),
        "model.kv_heads": 1,
        "data.packing": "split",
    },
    {**make_mesh(cp=2, cp_method="ulysses"), **EXPERTS, "data.document_mask": False},
    {**make_mesh(dp=2, cp=2, ep=2), **EXPERTS, "model.moe.shared": 1, "memory.recompute": "full"},
    {
        **make_mesh(dp=4, ep=4),
        **EXPERTS,
        "model.moe.dense_layers": 1,
        "model.init_std": 0.3,
        **BF16,
    },
]


def assert_plan_matches_run(directory, settings):
    """With expert parallelism, runs one step and replays its routing counts in the plan."""
    has_expert_parallelism = settings.get("parallel.ep", 1) > 1
    steps = {"train.steps": 1 if has_expert_parallelism else 3}
    job = Job(directory, {**BASE_SETTINGS, **steps, **settings})
    if has_expert_parallelism:
        job.program = BUILD / "longship-recorded-routing"
    job.train(ranks=count_ranks(settings), env={"RECORD_ROUTING": str(directory)})
    metrics = job.read_metrics()
    planned = plan_job(job, program=job.program, env={"REPLAY_ROUTING": str(directory)})

    assert planned["peak_bytes"] == metrics[0]["peak_bytes"]
    assert planned["peak_bytes"] == sum(planned["memory"]["by_kind"].values())
    assert planned["sampled"]["every_rank"] and planned["sampled"]["every_layout"]
    assert planned["received_bytes_by_step"] == [step["received_bytes"] for step in metrics]
    assert has_expert_parallelism == ("expert" in planned["received_bytes"])
    for field in ("attended_pairs", "model_flops"):
        assert planned[field] * len(metrics) == pytest.approx(sum(step[field] for step in metrics))


@pytest.mark.parametrize("settings", MESHES, ids=format_case_name)
def test_planned_memory_and_traffic_match_run(tmp_path, settings):
    assert_plan_matches_run(tmp_path, settings)


@pytest.mark.slow
def test_planned_memory_and_traffic_match_run_for_all_feature_pairs(tmp_path):
    for index, settings in enumerate(make_pairwise_cover(FEATURES, 8)):
        assert_plan_matches_run(tmp_path / str(index), settings)


@pytest.mark.emulated
def test_planned_memory_and_traffic_match_gpu_run(tmp_path):
    settings = {
        **make_mesh(cp=2),
        **OFFLOAD,
        **BF16,
        "run.device": "cuda",
        "run.deterministic": False,
    }
    job = Job(tmp_path, {**settings, "train.steps": 1, "checkpoint.save": False}, EMULATED)
    job.train(ranks=2)
    planned, (step,) = plan_job(job), job.read_metrics()
    assert planned["hardware"] == "h100"
    for field in ("peak_bytes", "received_bytes"):
        assert planned[field] == step[field]
    assert planned["cp"]["imbalance"] == pytest.approx(step["cp_imbalance"])
    assert planned["cp"]["traffic"] == pytest.approx(step["cp_traffic"])


def test_plan_counts_epochs_per_source(job):
    assert plan_job(job, settings={"data.train": None, "model.vocab": 67})["epochs"] == []
    job.settings = {"data.seq_len": 10, "train.rows": 2, "train.steps": 50}
    short = write_tokens(job.directory / "short.h5", [[1] * 101], vocab_size=67)
    long = write_tokens(job.directory / "long.h5", [[1] * 501], vocab_size=67)
    assert plan_job(job, settings={"data.train": short})["epochs"] == [10]
    mixture = {"data.train": [{"path": short, "weight": 3}, {"path": long, "weight": 1}]}
    assert plan_job(job, settings=mixture)["epochs"] == pytest.approx([7.5, 0.5])
    assert "about 7.5, 0.5 epochs" in run_longship(*job.make_arguments(mixture, "plan")).stdout


def test_planned_threads_steps_and_skipped_steps_match_run(job):
    job.settings = {
        **make_mesh(cp=2),
        "run.threads": "auto",
        "train.epochs": 1,
        "data.skip_steps": [1],
    }
    planned = plan_job(job)
    assert not job.run.exists()
    job.train(ranks=2)
    metrics = job.read_metrics()
    assert (planned["steps"], planned["peak_bytes"]) == (len(metrics), metrics[0]["peak_bytes"])
    assert planned["received_bytes_by_step"] == [step["received_bytes"] for step in metrics[1:]]


def test_plan_with_uniform_routing_matches_traffic_formula(job):
    """Half of a full sequence's assignments are remote: x and dy are sent, and two results
    return."""
    job.settings = {**make_mesh(dp=2, ep=2), **EXPERTS, "data.train": None, "model.vocab": 67}
    remote_assignment_count, offset_bytes = 32 * 2 // 2, 4 * (4 + 1)
    layer_bytes = remote_assignment_count * 4 * (4 * 32 + 1) + offset_bytes
    assert plan_job(job)["received_bytes"]["expert"] == 2 * layer_bytes


def test_plan_under_launcher_prints_one_report(job):
    report = run_longship(*job.make_arguments(name="plan"), ranks=2).stdout
    assert report.count("2 ranks on 1 node") == 1


PEAK_RSS_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize("save", [False, True])
def test_planned_memory_is_within_ten_percent_of_peak_rss(job, save):
    job.settings = {"model.dim": 1024, "model.heads": 8, "model.ffn_dim": 8192, "model.layers": 3}
    job.settings |= {"checkpoint.save": save, "checkpoint.every": 1}
    planned = plan_job(job)
    command = [sys.executable, "-c", PEAK_RSS_SCRIPT, *make_command(*job.make_arguments())]
    actual_bytes = int(
        subprocess.check_output(command, env=make_environment(), text=True).split()[-1]
    )
    expected = planned["peak_bytes"] + planned["memory"]["checkpoint_bytes"]
    print(f"planned {expected} bytes, and the process took {actual_bytes}")
    assert planned["peak_bytes"] > 1 << 30
    assert actual_bytes == pytest.approx(expected, rel=0.1)


def test_plan_counts_host_memory_of_micro_batches(job):
    """Each token has nine int32 values in each of two prefetch buffers."""
    result = run_longship(
        *job.make_arguments({"train.rows": 64, "data.seq_len": 4096}, "plan"), "--json"
    )
    bytes_per_token = json.loads(result.stdout)["memory"]["batch_bytes"] / (64 * 4096)
    assert 72 <= bytes_per_token < 76
