"""Writes datasets in the Megatron and llm.c formats."""

import struct
from itertools import pairwise

import numpy as np

MEGATRON_TYPES = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}

# Format version: (magic number, token dtype, delimiter token).
LLM_C = {1: (20240520, "<u2", 50256), 7: (20240801, "<u4", 128000)}


def write_megatron(prefix, documents, dtype="<u2", sequence_tokens=10**9):
    document_sequences = [
        np.split(ids, range(sequence_tokens, len(ids), sequence_tokens)) for ids in documents
    ]
    lengths = np.array(
        [len(sequence) for document in document_sequences for sequence in document], "<i4"
    )
    byte_offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    document_starts = np.cumsum([0, *map(len, document_sequences)], dtype="<i8")
    header = struct.pack(
        "<9sQBQQ", b"MMIDIDX", 1, MEGATRON_TYPES[dtype], len(lengths), len(document_starts)
    )
    prefix.with_suffix(".idx").write_bytes(
        b"".join([header, lengths, byte_offsets, document_starts])
    )
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def write_shards(directory, tokens, split_offsets=(), version=1):
    magic, dtype, _ = LLM_C[version]
    directory.mkdir(exist_ok=True)
    for shard_index, (start, end) in enumerate(pairwise([0, *split_offsets, len(tokens)])):
        header = struct.pack("<3i", magic, version, end - start).ljust(1024, b"\0")
        ids = np.array(tokens[start:end], dtype)
        (directory / f"shard_{shard_index:06}.bin").write_bytes(header + ids.tobytes())
    return directory
