"""Features that must not change training results, and test cases that cover them."""

import itertools
import random

from comparison import count_ranks, has_experts
from harness import make_random_documents, write_tokens

# The mesh tests run each feature listed here in combination with every other, on both backends.
FEATURES = {
    "parallel.tp": [1, 2, 4],
    "parallel.cp": [1, 2, 3, 4],
    "parallel.pp": [1, 2, 3],
    "parallel.dp": [1, 2, 3],
    "parallel.cp_method": ["ring", "allgather", "ulysses"],
    "parallel.cp_layout": ["auto", "contiguous", "zigzag", "striped", "balanced"],
    "parallel.ulysses_ranks": [1, 2],
    "parallel.virtual_stages": [1, 2],
    "parallel.ep": [1, 2, 4],
    "parallel.replicas": [1, 2],
    "parallel.shard": ["full", "optimizer"],
    "memory.recompute": ["none", "keep_attention", "full"],
    "memory.offload": [False, True],
    "train.micro_rows": [1, 2],
    "train.precision": ["fp32", "bf16"],
    "model.kv_heads": [1, 2, 12],
    "model.tie_embeddings": [False, True],
    "model.qkv_bias": [False, True],
    "model.qk_norm": [False, True],
    "model.moe.experts": [0, 4],
    "model.moe.shared": [0, 1],
    "model.moe.dense_layers": [0, 1],
    "model.moe.score": ["softmax", "sigmoid"],
    "model.moe.bias_rate": [0, 0.05],
    "model.window": [0, 7],
    "data.document_mask": [True, False],
    "data.packing": ["fit", "split"],
    "checkpoint.save": [False, True],
    "run.trace": [False, True],
}

# Prime sizes, which shard unevenly, and enough heads for most meshes.
SHAPE = {"model.layers": 3, "model.heads": 12, "model.head_dim": 8, "model.ffn_dim": 43}
SHAPE |= {"model.moe.ffn_dim": 19, "model.moe.aux_weight": 0.3}

# For each dependent feature, the condition under which it has an effect.
PREREQUISITES = {
    "parallel.cp_method": lambda case: case["parallel.cp"] > 1,
    "parallel.cp_layout": lambda case: case["parallel.cp"] > count_ulysses_ranks(case),
    "parallel.ulysses_ranks": lambda case: case["parallel.cp_method"] != "ulysses",
    "parallel.shard": lambda case: count_shard_ranks(case) > case["parallel.replicas"],
    **{key: has_experts for key in FEATURES if ".moe." in key and key != "model.moe.experts"},
}


def make_mesh(**keys):
    return {f"parallel.{key}": value for key, value in keys.items()}


def make_long_row_settings(directory):
    """Returns settings for sequences with short documents and several attention tiles at cp=3."""
    documents = make_random_documents([520, 3, 140, 37] * 4)
    return {
        "data.train": write_tokens(directory / "long.h5", documents, vocab_size=67),
        "data.seq_len": 700,
        "data.packing": "split",
        "data.shuffle": False,
        "train.rows": 1,
    }


def count_shard_ranks(case):
    return case["parallel.dp"] * case["parallel.cp"]


def count_ulysses_ranks(case):
    is_pure_ulysses = case["parallel.cp_method"] == "ulysses"
    return case["parallel.cp"] if is_pure_ulysses else case["parallel.ulysses_ranks"]


def can_split_heads(heads, ranks):
    return heads % ranks == 0 or ranks % heads == 0


def is_legal(case):
    tp, ulysses, kv_heads = case["parallel.tp"], count_ulysses_ranks(case), case["model.kv_heads"]
    return (
        case["parallel.cp"] % ulysses == 0
        and (case["parallel.cp_method"] != "ulysses" or case["parallel.ulysses_ranks"] == 1)
        and count_shard_ranks(case) % (case["parallel.replicas"] * case["parallel.ep"]) == 0
        and (case["parallel.ep"] == 1 or has_experts(case))
        and (case["parallel.virtual_stages"] == 1 or case["parallel.pp"] > 1)
        and case["model.heads"] % (tp * ulysses) == 0
        and can_split_heads(kv_heads, tp)
        and can_split_heads(-(-kv_heads // tp), ulysses)
    )


def sample_case(generator, features, max_ranks):
    while True:
        case = {**SHAPE, **{key: generator.choice(values) for key, values in features.items()}}
        if count_ranks(case) <= max_ranks and is_legal(case):
            return case


def list_feature_pairs(case):
    active_features = [
        (key, case[key]) for key in FEATURES if key not in PREREQUISITES or PREREQUISITES[key](case)
    ]
    return itertools.combinations(active_features, 2)


def make_pairwise_cover(features, max_ranks):
    """Greedily selects cases to cover each feature pair that is legal within `max_ranks`."""
    generator = random.Random(0)
    cases = sorted(
        (sample_case(generator, features, max_ranks) for _ in range(1500)), key=count_ranks
    )
    pair_indices = {}
    uncovered_pairs = [
        sum(
            1 << pair_indices.setdefault(pair, len(pair_indices))
            for pair in list_feature_pairs(case)
        )
        for case in cases
    ]
    selected_cases = []
    while any(uncovered_pairs):
        best_index = max(range(len(cases)), key=lambda i: uncovered_pairs[i].bit_count())
        selected_cases.append(cases[best_index])
        uncovered_mask = ~uncovered_pairs[best_index]
        uncovered_pairs = [pairs & uncovered_mask for pairs in uncovered_pairs]
    return selected_cases


def make_random_case(seed):
    generator = random.Random(seed)
    case = {
        **sample_case(generator, FEATURES, 16),
        "model.layers": generator.randint(2, 7),
        "model.dim": generator.choice([24, 32, 50]),
        "model.head_dim": generator.choice([4, 8, 10, 16]),
        "model.ffn_dim": generator.randint(16, 70),
        "model.vocab": generator.randint(67, 131),
        "data.seq_len": generator.randint(3, 80),
        "train.rows": generator.randint(2, 9),
        "train.seed": seed,
    }
    # With head_dim 4, some head is always near zero, where QK norm amplifies rounding error.
    if case["model.qk_norm"] and case["model.head_dim"] == 4:
        case["model.head_dim"] = 16
    # At a shallow model's init_std, one ulp changes a deep model's gradients by 1e-5.
    return {**case, "model.init_std": min(0.15, 0.25 / case["model.layers"] ** 0.5)}


def format_case_name(case):
    """Lists the features that differ from their first value, as in tp=2,cp_method=allgather."""
    non_default = {
        key: value for key, value in case.items() if value != FEATURES.get(key, [value])[0]
    }
    return (
        ",".join(f"{key.split('.', 1)[1]}={value}" for key, value in non_default.items()) or "plain"
    )
