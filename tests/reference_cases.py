"""Small training cases that both longship and PyTorch run, and their stored result format."""

import subprocess

import numpy as np
from harness import (
    ROOT,
    Job,
    make_command,
    make_environment,
    make_validation_settings,
    write_tokens,
)

EXPECTED = ROOT / "tests" / "fixtures" / "reference.npz"
BEGIN, END, VOCAB = 256, 257, 258
PROMPT, SAMPLED = b"Ship", 12

# Every hyperparameter differs from its default. Gradients are from the last step, when norm weights
# and biases no longer have their initial values of 1 and 0.
SETTINGS = {
    "model.layers": 2,
    "model.dim": 32,
    "model.heads": 4,
    "model.kv_heads": 2,
    "model.head_dim": 12,
    "model.ffn_dim": 44,
    "model.norm_eps": 0.003,
    "model.rope.theta": 300.0,
    "model.init_std": 0.25,
    "data.seq_len": 24,
    "data.shuffle": False,
    "train.rows": 2,
    "train.steps": 3,
    "optimizer.lr": 0.05,
    "optimizer.schedule": "constant",
    "optimizer.warmup": 2,
    "optimizer.beta1": 0.8,
    "optimizer.beta2": 0.9,
    "optimizer.eps": 1e-4,
    "optimizer.weight_decay": 0.3,
    "optimizer.clip": 0.5,
    "run.dump_gradients": True,
}


def make_moe_settings(**keys):
    keys = {"experts": 6, "top_k": 2, "ffn_dim": 20, "aux_weight": 0, **keys}
    return {f"model.moe.{key}": value for key, value in keys.items()}


# Case name: (transformers model type, settings). Llama cases use reference_pytorch.py's MoE layer.
CASES = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"model.tie_embeddings": True, "model.kv_heads": 4}),
    "qwen2": ("qwen2", {"model.qkv_bias": True}),
    "mixtral": ("mixtral", make_moe_settings()),
    "qwen3-moe": (
        "qwen3_moe",
        {"model.qk_norm": True, **make_moe_settings(renormalize=False, dense_layers=1)},
    ),
    "auxiliary-loss": (
        "llama",
        {"train.micro_rows": 2, **make_moe_settings(aux_weight=0.5, bias_rate=0.05)},
    ),
    "sigmoid-bias-shared": (
        "llama",
        {
            "model.layers": 3,
            **make_moe_settings(
                score="sigmoid", aux_weight=0.5, bias_rate=0.1, shared=2, dense_layers=1
            ),
        },
    ),
    "sigmoid-as-scored": (
        "llama",
        make_moe_settings(score="sigmoid", renormalize=False, top_k=3, aux_weight=0.5),
    ),
}


def make_documents():
    """Returns tokens and loss masks for five sequences, which `fit` packs in this order.

    The last sequence is short, and shares a step with the first. The document that spans two
    sequences is not masked.
    """
    generator = np.random.RandomState(0)  # its stream is stable across numpy versions
    lengths = [7, 2, 18, 49, 12, 14, 11]
    tokens = [generator.randint(0, VOCAB, length) for length in lengths]
    return tokens, [(generator.rand(length) < 0.8) | (length == 49) for length in lengths]


def make_job(case, directory):
    tokens = directory / "bytes.h5"
    job = Job(
        directory,
        {**SETTINGS, **CASES[case][1], "data.train": tokens, **make_validation_settings(tokens)},
    )
    write_tokens(tokens, *make_documents(), vocab_size=VOCAB, tokenizer="bytes")
    return job


def read_initial_weights(case, directory):
    job = make_job(case, directory)
    job.train({"optimizer.lr": 0, "train.steps": 1})
    weights = job.read_tensors()
    return {name: weights[name] for name in weights if not name.endswith("correction_bias")}


def run_longship_case(case, directory):
    job = make_job(case, directory)
    job.train()
    fields = ["loss", "grad_norm"]
    if CASES[case][0] == "llama" and "model.moe.experts" in job.settings:
        fields += ["aux_loss", "expert_imbalance"]
    bins = job.evaluate()["by_position"]
    flags = ["--prompt", PROMPT.decode(), "--tokens", SAMPLED, "--temperature", 0]
    text = subprocess.check_output(make_command("sample", job.run, *flags), env=make_environment())
    return {
        "steps": [[step[field] for field in fields] for step in job.read_metrics()],
        "gradients": job.read_gradients(),
        "weights": job.read_tensors(),
        "by_position": [
            [position_bin[key] for key in ("first", "last", "targets", "loss")]
            for position_bin in bins
        ],
        "text": list(text.removesuffix(b"\n")),
    }


def compute_projections(tensors):
    """Returns 12 random projections of each tensor, sorted by name.

    They depend on every element, and preserve relative L2 errors to within a small factor.
    """
    generator = np.random.RandomState(0)
    rows = [
        generator.randn(12, tensor.size) @ tensor.ravel() for _, tensor in sorted(tensors.items())
    ]
    return np.array(rows, dtype="float32")
