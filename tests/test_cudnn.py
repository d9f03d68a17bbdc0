"""cuDNN's attention: the real library's plans, and the calling code with a mock."""

import re
from collections import Counter

import pytest
import yaml
from comparison import assert_equals_one_rank
from harness import BUILD, EMULATED, LONGSHIP, ROOT, Job, count_launches, run_longship
from meshes import format_case_name, make_mesh
from planning import plan_job

pytestmark = pytest.mark.emulated

FAST = {
    "run.device": "cuda",
    "run.deterministic": False,
    "train.precision": "bf16",
    "model.head_dim": 16,
    "train.steps": 1,
}
PACKED = {**FAST, "data.seq_len": 100, "train.rows": 2, "model.init_std": 0.12}

CLUSTER_CONFIGS = [
    path
    for path in sorted(ROOT.glob("configs/*.yaml"))
    if yaml.safe_load(path.read_text()).get("run", {}).get("deterministic") is False
]
IN_DEFAULT_TIER = "llama-8b-128k"


@pytest.fixture(autouse=True, scope="module")
def _built_with_cudnn():
    if (
        EMULATED.exists()
        and "cuDNN not built in" in run_longship("--version", program=EMULATED).stdout
    ):
        pytest.skip("this build has no cuDNN")


def get_attention_choice(result):
    (choice,) = re.findall("attention: (.*)", result.stdout)
    return choice


def count_compiled_kernels(config, ranks, *overrides):
    """For an H100, by the real library."""
    if not (BUILD / "make_plans").exists():
        pytest.skip("the toolkit has no stub of the driver")
    output = run_longship(
        config,
        ranks,
        *overrides,
        program=BUILD / "make_plans",
        env={"LD_LIBRARY_PATH": str(BUILD / "mock-driver")},
    ).stdout
    return Counter(re.findall(r"^kernel .*sm90_flash_(\w+?)_wgmma", output, re.MULTILINE))


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(
            path, id=path.stem, marks=[] if path.stem == IN_DEFAULT_TIER else pytest.mark.slow
        )
        for path in CLUSTER_CONFIGS
    ],
)
@pytest.mark.slow
def test_every_plan_of_a_shipped_config_builds_for_an_h100(config):
    ranks = re.search(r"--ranks (\d+)", config.read_text())[1]
    assert count_compiled_kernels(config, ranks) == {"fprop": 4, "bprop": 4}


@pytest.mark.slow
@pytest.mark.parametrize(("kv_heads", "head_dim", "tokens"), [(32, 64, 8192), (1, 80, 150)])
def test_plans_build_without_groups_and_for_odd_sizes(kv_heads, head_dim, tokens):
    keys = [f"model.kv_heads={kv_heads}", f"model.head_dim={head_dim}", f"data.seq_len={tokens}"]
    config = ROOT / f"configs/{IN_DEFAULT_TIER}.yaml"
    assert count_compiled_kernels(config, 1, *keys, "parallel.cp=1") == {"fprop": 4, "bprop": 4}


def test_version_reports_cudnn_version_or_load_error(tmp_path):
    assert re.search(r"cuDNN 9\.\d+\.\d+,", run_longship("--version", program=LONGSHIP).stdout)
    (tmp_path / "libcudnn_graph.so.9").write_text("not a library")
    broken = run_longship("--version", env={"LD_LIBRARY_PATH": str(tmp_path)}).stdout
    assert "cuDNN did not load (" in broken


def test_seeded_blocks_through_the_mock_equal_the_cpus(tmp_path):
    log = tmp_path / "calls"
    env = {"EMULATOR_CALL_LOG": str(log), "EMULATOR_REVERSE": "1"}
    run_longship(program=BUILD / "compare_attention_emulated", env=env)
    assert count_launches(log)["cudnnBackendExecute"] > 3 * 14 + 100  # autotuning runs 14 per case


@pytest.mark.parametrize(
    ("fault_name", "reason"),
    [
        ("wrong_mask", "cuDNN's output disagrees with it"),
        ("wrong_lse", "cuDNN's (output|log-sum-exp) disagrees with it"),
        ("wrong_dk", "cuDNN's dK disagrees with it"),
        ("nan_in_dq", "cuDNN's dQ disagrees with it"),
        ("wrong_when_full", "cuDNN's output disagrees with it"),
        ("slow", r"cuDNN's took [1-9][\d.]+ times as long on 64 tokens"),
        ("old", r"cuDNN 9\.10\.2 is older than 9\.18"),
        ("no_start", r"cuDNN \S+ failed to start \(CUDNN_STATUS_NOT_SUPPORTED: injected\)"),
        ("no_engine", r"cuDNN \S+ has no kernel for this attention"),
        ("no_plan", r"cuDNN \S+ failed to compile a plan \(\w+: injected\)"),
        ("greedy", r"cuDNN \S+ requires a workspace of 1.0 GiB, but 1.0 MiB is reserved"),
        ("no_run", r"cuDNN \S+ failed to run a plan \(\w+: injected\)"),
    ],
)
def test_faulty_cudnn_is_rejected_without_changing_results(
    tmp_path, without_cudnn, fault_name, reason
):
    job = Job(tmp_path, FAST, EMULATED)
    result = job.train(env={"EMULATOR_CUDNN_FLAW": fault_name})
    assert re.fullmatch(f"our own kernel, because {reason}", get_attention_choice(result))
    for field in ("loss", "grad_norm", "peak_bytes"):
        assert job.read_metrics()[0][field] == without_cudnn[field]


@pytest.fixture(scope="module")
def without_cudnn(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("a100"), FAST, EMULATED)
    result = job.train(env={"EMULATOR_CARD": "a100"})
    assert get_attention_choice(result).endswith("only used on compute capability 9 and 10")
    return job.read_metrics()[0]


@pytest.mark.parametrize(
    ("settings", "choice"),
    [
        ({}, r"cuDNN 9\S+, because it agrees with our own kernel and took 0\.\d\d times as long"),
        ({"run.deterministic": True}, "our own kernel, because run.deterministic is true"),
        ({"run.cudnn": False}, "our own kernel, because run.cudnn is false"),
        ({"train.precision": "fp32"}, "our own kernel, because cuDNN's has no fp32"),
        ({"model.head_dim": 24}, "our own kernel, because cuDNN's needs a head size"),
    ],
)
def test_run_reports_selected_attention(tmp_path, settings, choice):
    log = tmp_path / "calls"
    result = Job(tmp_path, FAST, EMULATED).train(settings, env={"EMULATOR_CALL_LOG": str(log)})
    assert re.match(choice, get_attention_choice(result))
    runs = count_launches(log)["cudnnBackendExecute"]
    assert runs == 0 if settings else runs > 14


def test_failure_after_autotuning_ends_job_and_names_config_key(tmp_path):
    job = Job(tmp_path, FAST, EMULATED)
    errors = job.train(env={"EMULATOR_CUDNN_FLAW": "later_no_run"}, status=1).stderr
    assert re.search("forward pass.*failed to run a plan.*run.cudnn: false", errors), errors
    job.train({"run.cudnn": False}, env={"EMULATOR_CUDNN_FLAW": "later_no_run"})


def test_without_cudnn_the_run_and_its_plan_reserve_no_buffers_for_it(tmp_path):
    job = Job(tmp_path, {**FAST, "run.cudnn": False}, EMULATED)
    job.train()
    assert plan_job(job)["peak_bytes"] == job.read_metrics()[0]["peak_bytes"]
    job.settings |= {"data.seq_len": 131072, "model.head_dim": 128}
    without = plan_job(job)["peak_bytes"]
    job.settings["run.cudnn"] = True
    assert plan_job(job)["peak_bytes"] > without


def test_out_of_memory_in_autotuning_is_an_input_error(tmp_path):
    job = Job(tmp_path, FAST, EMULATED)
    assert "out of memory" in job.expect_error(env={"EMULATOR_MEMORY_MIB": "16"})


def test_mixed_attention_choices_are_correct_and_warn(tmp_path):
    program = tmp_path / "fault-on-one-rank"
    program.write_text(f"""#!/bin/sh
[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export EMULATOR_CUDNN_FLAW=no_start
exec "{EMULATED}" "$@" 2>> "{tmp_path}/errors"
""")
    program.chmod(0o755)
    assert_equals_one_rank(tmp_path, {**PACKED, **make_mesh(cp=2, cp_layout="zigzag")}, program)
    (warning,) = re.findall("warning: only 1 of 2 ranks.*", (tmp_path / "errors").read_text())
    assert re.search(r"Rank 1 has our own kernel, because cuDNN \S+ failed to start", warning)


MESHES = [
    make_mesh(cp=2, cp_layout="zigzag") | {"memory.recompute": "full"},
    make_mesh(cp=3, cp_layout="contiguous", cp_method="allgather"),
    make_mesh(cp=2, cp_method="ulysses") | {"data.document_mask": False},
]
SLOW_MESHES = [
    {"train.micro_rows": 2, "model.kv_heads": 4, "data.document_mask": False},
    make_mesh(cp=4, cp_layout="striped") | {"data.document_mask": False},
    make_mesh(cp=4, cp_layout="balanced", ulysses_ranks=2) | {"memory.offload": True},
    make_mesh(cp=2, tp=4) | {"model.window": 30},
    make_mesh(pp=2, dp=2)
    | {"model.qk_norm": True, "model.head_dim": 128, "run.hopper_kernels": False},
]


@pytest.mark.parametrize(
    "case",
    MESHES + [pytest.param(case, marks=pytest.mark.slow) for case in SLOW_MESHES],
    ids=format_case_name,
)
def test_a_mesh_through_the_mock_equals_one_cpu(tmp_path, case):
    log = tmp_path / "calls"
    assert_equals_one_rank(tmp_path, {**PACKED, **case}, EMULATED, {"EMULATOR_CALL_LOG": str(log)})
    launches = count_launches(log)
    autotune_count = launches["fill_random_kernel"] // 4
    assert launches["add_staged_kernel"] > 7 * autotune_count > 0
