"""The PyTorch baselines of run.py: trains until it is killed, and logs a line after each step.

The dense model is written for speed: one GEMM for Q, K and V, one flash attention call for each
document and so no mask, and fused AdamW. Weights and optimizer state are fp32; bf16 is autocast.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import AUX_WEIGHT, EXPERT_FFN_DIM, EXPERTS, NORM_EPS, ROPE_THETA, TOP_K, Shape

# The weights, and the loss of inputs (batch, seq_len) against targets.
Model = tuple[list[Tensor], Callable[[Tensor, Tensor], Tensor]]


def apply_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, NORM_EPS)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, low * sin + high * cos], -1).type_as(x)


def attend(q: Tensor, k: Tensor, v: Tensor, documents: list[int]) -> Tensor:
    """All are (batch, seq_len, heads, head_dim)."""
    outputs = []
    for part in zip(*(x.split(documents, 1) for x in (q, k, v)), strict=True):
        queries, keys, values = (x.transpose(1, 2) for x in part)
        output = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def layer_forward(
    x: Tensor, weights: list[Tensor], cos: Tensor, sin: Tensor, documents: list[int], shape: Shape
) -> Tensor:
    attention_norm, qkv, out, ffn_norm, gate, up, down = weights
    heads = functional.linear(apply_rms_norm(x, attention_norm), qkv).unflatten(
        2, [-1, shape.head_dim]
    )
    q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 2)
    attended = attend(apply_rope(q, cos, sin), apply_rope(k, cos, sin), v, documents)
    x = x + functional.linear(attended.flatten(2), out)
    y = apply_rms_norm(x, ffn_norm)
    hidden = functional.silu(functional.linear(y, gate)) * functional.linear(y, up)
    return x + functional.linear(hidden, down)


def compute_head_loss(x: Tensor, norm: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    logits = functional.linear(apply_rms_norm(x, norm), head)
    return functional.cross_entropy(logits.float().flatten(0, 1), targets.reshape(-1))


def make_weights(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [
        nn.Parameter(torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape))
        for shape in shapes
    ]


def make_position_ids(documents: list[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in documents])


def make_dense_model(shape: Shape, documents: list[int], is_compiled: bool) -> Model:
    dim, width = shape.dim, shape.ffn_dim
    attention = [(dim,), (dim + 2 * shape.kv_heads * shape.head_dim, dim), (dim, dim)]
    ffn = [(dim,), (width, dim), (width, dim), (dim, width)]
    layers = [make_weights(*attention, *ffn) for _ in range(shape.layers)]
    norm, *tables = make_weights((dim,), *[(shape.vocab, dim)] * (1 if shape.tie_embeddings else 2))
    embedding, head = tables[0], tables[-1]

    frequencies = ROPE_THETA ** -torch.arange(0, 1, 2 / shape.head_dim)
    angles = torch.outer(make_position_ids(documents), frequencies).unsqueeze(1)
    cos, sin = angles.cos(), angles.sin()
    run_layer = torch.compile(layer_forward, dynamic=False) if is_compiled else layer_forward
    run_head = torch.compile(compute_head_loss, dynamic=False) if is_compiled else compute_head_loss

    def compute_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(inputs, embedding)
        for weights in layers:
            x = run_layer(x, weights, cos, sin, documents, shape)
        return run_head(x, norm, head, targets)

    return [norm, *tables, *(weight for weights in layers for weight in weights)], compute_loss


def make_transformers_model(name: str, shape: Shape, documents: list[int]) -> Model:
    """The unmodified model, which derives its document mask from `position_ids`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, _, experts = name.partition("-")
    settings = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.dim,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": EXPERT_FFN_DIM if experts else shape.ffn_dim,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tie_embeddings,
        "use_cache": False,
        "attn_implementation": "sdpa",
    }
    if experts:
        settings |= {
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "router_aux_loss_coef": AUX_WEIGHT / TOP_K,
            "output_router_logits": True,
            "experts_implementation": experts,
        }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    packed = {"position_ids": make_position_ids(documents)[None]} if len(documents) > 1 else {}
    return list(model.parameters()), lambda inputs, _: model(inputs, labels=inputs, **packed).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", choices=["eager", "compiled", "llama", "mixtral-eager", "mixtral-grouped_mm"]
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    for flag in ("--threads", "--rows"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--documents", type=int, nargs="+", required=True)
    parser.add_argument("--shape", type=json.loads, required=True)
    parser.add_argument("--log", type=Path, required=True)
    options = parser.parse_args()
    shape = Shape(**options.shape)

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    if options.model in ("eager", "compiled"):
        weights, compute_loss = make_dense_model(
            shape, options.documents, options.model == "compiled"
        )
    else:
        weights, compute_loss = make_transformers_model(options.model, shape, options.documents)
    optimizer = torch.optim.AdamW(weights, lr=3e-4, fused=True)
    tokens = torch.randint(shape.vocab, (options.rows, sum(options.documents) + 1))
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    while True:
        with torch.autocast("cpu", enabled=options.precision == "bf16"):
            loss = compute_loss(inputs, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with options.log.open("a") as log:
            print(json.dumps({"loss": loss.item()}), file=log)


if __name__ == "__main__":
    main()
