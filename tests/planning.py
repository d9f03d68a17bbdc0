"""Runs `longship plan`, and defines the shapes of published models."""

import json
import re

from harness import LONGSHIP, format_overrides, run_longship


def make_llama(layers, dim, heads, kv_heads, ffn_dim, vocab, **extra_keys):
    sizes = {"layers": layers, "dim": dim, "heads": heads, "kv_heads": kv_heads}
    return {**sizes, "ffn_dim": ffn_dim, "vocab": vocab, **extra_keys}


QWEN3 = {"head_dim": 128, "qk_norm": True}
MODELS = {
    "8B": make_llama(32, 4096, 32, 8, 14336, 128256),
    "70B": make_llama(80, 8192, 64, 8, 28672, 128256),
    "405B": make_llama(126, 16384, 128, 8, 53248, 128256),
    "Qwen2.5-1.5B": make_llama(28, 1536, 12, 2, 8960, 151936, qkv_bias=True, tie_embeddings=True),
    "Qwen3-0.6B": make_llama(28, 1024, 16, 8, 3072, 151936, **QWEN3, tie_embeddings=True),
    "Qwen3-30B-A3B": make_llama(
        48, 2048, 32, 4, 6144, 151936, **QWEN3, moe={"experts": 128, "top_k": 8, "ffn_dim": 768}
    ),
    "Mixtral": make_llama(32, 4096, 32, 8, 14336, 32000, moe={"experts": 8}),
}

# For configs that train on the Python manual on a CPU, some from another config's checkpoint.
NO_DATA_ARGUMENTS = ["data.train=null", "model.from=null", "model.vocab=258", "--hardware", "cpu"]


def run_plan(*arguments, program=LONGSHIP, env=None):
    return json.loads(run_longship("plan", *arguments, "--json", program=program, env=env).stdout)


def run_documented_plan(config):
    documented_command = re.search(rf"longship plan configs/{config.name} (.*)", config.read_text())
    return run_plan(
        config, *(documented_command[1].split() if documented_command else NO_DATA_ARGUMENTS)
    )


def plan_job(job, *flags, settings=None, **options):
    return run_plan(*job.make_arguments(settings)[1:], *flags, **options)


def make_model_arguments(directory, model, settings=None, **hardware):
    """Returns arguments for MODELS[model] at seq_len 131072, on H100s with `hardware` overrides."""
    config_path, hardware_path = directory / "model.yaml", directory / "hardware.yaml"
    config_path.write_text(json.dumps({"model": MODELS[model], "data": {"seq_len": 131072}}))
    hardware_path.write_text(json.dumps({"extends": "h100", **hardware}))
    return [config_path, *format_overrides(settings or {}), "--hardware", hardware_path]


def plan_model(directory, model, settings=None, *flags, **hardware):
    return run_plan(*make_model_arguments(directory, model, settings, **hardware), *flags)
