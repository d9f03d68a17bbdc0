"""One training step on a sequence of a million tokens."""

import math
import subprocess
import sys

import numpy as np
import pytest
from harness import Job, make_command, make_environment, make_random_documents, write_tokens

# Prints the peak resident bytes of the largest process that the command started.
PEAK_RSS_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
MODEL = {"model.dim": 64, "model.heads": 2, "model.kv_heads": 1, "model.ffn_dim": 128}


def train_one_sequence(directory, seq_len):
    lengths = np.random.default_rng(0).lognormal(7, 1.3, 1000).clip(2, 32768).astype(int)
    tokens = write_tokens(
        directory.with_suffix(".h5"), make_random_documents(lengths), vocab_size=67
    )
    settings = {"data.train": tokens, "data.seq_len": seq_len, "data.packing": "split"}
    settings |= {"data.shuffle": False, "train.rows": 1, "train.steps": 1, "parallel.cp": 2}
    job = Job(directory, {**MODEL, **settings, "memory.recompute": "keep_attention"})
    command = [sys.executable, "-c", PEAK_RSS_SCRIPT, *make_command(*job.make_arguments(), ranks=2)]
    output = subprocess.check_output(command, env=make_environment(), text=True, timeout=1800)
    return job.read_metrics()[0], int(output.split()[-1])


@pytest.mark.slow
def test_million_token_step_at_cp_2_uses_under_4_gib_per_rank(tmp_path):
    step, resident_bytes = train_one_sequence(tmp_path / "million", 1048576)
    tenth_step, tenth_resident_bytes = train_one_sequence(tmp_path / "tenth", 104858)
    print(step, resident_bytes, tenth_step, tenth_resident_bytes)
    assert step["targets"] == 1048576
    assert step["loss"] == pytest.approx(math.log(67), rel=0.01)
    assert step["grad_norm"] > 0
    assert step["peak_bytes"] < resident_bytes < 4 << 30
    assert step["peak_bytes"] <= 10 * tenth_step["peak_bytes"]
    assert resident_bytes <= 10 * tenth_resident_bytes
