"""Every file in configs/ plans, fits its documented hardware, and trains when scaled down."""

import math

import pytest
from harness import ROOT, Job, run_longship
from planning import run_documented_plan, run_plan

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
SMALL_SETTINGS = {"model.layers": 4, "model.dim": 32, "model.heads": 4, "model.kv_heads": 2}
SMALL_SETTINGS |= {"model.head_dim": 8, "model.ffn_dim": 24, "model.vocab": 67, "model.from": None}
SMALL_SETTINGS |= {"data.seq_len": 32, "data.valid_fraction": 0, "train.rows": 4, "train.steps": 2}
SMALL_SETTINGS |= {"optimizer.warmup": 0, "optimizer.decay_steps": None}
SMALL_SETTINGS |= {"run.device": "cpu", "run.threads": 1, "checkpoint.save": False}


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_config_fits_hardware_and_trains_when_scaled_down(tmp_path, config):
    planned = run_documented_plan(config)
    assert planned["fits"]
    if planned["device"] == "cuda":
        text, ranks, nodes = config.read_text(), planned["ranks"], planned["nodes"]
        slurm = f"-N {nodes} --ntasks-per-node 8 --gpus-per-node 8 "
        assert f"mpirun -np {ranks} " in text or slurm in text
        assert "deterministic: false" in text

    mesh = {axis: min(planned["mesh"][axis], 2) for axis in ("tp", "cp", "pp", "ep")}
    settings = {f"parallel.{axis}": size for axis, size in mesh.items()}
    if mesh["ep"] > 1:
        settings["model.moe.ffn_dim"] = 4
    job = Job(tmp_path)
    job.config = config
    files = {"data.train": tmp_path / "tokens.h5", "run.dir": job.run}
    job.train({**SMALL_SETTINGS, **settings, **files}, ranks=math.prod(mesh.values()))
    assert [math.isfinite(step["loss"]) for step in job.read_metrics()] == [True, True]


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [
        ("llama-8b-128k", 8_030_261_248),
        ("llama-70b-128k", 70_553_706_496),
        ("llama-405b-128k", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
    ],
)
def test_parameter_count_matches_published_model(name, parameter_count):
    config = ROOT / "configs" / f"{name}.yaml"
    assert run_plan(config, "train.rows=1", "--hardware", "h100")["parameters"] == parameter_count


def test_experts_256_uses_64_gpus_without_tensor_parallelism():
    report = run_longship(
        "plan", ROOT / "configs" / "experts-256.yaml", "--hardware", "H100"
    ).stdout
    assert (
        "tp 1 x cp 1 x pp 1 x dp 64, ep 64" in report
        and "Routing is assumed to be uniform" in report
    )
