"""Checkpoints resume exactly, load on any mesh, and are readable with h5py."""

import os
import subprocess

import h5py
import numpy as np
import pytest
from harness import BUILD, Job, make_random_documents, read_tensors, write_tokens
from stored import (
    STATES,
    assert_same_run,
    copy_run,
    list_saved_steps,
    read_checkpoint_state,
    read_metrics,
)

SCHEDULE = {"train.steps": 10, "optimizer.warmup": 3}
DP2_CP2 = {"parallel.cp": 2}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("ranks", "mesh"), [(1, {}), (4, DP2_CP2)], ids=["one", "dp2-cp2"])
def test_resume_equals_uninterrupted_run(tmp_path, precision, ranks, mesh):
    settings = {**SCHEDULE, **mesh, "train.precision": precision}
    uninterrupted, job = Job(tmp_path / "unbroken", settings), Job(tmp_path / "cut", settings)
    uninterrupted.train(ranks=ranks)
    for stop_at in (2, 6, None):
        job.train({"run.stop_at": stop_at}, ranks=ranks)
    assert list_saved_steps(job) == [2, 6, 10]
    assert_same_run(job, uninterrupted)


@pytest.fixture(scope="module")
def four_rank_job(tmp_path_factory):
    """A job with checkpoints at steps 7 and 10, saved by dp 2 x cp 2."""
    job = Job(tmp_path_factory.mktemp("four"), {**SCHEDULE, "checkpoint.every": 7})
    job.train(DP2_CP2, ranks=4)
    return job


OTHER_MESHES = pytest.mark.parametrize(
    ("ranks", "mesh"),
    [(1, {}), (3, {"parallel.cp": 3}), (4, {"parallel.tp": 2, "parallel.pp": 2})],
    ids=["one", "cp3", "tp2-pp2"],
)


@OTHER_MESHES
def test_resume_on_different_mesh_continues_same_data(tmp_path, four_rank_job, ranks, mesh):
    job = copy_run(four_rank_job, tmp_path, steps=[7])
    with h5py.File(job.list_checkpoints()[0] / "index.h5") as index:
        assert index.attrs["data_epoch"] == 1
    job.train(mesh, ranks=ranks)
    exact_fields, approximate_fields = ("step", "lr", "targets", "tokens"), ("loss", "grad_norm")
    assert read_metrics(job, exact_fields) == read_metrics(four_rank_job, exact_fields)
    np.testing.assert_allclose(
        read_metrics(job, approximate_fields),
        read_metrics(four_rank_job, approximate_fields),
        rtol=1e-5,
    )
    for group in STATES:
        actual = job.read_tensors(group)
        for name, expected in four_rank_job.read_tensors(group).items():
            assert np.linalg.norm(actual[name] - expected) <= 1e-5 * np.linalg.norm(expected), name


@OTHER_MESHES
def test_load_on_different_mesh_preserves_state(tmp_path, four_rank_job, ranks, mesh):
    """A skipped step makes no update, so the state is saved as it was loaded."""
    job = copy_run(four_rank_job, tmp_path, steps=[7])
    job.train({**mesh, "data.skip_steps": [8], "run.stop_at": 8}, ranks=ranks)
    assert list_saved_steps(job) == [7, 8]
    assert read_checkpoint_state(job.list_checkpoints()[1]) == read_checkpoint_state(
        job.list_checkpoints()[0]
    )


def test_h5py_reads_unsharded_tensors_from_moved_checkpoint(tmp_path, four_rank_job, monkeypatch):
    job = copy_run(four_rank_job, tmp_path)
    moved = job.list_checkpoints()[1].rename(tmp_path / "100% moved")
    # Files with the same names in the working directory must not be read.
    monkeypatch.chdir(job.list_checkpoints()[0])
    for group in STATES:
        unsharded = read_tensors(moved / "index.h5", group)
        rank_tensors = [read_tensors(path, group) for path in sorted(moved.glob("rank-*.h5"))]
        assert len(unsharded) == 21
        assert unsharded["model.norm.weight"].shape == (32,)
        assert unsharded["model.embed_tokens.weight"].shape == (67, 32)
        for name, tensor in unsharded.items():
            assert tensor.dtype == np.float32
            shards = [tensors[name] for tensors in rank_tensors if name in tensors]
            assert np.array_equal(tensor, np.concatenate(shards))
    with h5py.File(moved / "index.h5") as index:
        assert (index.attrs["format_version"], index.attrs["step"]) == (1, 10)
        assert "seq_len: 32" in index.attrs["config"]


def test_h5py_reads_missing_shard_as_nan(tmp_path, four_rank_job):
    job = copy_run(four_rank_job, tmp_path)
    (job.list_checkpoints()[-1] / "rank-00001.h5").unlink()
    assert list(np.flatnonzero(np.isnan(job.read_tensors()["model.norm.weight"]))) == [
        *range(8, 16)
    ]


def test_save_and_load_support_empty_shards(tmp_path):
    tokens = write_tokens(
        tmp_path / "three.h5", make_random_documents([40, 30], vocab=3), vocab_size=3
    )
    settings = {"data.train": tokens, "train.steps": 3, "data.skip_steps": [2]}
    job = Job(tmp_path, settings)
    job.train({"run.stop_at": 1}, ranks=8)
    job.train({"run.stop_at": 2}, ranks=8)
    first, second = job.list_checkpoints()
    assert job.read_tensors()["model.embed_tokens.weight"].shape == (3, 32)
    assert "model.embed_tokens.weight" not in read_tensors(first / "rank-00007.h5", "model")
    assert read_checkpoint_state(second) == read_checkpoint_state(first)


def test_replicas_save_one_copy(tmp_path):
    job = Job(tmp_path, {"parallel.replicas": 2, "run.stop_at": 1})
    job.train(ranks=2)
    assert sorted(os.listdir(job.list_checkpoints()[0])) == ["index.h5", "rank-00000.h5"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["load_restores_tensor_over_2_gib", "load_detects_or_tolerates_each_bit_flip"]
)
def test_slow_save_and_load_unit_case_passes(tmp_path, case):
    """The first case needs 7 GB of memory and of disk. The second corrupts every byte in turn."""
    program = BUILD / "tests" / "test_save_and_load"
    result = subprocess.run([program, case], cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
    assert f"OK ] {case}".encode() in result.stdout
