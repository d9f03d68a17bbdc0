"""Plans against published parameter counts and analytic formulas, and the step time model."""

import json

import pytest
from harness import ROOT, Job, expect_input_error, run_longship, write_tokens
from manual import read_blocks
from meshes import make_mesh
from planning import make_model_arguments, plan_job, plan_model, run_plan

LLAMA_3_MESH = {**make_mesh(tp=8, cp=16, pp=16, dp=8, shard="optimizer"), "train.rows": 128}
# No latency and unlimited bandwidth, so the step time is the compute time.
IDEAL_HARDWARE = {"kernel_microseconds": 0, "link_microseconds": 0, "memory_gb_per_s": 1e6}
IDEAL_HARDWARE |= {
    "node_gb_per_s": 1e6,
    "network_gb_per_s": 1e6,
    "host_gb_per_s": 1e6,
    "matmul_share": 1,
}


@pytest.mark.parametrize(
    ("model", "parameter_count"),
    [
        ("8B", 8_030_261_248),
        ("70B", 70_553_706_496),
        ("405B", 405_853_388_800),
        ("Qwen2.5-1.5B", 1_543_714_304),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Mixtral", 46_702_792_704),
    ],
)
def test_parameter_count_matches_published_model(tmp_path, model, parameter_count):
    assert plan_model(tmp_path, model, {"data.seq_len": 64})["parameters"] == parameter_count


def test_plan_reads_config_json_and_rejects_latent_attention(tmp_path):
    shape = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
    json_path, config = tmp_path / "config.json", tmp_path / "job.yaml"
    config.write_text(f"model: {{from: {json_path}}}\ndata: {{seq_len: 64}}\n")
    json_path.write_text(json.dumps({**shape, "vocab_size": 128256}))
    assert run_plan(config)["parameters"] == 8_030_261_248
    json_path.write_text(json.dumps({**shape, "model_type": "deepseek_v3", "kv_lora_rank": 512}))
    assert "latent attention" in expect_input_error("plan", config)


def test_llama_405b_exchanges_60_mib_in_5_percent_of_layer_time(tmp_path):
    planned = plan_model(tmp_path, "405B", LLAMA_3_MESH, bf16_tflops=400)
    assert (planned["ranks"], planned["nodes"]) == (16384, 2048)
    assert (planned["links"]["tensor"], planned["links"]["context"]) == ("node", "network")
    cp = planned["cp"]
    assert cp["full_exchange_bytes"] == 62_914_560
    assert round(cp["full_exchange_seconds"] * 1e3, 1) == 1.3
    assert round(cp["layer_forward_seconds"] * 1e3) == 27
    cp = plan_model(tmp_path, "405B", {**make_mesh(tp=8, cp=16), "model.kv_heads": 128})["cp"]
    assert cp["full_exchange_bytes"] == 16 * 62_914_560
    assert round(cp["full_exchange_seconds"] * 1e3) == 20


@pytest.mark.parametrize(("kv_heads", "group", "break_even"), [(32, 1, 2), (4, 8, 9)])
def test_plan_reports_ring_overlap_and_ulysses_break_even_thresholds(
    tmp_path, kv_heads, group, break_even
):
    for ranks, tokens in [(8, 2200), (16, 20000)]:
        cp = plan_model(tmp_path, "8B", {**make_mesh(cp=ranks), "model.kv_heads": kv_heads})["cp"]
        assert cp["hides_from_tokens"] == pytest.approx(tokens / group, rel=0.015)
        assert cp["ulysses_break_even_ranks"] == break_even


@pytest.mark.parametrize(
    ("tp", "replication_threshold", "has_less_traffic"), [(1, 8, True), (8, 1, False)]
)
def test_report_recommends_ulysses_only_if_traffic_is_lower(
    tmp_path, tp, replication_threshold, has_less_traffic
):
    shape = {"model.heads": 32 if has_less_traffic else 64, "model.layers": 1}

    def make_arguments(method):
        return make_model_arguments(
            tmp_path, "8B", {**make_mesh(tp=tp, cp=8, cp_method=method), **shape}
        )

    ring, ulysses = (run_plan(*make_arguments(method))["cp"] for method in ("ring", "ulysses"))
    assert ring["ulysses_copies_past_ranks"] == replication_threshold
    assert (ulysses["full_exchange_bytes"] < ring["full_exchange_bytes"]) == has_less_traffic
    assert (
        "Ulysses moves less" in run_longship("plan", *make_arguments("ring")).stdout
    ) == has_less_traffic


def test_manual_shows_current_plan_output():
    report = run_longship("plan", "llama-70b-128k", "--ranks", 64, "--hardware", "h100").stdout
    blocks = read_blocks(ROOT / "docs/planning.md")
    (excerpt,) = [block.text for block in blocks if block.language == "text"]
    assert set(excerpt.splitlines()) <= set(report.splitlines()), report


def test_report_counts_empty_sequences(tmp_path):
    for rows, empty_count in [(8, 0), (9, 7), (1, 3)]:
        settings = {
            **make_mesh(dp=4),
            "train.micro_rows": 2,
            "train.rows": rows,
            "data.seq_len": 64,
        }
        arguments = make_model_arguments(tmp_path, "8B", settings)
        assert run_plan(*arguments)["mesh"]["empty_rows"] == empty_count
        report = run_longship("plan", *arguments).stdout
        assert (f"{empty_count} of its {rows + empty_count} rows are empty" in report) == (
            empty_count > 0
        )


def test_oversized_cpu_job_suggests_hardware_flag(tmp_path):
    config = make_model_arguments(tmp_path, "405B")[0]
    assert "add --hardware" in run_longship("plan", config, "run.device=cpu").stdout


def test_report_notes_steps_beyond_sample(job):
    for steps in (1, 100):
        report = run_longship(*job.make_arguments({"train.steps": steps}, name="plan")).stdout
        assert ("Later steps have other documents" in report) == (steps > 1)


def test_simulated_ring_overlaps_only_on_long_sequences(tmp_path):
    settings = {**make_mesh(cp=16, shard="optimizer"), "model.kv_heads": 32, "model.layers": 2}
    assert plan_model(tmp_path, "8B", {**settings, "data.seq_len": 1 << 21})["cp"]["hides"]
    assert not plan_model(tmp_path, "8B", {**settings, "data.seq_len": 1 << 16})["cp"]["hides"]


@pytest.mark.parametrize(
    ("method", "forward", "backward"),
    [("ring", 4 * 131072 * 1024, 3), ("ulysses", 4 * 32768 * (4096 + 1024), None)],
)
def test_full_exchange_bytes_match_formula(tmp_path, method, forward, backward):
    planned = plan_model(tmp_path, "8B", make_mesh(cp=4, cp_method=method, cp_layout="striped"))
    assert planned["cp"]["full_exchange_bytes"] == forward * 3 // 4
    if backward:
        expected_bytes = 32 * (1 + backward) * forward * 3 / 4
        assert planned["received_bytes"]["context"] == pytest.approx(expected_bytes, rel=1e-4)


@pytest.mark.parametrize(("layout", "imbalance"), [("contiguous", 15 / 8), ("zigzag", 1)])
def test_single_document_imbalance_matches_formula(tmp_path, layout, imbalance):
    cp = plan_model(tmp_path, "8B", make_mesh(cp=8, cp_layout=layout))["cp"]
    assert cp["imbalance"] == pytest.approx(imbalance, rel=1e-3)


def test_llama_70b_without_cp_exceeds_memory_and_suggestion_fits(tmp_path):
    arguments = make_model_arguments(tmp_path, "70B", make_mesh(tp=8))
    planned = run_plan(*arguments)
    assert round(planned["memory"]["textbook_layer_bytes"] / 1e9, 1) == 4.6
    assert round(planned["memory"]["textbook_bytes"] / 1e9) == 365
    assert not planned["fits"] and planned["peak_bytes"] > 80 << 30
    suggestion = planned["would_fit"]
    report = run_longship("plan", *arguments).stdout
    assert "does not fit" in report and suggestion["overrides"] in report and "estimate" in report
    other = run_plan(*arguments, *suggestion["overrides"].split(), "--ranks", suggestion["ranks"])
    assert other["fits"] and other["peak_bytes"] == suggestion["peak_bytes"]
    # Weights, gradients and moments alone are 1,270 GB.
    assert suggestion["ranks"] == 32


def test_suggestion_changes_memory_settings_before_mesh(tmp_path):
    suggestion = plan_model(tmp_path, "8B", make_mesh(cp=4))["would_fit"]
    assert (suggestion["ranks"], suggestion["overrides"]) == (4, "memory.recompute=keep_attention")


def test_plan_checks_host_memory_and_reports_infeasible_job(tmp_path):
    settings = {**make_mesh(cp=8), "memory.offload": True}
    assert plan_model(tmp_path, "8B", settings)["fits"]
    assert not plan_model(tmp_path, "8B", settings, host_memory_gib=64)["fits"]
    small = {"model.layers": 1, "data.seq_len": 64}
    arguments = make_model_arguments(tmp_path, "8B", small, memory_gib=4)
    assert run_plan(*arguments)["would_fit"] is None
    assert "No mesh was found" in run_longship("plan", *arguments, "--search").stdout


def test_step_time_on_ideal_hardware_equals_compute_time(tmp_path):
    efficiencies = {"attention_forward_share": 0.5, "attention_backward_share": 0.25}
    planned = plan_model(tmp_path, "8B", make_mesh(tp=2, cp=4), **IDEAL_HARDWARE, **efficiencies)
    tokens, peak, seconds = 131072, 8 * 989e12, planned["seconds"]
    matmul = 6 * (8_030_261_248 - 128256 * 4096) * tokens / peak
    attention = 32 * 4096 * tokens**2 / 2 * (4 / 0.5 + 10 / 0.25) / peak
    assert seconds["matmul"] == pytest.approx(matmul, rel=1e-3)
    assert seconds["attention"] == pytest.approx(attention, rel=1e-2)
    assert planned["step_seconds"] == pytest.approx(sum(seconds.values()))
    assert planned["step_seconds"] == pytest.approx(matmul + attention, rel=1e-2)


@pytest.mark.parametrize(("rows", "virtual_stages"), [(1, 1), (8, 1), (8, 2), (20000, 1)])
def test_pipeline_bubble_matches_formula_on_equal_stages(tmp_path, rows, virtual_stages):
    settings = {
        **make_mesh(pp=4, virtual_stages=virtual_stages),
        "train.rows": rows,
        "model.vocab": 8,
    }
    planned = plan_model(tmp_path, "8B", {**settings, "data.seq_len": 4096}, **IDEAL_HARDWARE)
    assert planned["bubble"] == pytest.approx(3 / (virtual_stages * rows + 3), abs=2e-3)
    assert (planned["sampled"]["micro_batches"] < rows) == (rows > 8)
    middle_stages = 1 if virtual_stages == 1 else virtual_stages
    assert planned["received_bytes"]["pipeline"] == middle_stages * rows * 4096 * 4096 * (2 + 4)


def test_step_time_is_bounded_by_shared_network_bandwidth(tmp_path):
    settings = {**make_mesh(cp=2, cp_layout="striped"), "train.rows": 4}
    planned = plan_model(tmp_path, "8B", settings, ranks_per_node=1, network_gb_per_s=0.1)
    assert planned["step_seconds"] >= sum(planned["received_bytes"].values()) / 0.08e9


def test_sampled_step_time_matches_full_simulation(tmp_path):
    lengths = [8193] * 40 + [65] * 128 * 400
    tokens = write_tokens(tmp_path / "uneven.h5", [[0] * length for length in lengths])
    settings = {"data.train": tokens, "data.seq_len": 8192, "train.rows": 440, "model.layers": 64}
    job = Job(tmp_path / "job", {**settings, "model.vocab": 67, "run.device": "auto"})
    hardware_path = tmp_path / "slow.yaml"
    hardware_path.write_text("extends: h100\nfp32_tflops: 0.001\n")
    unsampled = plan_job(job, "--hardware", hardware_path)
    (sampled,) = plan_job(job, "--hardware", hardware_path, "--search")["candidates"]
    assert sampled["step_seconds"] == pytest.approx(unsampled["step_seconds"], rel=0.05)


def test_search_candidates_match_plans_of_their_overrides(job):
    job.settings = {**make_mesh(cp=2, cp_method="ulysses", dp=3), "model.moe.experts": 4}
    candidates = plan_job(job, "--search", "--ranks", 4)["candidates"]
    times = [candidate["step_seconds"] for candidate in candidates]
    assert len(times) > 6 and times == sorted(times)
    hardware_path = job.directory / "fixed.yaml"
    hardware_path.write_text("extends: cpu\ncores: 4\nfp32_tflops: 0.001\n")
    flags = ["--ranks", 4, "--hardware", hardware_path]
    for candidate in plan_job(job, "--search", *flags)["candidates"]:
        planned = plan_job(job, *flags, *candidate["overrides"].split())
        for field in ("mesh", "peak_bytes", "step_seconds"):
            assert planned[field] == candidate[field]


def test_search_report_lists_every_candidate(job):
    flags = ["--search", "--ranks", 2, "--hardware", "h100"]
    result = run_longship(*job.make_arguments(name="plan"), *flags)
    lines = result.stdout.split("  overrides\n")[1].split("\n\n")[0].splitlines()
    candidates = plan_job(job, *flags)["candidates"]
    for line, candidate in zip(lines, candidates, strict=True):
        assert line.endswith(candidate["overrides"] or "(as it is)")
    assert "this plan is for h100, but run.device is cpu" in result.stderr


def test_search_prefers_dp_for_large_batch_and_cp_otherwise(tmp_path):
    settings = {"model.layers": 4, "data.seq_len": 65536}
    for rows, axis in [(8, "dp"), (1, "cp")]:
        search_result = plan_model(
            tmp_path, "8B", {**settings, "train.rows": rows}, "--search", "--ranks=8"
        )
        assert search_result["candidates"][0]["mesh"][axis] == 8


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "not a hardware file"),
        ("- h100", "not a hardware file"),
        ("memory_gib: 80", "`extends` must name"),
        ("extends: v100", ":1: `extends` must name"),
        ("extend: h100", 'did you mean "extends"'),
        ("extends: h100\nmemory_gb: 80", ':2: unknown key "memory_gb"; did you mean "memory_gib"'),
        ("extends: h100\nwatts: 700", "the keys are extends, ranks_per_node"),
        ("extends: h100\nmemory_gib: 80GB", ":2: memory_gib must be a number from"),
        ("extends: h100\nmemory_gib: [80]", "a key with one value"),
        ("extends: h100\nmatmul_share: 70", 'to 1, not "70"'),
        ("extends: h100\nranks_per_node: 2.5", "an integer"),
        ("extends: h100\nlink_share: 1\nlink_share: 1", ":3: repeated key"),
        ("extends: h100\ncores: 8", "cores has no effect"),
    ],
)
def test_plan_rejects_invalid_hardware_file(job, text, expected_message):
    (job.directory / "machine.yaml").write_text(text)
    assert expected_message in expect_input_error(
        "plan", job.config, "--hardware", job.directory / "machine.yaml"
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--hardware", "h300"], "a100, h100, h200, b200 or cpu"),
        (["--ranks", 0], "--ranks must be an integer from 1 up"),
        (["--ranks", 2**20 + 1], "at most 1048576 ranks"),
        (["--ranks", 3, "parallel.tp=2"], "a multiple of 2 with --ranks; the nearest valid mesh"),
        (["--ranks", 2, "parallel.dp=3"], "request 3 with --ranks"),
        (["parallel.ep=2"], "parallel.ep=2 needs model.moe.experts"),
        (["data.train=absent.h5"], "absent.h5"),
        (["data.train=null"], "missing model.vocab"),
        (["data.seq_len=null"], "missing data.seq_len"),
    ],
)
def test_plan_rejects_invalid_arguments(job, arguments, expected_message):
    assert expected_message in expect_input_error("plan", job.config, *arguments)
