"""The models and the packed sequences that every implementation trains on."""

from dataclasses import dataclass, replace

ROPE_THETA, NORM_EPS = 10000.0, 1e-5  # longship's defaults, for PyTorch


@dataclass(frozen=True)
class Shape:
    """The fields are keys of a config's `model`."""

    layers: int
    dim: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab: int
    tie_embeddings: bool = False

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads


SMALL = Shape(layers=4, dim=256, heads=4, kv_heads=2, ffn_dim=768, vocab=4096)
SMOLLM2_135M = Shape(
    layers=30, dim=576, heads=9, kv_heads=3, ffn_dim=1536, vocab=49152, tie_embeddings=True
)

# SMALL with experts, with as many active FFN weights per token as the dense model.
EXPERTS, TOP_K, AUX_WEIGHT = 8, 2, 0.01
EXPERT_FFN_DIM = SMALL.ffn_dim // TOP_K


@dataclass(frozen=True)
class Workload:
    """One step: `sequence_count` sequences, each packed from documents of the given lengths."""

    sequence_count: int
    documents: tuple[int, ...]
    shape: Shape = SMALL

    @property
    def seq_len(self) -> int:
        return sum(self.documents)

    @property
    def token_count(self) -> int:
        return self.sequence_count * self.seq_len

    @property
    def attended_pairs(self) -> int:
        return self.sequence_count * sum(length * (length + 1) // 2 for length in self.documents)

    def shrink(self, factor: int) -> "Workload":
        return replace(self, documents=tuple(max(1, length // factor) for length in self.documents))


WORKLOADS = {
    "S": Workload(2, (2048,)),
    "L": Workload(1, (16384,)),
    "P": Workload(1, (8192, 4096, 2048, 1024, 512, 256, 128, 128)),
    "SmolLM2": Workload(1, (2048,), SMOLLM2_135M),
}
