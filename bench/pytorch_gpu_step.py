"""The training step of gpu_step.yaml in eager PyTorch, with autocast and fused AdamW."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = 16, 4, dim // 16
        self.attention_norm, self.ffn_norm = nn.RMSNorm(dim), nn.RMSNorm(dim)
        self.qkv = nn.Linear(dim, (self.heads + 2 * self.kv_heads) * self.head_dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)
        self.gate_up = nn.Linear(dim, 2 * ffn_dim, bias=False)
        self.down = nn.Linear(ffn_dim, dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def apply_rope(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * cos - high * sin, low * sin + high * cos], -1)

        heads = self.qkv(self.attention_norm(x)).unflatten(2, [-1, self.head_dim]).transpose(1, 2)
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        attended = functional.scaled_dot_product_attention(
            apply_rope(q), apply_rope(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.ffn_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def make_training_step(device: str, is_rehearsal: bool) -> tuple[Callable[[], None], int]:
    """Returns a function that runs one step, and the number of tokens in that step."""
    tokens, dim, ffn_dim, vocab = (16, 64, 64, 64) if is_rehearsal else (16384, 2048, 5632, 32000)
    with torch.device(device):
        embedding = nn.Embedding(vocab, dim)
        layers = [Layer(dim, ffn_dim) for _ in range(4)]
        head = nn.Sequential(nn.RMSNorm(dim), nn.Linear(dim, vocab, bias=False))
        ids = torch.randint(vocab, (1, tokens + 1))
        frequencies = 10000 ** -torch.arange(0, 1, 2 / layers[0].head_dim)
        angles = torch.outer(torch.arange(tokens), frequencies)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    weights = list(nn.ModuleList([embedding, *layers, head]).parameters())
    optimizer = torch.optim.AdamW(weights, lr=3e-4, fused=True)

    def run_step() -> None:
        with torch.autocast(device, torch.bfloat16):
            x = embedding(ids[:, :-1])
            for layer in layers:
                x = layer(x, cos, sin)
            loss = functional.cross_entropy(head(x)[0], ids[0, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()

    return run_step, tokens
