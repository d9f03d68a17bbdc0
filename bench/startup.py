#!/usr/bin/env python3
"""Times a run of one step on millions of documents, in each file format, with its peak memory.

The results cover the entire process, from start to exit, with a tiny model: upper bounds on
the time to the first step and on the loader's memory. The files were just written, so are cached.
"""

import argparse
import json
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
from usage import LONGSHIP, measure_command

DELIMITER = 50256
SHARD_COUNT = 2000
CONFIG = {
    "model": {"layers": 1, "dim": 4, "heads": 1, "ffn_dim": 4, "vocab": DELIMITER + 1},
    "data": {"seq_len": 128, "valid_fraction": 0.001, "valid_rows": 1},
    "train": {"steps": 1, "precision": "fp32"},
    "checkpoint": {"save": False},
    "run": {"device": "cpu", "threads": 1},
}


def write_corpora(directory: Path, document_count: int) -> None:
    lengths = np.random.default_rng(0).integers(2, 31, document_count, dtype="<i4")
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype="<i8")])
    tokens = np.random.default_rng(1).integers(0, DELIMITER, offsets[-1], dtype="<u2")
    tokens[offsets[:-1]] = DELIMITER

    with h5py.File(directory / "tokens.h5", "w") as file:
        file.update(tokens=tokens, offsets=offsets)

    tokens.tofile(directory / "megatron.bin")
    with (directory / "megatron.idx").open("wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, document_count, document_count + 1))
        for column in lengths, 2 * offsets[:-1], np.arange(document_count + 1, dtype="<i8"):
            index.write(column.tobytes())

    (directory / "shards").mkdir()
    for shard_index, part in enumerate(np.array_split(tokens, SHARD_COUNT)):
        header = struct.pack("<3i", 20240520, 1, len(part)).ljust(1024, b"\0")
        (directory / f"shards/{shard_index:06}.bin").write_bytes(header + part.tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longship", type=Path, default=LONGSHIP, help="the executable")
    parser.add_argument("--documents", type=int, default=10_000_000, help="of 16 tokens on average")
    options = parser.parse_args()
    cases = {
        "HDF5": "tokens.h5",
        "Megatron": "megatron",
        f"{SHARD_COUNT} llm.c shards, scanned": "shards",
        "the same, from the cached index": "shards",
    }
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with ProcessPoolExecutor(1) as pool:  # longship would inherit this process's peak memory
            pool.submit(write_corpora, directory, options.documents).result()
        config = directory / "config.yaml"
        config.write_text(json.dumps(CONFIG))
        print("| files | seconds | CPU seconds | peak MB |\n| --- | --- | --- | --- |")
        for case, path in cases.items():
            run_directory = directory / f"run-{path}"
            (run_directory / "metrics.jsonl").unlink(missing_ok=True)
            overrides = f"data.train={directory / path}", f"run.dir={run_directory}"
            _, seconds, cpu_seconds, peak_bytes = measure_command(
                options.longship, "train", config, *overrides
            )
            print(f"| {case} | {seconds:.2f} | {cpu_seconds:.2f} | {peak_bytes / 1e6:.0f} |")


if __name__ == "__main__":
    main()
