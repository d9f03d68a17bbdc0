"""Runs the reference cases in PyTorch. As a script, it stores the results for the default tests:

LONGSHIP_BUILD=build build/venv/bin/python tests/reference_pytorch.py
"""

import tempfile
from itertools import cycle, islice, pairwise
from pathlib import Path

import numpy as np
import torch
from reference_cases import (
    BEGIN,
    CASES,
    END,
    EXPECTED,
    PROMPT,
    SAMPLED,
    SETTINGS,
    VOCAB,
    compute_projections,
    make_documents,
    read_initial_weights,
)
from torch import nn
from torch.nn.functional import cross_entropy, silu
from transformers import AutoConfig, AutoModelForCausalLM


def get_section(settings, prefix):
    return {key.removeprefix(prefix): settings[key] for key in settings if key.startswith(prefix)}


class Ffn(nn.Module):
    def __init__(self, dim, width):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(dim, width, False), nn.Linear(dim, width, False)
        self.down_proj = nn.Linear(width, dim, False)

    def forward(self, x):
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """Dense MoE reference: every expert runs on every token, with weight 0 if not selected."""

    def __init__(self, dim, moe):
        super().__init__()
        self.moe = {"score": "softmax", "renormalize": True, "shared": 0, "bias_rate": 0, **moe}
        self.gate = nn.Linear(dim, moe["experts"], False)
        self.experts = nn.ModuleList(Ffn(dim, moe["ffn_dim"]) for _ in range(moe["experts"]))
        if self.moe["shared"]:
            self.shared_experts = Ffn(dim, moe["shared"] * moe["ffn_dim"])
        self.bias = torch.zeros(moe["experts"])
        self.load = torch.zeros(moe["experts"])
        self.assignments, self.probabilities = [], []

    def forward(self, x):
        logits = self.gate(x)
        scores = logits.sigmoid() if self.moe["score"] == "sigmoid" else logits.softmax(-1)
        expert_indices = (scores + self.bias).topk(self.moe["top_k"]).indices
        assignments = torch.zeros_like(scores).scatter(-1, expert_indices, 1)
        self.assignments.append(assignments[0])
        self.probabilities.append((scores / scores.sum(-1, keepdim=True))[0])
        weights = scores * assignments
        if self.moe["renormalize"]:
            weights = weights / weights.sum(-1, keepdim=True)
        y = sum(weights[..., [i]] * expert(x) for i, expert in enumerate(self.experts))
        return y + self.shared_experts(x) if self.moe["shared"] else y

    def finish_sequence(self):
        """Returns the auxiliary loss of the tokens since the last call."""
        assignments, probabilities = (
            torch.cat(self.assignments).sum(0),
            torch.cat(self.probabilities),
        )
        self.assignments, self.probabilities = [], []
        self.load += assignments
        return len(self.experts) * (assignments / assignments.sum() * probabilities.mean(0)).sum()

    def finish_step(self):
        """Updates the router bias, and returns the expert imbalance (max load / mean load)."""
        load, self.load = self.load, torch.zeros_like(self.load)
        self.bias += self.moe["bias_rate"] * (load.mean() - load).sign()
        return float(load.max() / load.mean())


def build_model(model_type, settings):
    shape, moe = get_section(settings, "model."), get_section(settings, "model.moe.")
    keys = {
        "vocab_size": VOCAB,
        "num_hidden_layers": shape["layers"],
        "hidden_size": shape["dim"],
        "num_attention_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "head_dim": shape["head_dim"],
        "intermediate_size": moe["ffn_dim"] if model_type == "mixtral" else shape["ffn_dim"],
        "rms_norm_eps": shape["norm_eps"],
        "rope_parameters": {"rope_type": "default", "rope_theta": shape["rope.theta"]},
        "tie_word_embeddings": shape.get("tie_embeddings", False),
    }
    if model_type == "mixtral":
        keys.update(num_local_experts=moe["experts"], num_experts_per_tok=moe["top_k"])
    if model_type == "qwen3_moe":
        keys.update(
            num_experts=moe["experts"],
            num_experts_per_tok=moe["top_k"],
            moe_intermediate_size=moe["ffn_dim"],
            norm_topk_prob=moe["renormalize"],
            mlp_only_layers=list(range(moe["dense_layers"])),
        )
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys))
    if model_type == "llama" and moe:
        for layer in model.model.layers[moe.get("dense_layers", 0) :]:
            layer.mlp = Experts(shape["dim"], moe)
    return model


def views(model, gradients=False):
    """Returns views of the model's tensors by longship's names, with fused experts split."""
    arrays = {}
    for name, parameter in model.named_parameters():
        array = (parameter.grad if gradients else parameter.data).numpy()
        stem, _, leaf_name = name.rpartition(".")
        if array.ndim < 3:
            arrays[name] = array
            continue
        parts = ["gate_proj", "up_proj"] if leaf_name == "gate_up_proj" else [leaf_name]
        for expert, fused in enumerate(array):
            for part, matrix in zip(parts, np.split(fused, len(parts)), strict=True):
                arrays[f"{stem}.{expert}.{part}.weight"] = matrix
    for name, module in model.named_modules():
        if isinstance(module, Experts) and module.moe["bias_rate"]:
            bias = module.bias.numpy()
            arrays[f"{name}.gate.e_score_correction_bias"] = 0 * bias if gradients else bias
    return arrays


def iterate_document_pairs():
    """Yields each document's inputs, targets and loss mask, with shape (pair_count, 3)."""
    for tokens, mask in zip(*make_documents(), strict=True):
        yield torch.tensor(np.stack([tokens[:-1], tokens[1:], mask[1:]], 1))


def pack_sequences(seq_len):
    sequences, capacity = [], 0
    for pairs in iterate_document_pairs():
        while len(pairs):
            if capacity == 0:
                sequences.append([])
                capacity = seq_len
            segment, pairs = pairs[:capacity], pairs[capacity:]
            sequences[-1].append(segment)
            capacity -= len(segment)
    return sequences


def compute_masked_losses(model, segment):
    """Returns per-token losses. `segment` runs separately, so it needs no document mask."""
    inputs, targets, mask = segment.T
    logits = model(inputs[None], use_cache=False).logits[0]
    return cross_entropy(logits, targets, reduction="none") * mask


def run_train_step(model, optimizer, sequences, settings):
    """Returns the step's metrics, and its gradients before clipping."""
    moe_layers = [module for module in model.modules() if isinstance(module, Experts)]
    pairs = torch.cat([segment for sequence in sequences for segment in sequence])
    loss, aux_loss = 0, 0
    for sequence in sequences:
        loss += (
            sum(compute_masked_losses(model, segment).sum() for segment in sequence)
            / pairs[:, 2].sum()
        )
        for layer in moe_layers:
            aux_loss += (
                layer.finish_sequence() * sum(map(len, sequence)) / len(pairs) / len(moe_layers)
            )
    optimizer.zero_grad()
    (loss + settings.get("model.moe.aux_weight", 0) * aux_loss).backward()
    gradients = {name: array.copy() for name, array in views(model, gradients=True).items()}
    norm = nn.utils.clip_grad_norm_(model.parameters(), settings["optimizer.clip"])
    assert norm > settings["optimizer.clip"]
    optimizer.step()
    metrics = [loss.item(), norm.item()]
    if moe_layers:
        metrics += [aux_loss.item(), max(layer.finish_step() for layer in moe_layers)]
    return metrics, gradients


def train(model, settings):
    adam = get_section(settings, "optimizer.")
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    betas = adam["beta1"], adam["beta2"]
    optimizer = torch.optim.AdamW(groups, adam["lr"], betas, adam["eps"], adam["weight_decay"])
    sequences, steps = cycle(pack_sequences(settings["data.seq_len"])), []
    for step in range(1, settings["train.steps"] + 1):
        for group in optimizer.param_groups:
            group["lr"] = adam["lr"] * min(1, step / adam["warmup"])
        batch = list(islice(sequences, settings["train.rows"]))
        metrics, gradients = run_train_step(model, optimizer, batch, settings)
        steps.append(metrics)
    return {"steps": steps, "gradients": gradients, "weights": views(model)}


def compute_loss_by_position(model, seq_len):
    losses, targets = torch.zeros(seq_len), torch.zeros(seq_len)
    for pairs in iterate_document_pairs():
        for segment in pairs.split(seq_len):
            losses[: len(segment)] += compute_masked_losses(model, segment)
            targets[: len(segment)] += segment[:, 2]
    edges = [0, *(2**i for i in range((seq_len - 1).bit_length())), seq_len]
    return [
        [a, b - 1, float(targets[a:b].sum()), float(losses[a:b].sum() / targets[a:b].sum())]
        for a, b in pairwise(edges)
    ]


def generate_greedy(model):
    prompt = torch.tensor([[BEGIN, *PROMPT]])
    ids = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=SAMPLED,
        suppress_tokens=[BEGIN],
        eos_token_id=END,
        pad_token_id=END,
    )
    return [token for token in ids[0].tolist() if token not in (BEGIN, END)]


def run_pytorch(case, directory):
    """Trains from longship's initial weights. The result has run_longship_case's format."""
    torch.set_num_threads(1)
    settings = {**SETTINGS, **CASES[case][1]}
    model = build_model(CASES[case][0], settings)
    weight_views = views(model)
    for name, weight in read_initial_weights(case, directory).items():
        weight_views[name][...] = weight
    results = train(model, settings)
    with torch.no_grad():
        bins = compute_loss_by_position(model, settings["data.seq_len"])
    return {**results, "by_position": bins, "text": generate_greedy(model)}


def main():
    expected_results = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory:
            for part, value in run_pytorch(case, Path(directory)).items():
                expected_results[f"{case}/{part}"] = (
                    compute_projections(value) if isinstance(value, dict) else value
                )
    np.savez_compressed(EXPECTED, **expected_results)


if __name__ == "__main__":
    main()
