"""Compares checkpoints and metrics between runs, and injects I/O errors through `LD_PRELOAD`."""

import os
import shutil

import h5py
import numpy as np
import xxhash
from harness import BUILD, ROOT, Job, read_tensors

STATES = ("model", "optimizer/m", "optimizer/v")
DETERMINISTIC_FIELDS = ("step", "loss", "grad_norm", "lr", "targets", "tokens")


def read_checkpoint_state(checkpoint):
    """Returns the shape and bytes of every weight and optimizer moment."""
    return {
        f"{group}/{name}": (tensor.shape, tensor.tobytes())
        for group in STATES
        for name, tensor in read_tensors(checkpoint / "index.h5", group).items()
    }


def read_metrics(job, fields=DETERMINISTIC_FIELDS):
    return [[line[field] for field in fields] for line in job.read_metrics()]


def read_metric(job, field):
    return [line[field] for line in job.read_metrics()]


def list_saved_steps(job):
    return [int(path.name.removeprefix("step-")) for path in job.list_checkpoints()]


def assert_same_run(job, reference):
    assert read_metrics(job) == read_metrics(reference)
    actual, expected = (
        read_checkpoint_state(job.list_checkpoints()[-1]),
        read_checkpoint_state(reference.list_checkpoints()[-1]),
    )
    assert actual.keys() == expected.keys()
    assert [name for name in actual if actual[name] != expected[name]] == []


def copy_run(source, directory, steps=None):
    """Returns a job with a copy of `source`'s run, keeping only the checkpoints of `steps`."""
    job = Job(directory, {"data.train": source.directory / "tokens.h5", **source.settings})
    shutil.rmtree(job.run, ignore_errors=True)
    shutil.copytree(source.run, job.run)
    for step, checkpoint in zip(list_saved_steps(job), job.list_checkpoints(), strict=True):
        if steps is not None and step not in steps:
            shutil.rmtree(checkpoint)
    return job


def write_non_finite_checkpoint(directory, value):
    """Training saves none, so this edits an unsealed checkpoint and its checksum."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", directory)
    with h5py.File(directory / "rank-00000.h5", "a") as file:
        tensor = file["model/model.norm.weight"]
        old_checksum = xxhash.xxh64_intdigest(tensor[...].tobytes())
        tensor[1] = value
        new_checksum = xxhash.xxh64_intdigest(tensor[...].tobytes())
    with h5py.File(directory / "index.h5", "a") as file:
        checksums = file["manifest/checksums"]
        checksums[checksums[...].tolist().index(old_checksum)] = np.uint64(new_checksum)
    return directory


def snapshot_directory(directory):
    """Maps every path under `directory` to its contents, or to False if it is not a file."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def make_fault_injection_env(**settings):
    """Returns the environment for faults/faults.c. For example, at=3 sets FAULT_AT=3."""
    library = BUILD / "tests" / "libfile_faults.so"
    assert library.exists()
    return {
        "LD_PRELOAD": str(library),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        **{f"FAULT_{name.upper()}": str(value) for name, value in settings.items()},
    }
