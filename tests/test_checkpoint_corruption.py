"""A corrupt checkpoint is reported and quarantined, and the run resumes from the previous one."""

import errno
import os
import random
import shutil

import h5py
import pytest
from harness import EMULATED, ROOT, Job, expect_input_error, make_validation_settings
from stored import (
    assert_same_run,
    copy_run,
    list_saved_steps,
    make_fault_injection_env,
    snapshot_directory,
)

CHECKPOINT_FILES = ["index.h5", "rank-00000.h5", "rank-00001.h5"]


@pytest.fixture(scope="module")
def source_job(tmp_path_factory):
    """A 4-step job with checkpoints at steps 1, 2 and 3, saved by two ranks."""
    job = Job(tmp_path_factory.mktemp("source"), {"train.steps": 4, "checkpoint.every": 1})
    job.train({"run.stop_at": 3}, ranks=2)
    return job


@pytest.fixture(scope="module")
def resumed_from_step_2(tmp_path_factory, source_job):
    job = copy_run(source_job, tmp_path_factory.mktemp("reference"), steps=[1, 2])
    job.train()
    return job


def flip_bits(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


def corrupt_tensor(path):
    with h5py.File(path) as file:
        offset = file["optimizer/v/model.norm.weight"].id.get_offset()
    flip_bits(path, offset + 4)


def corrupt_virtual_source(path):
    """Corrupts a virtual dataset's source file name, which only external readers use."""
    flip_bits(path, path.read_bytes().rindex(b"rank-00001.h5") + 9)


def truncate_last_byte(path):
    os.truncate(path, path.stat().st_size - 1)


def zero_second_half(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)


def replace_with_previous_step(path):
    shutil.copy(path.parent.with_name("step-00000002") / path.name, path)


def truncate_to_empty(path):
    os.truncate(path, 0)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_detected_and_skipped(job, path, reference):
    corrupt_files = read_files(path.parent)
    assert f"{path} is corrupt" in expect_input_error("inspect", job.run, "--verify")
    result = job.train()
    assert f"{path} is corrupt" in result.stderr
    assert "resuming after step 2" in result.stdout
    assert read_files(job.run / "checkpoints" / "damaged-1" / "step-00000003") == corrupt_files
    assert_same_run(job, reference)


@pytest.mark.parametrize(
    ("corrupt", "name"),
    [
        (corrupt_tensor, "rank-00001.h5"),
        (corrupt_virtual_source, "index.h5"),
        (zero_second_half, "rank-00000.h5"),
        (replace_with_previous_step, "rank-00001.h5"),
        (truncate_to_empty, "index.h5"),
        *(
            (corrupt, name)
            for corrupt in (truncate_last_byte, os.unlink)
            for name in CHECKPOINT_FILES
        ),
    ],
)
def test_resume_skips_corrupt_checkpoint(tmp_path, source_job, resumed_from_step_2, corrupt, name):
    job = copy_run(source_job, tmp_path)
    path = job.list_checkpoints()[-1] / name
    corrupt(path)
    assert_detected_and_skipped(job, path, resumed_from_step_2)


@pytest.mark.parametrize("trial_count", [6, pytest.param(1000, marks=pytest.mark.slow)])
def test_corrupt_byte_is_detected_at_any_offset(
    tmp_path, source_job, resumed_from_step_2, trial_count
):
    """Half of the trials corrupt index.h5, which is small but has most of the metadata."""
    generator = random.Random(0)
    for _ in range(trial_count):
        job = copy_run(source_job, tmp_path, steps=[2, 3])
        path = job.list_checkpoints()[-1] / generator.choice(["index.h5", *CHECKPOINT_FILES])
        flip_bits(path, generator.randrange(path.stat().st_size), generator.randrange(1, 256))
        assert_detected_and_skipped(job, path, resumed_from_step_2)


def test_all_ranks_skip_checkpoint_that_one_rank_finds_corrupt(tmp_path, source_job):
    job = copy_run(source_job, tmp_path)
    _, second, third = job.list_checkpoints()
    corrupt_tensor(third / "rank-00001.h5")
    truncate_last_byte(second / "index.h5")
    warnings = job.train({"run.stop_at": 3, "checkpoint.keep": 1}, ranks=2).stderr
    for path in (third / "rank-00001.h5", second / "index.h5"):
        assert warnings.count(f"{path} is corrupt") == 1
    assert_same_run(job, source_job)
    assert list_saved_steps(job) == [2, 3]
    quarantined = (job.run / "checkpoints" / "damaged-1").glob("step-*")
    assert sorted(path.name for path in quarantined) == [second.name, third.name]


@pytest.mark.emulated
def test_gpu_resume_skips_corrupt_checkpoint(tmp_path):
    job = Job(tmp_path, {"checkpoint.every": 1, "train.steps": 3, "run.device": "cuda"}, EMULATED)
    job.train({"run.stop_at": 2})
    reference = copy_run(job, tmp_path / "whole")
    corrupt_tensor(job.list_checkpoints()[-1] / "rank-00000.h5")
    assert "resuming after step 1" in job.train().stdout
    reference.program = EMULATED
    reference.train()
    assert_same_run(job, reference)


def test_resume_repeats_last_step_if_final_checkpoint_is_corrupt(tmp_path, resumed_from_step_2):
    job = copy_run(resumed_from_step_2, tmp_path)
    corrupt_tensor(job.list_checkpoints()[-1] / "rank-00000.h5")
    assert "resuming after step 3" in job.train().stdout
    assert_same_run(job, resumed_from_step_2)


def test_resume_without_valid_checkpoint_changes_nothing(tmp_path, source_job):
    job = copy_run(source_job, tmp_path, steps=[2, 3])
    paths = [checkpoint / "rank-00001.h5" for checkpoint in job.list_checkpoints()]
    for path in paths:
        corrupt_tensor(path)
    before = snapshot_directory(job.run)
    assert f"{paths[0]} is corrupt" in job.expect_error(ranks=2)
    assert snapshot_directory(job.run) == before


def test_explicit_corrupt_checkpoint_is_rejected_and_kept(tmp_path, source_job):
    job = copy_run(source_job, tmp_path / "job")
    checkpoint = job.list_checkpoints()[-1]
    flip_bits(checkpoint / "rank-00001.h5", 8)
    before = snapshot_directory(job.run)
    for message in (
        job.expect_error({}, "--rewind", 3),
        Job(tmp_path / "stage").expect_error({"model.from": checkpoint}),
        expect_input_error(
            *job.make_arguments(make_validation_settings(job.directory / "tokens.h5"), "eval")
        ),
        expect_input_error("export", job.run, tmp_path / "export"),
    ):
        assert f"{checkpoint}/rank-00001.h5 is corrupt" in message
    assert snapshot_directory(job.run) == before


@pytest.mark.parametrize("name", ["index.h5", "rank-00001.h5"])
def test_read_error_is_not_treated_as_corruption(tmp_path, source_job, name):
    job = copy_run(source_job, tmp_path)
    path = job.list_checkpoints()[-1] / name
    before = snapshot_directory(job.run)
    message = job.expect_error(env=make_fault_injection_env(path=path, read=errno.EIO))
    assert f"cannot read {path}: Input/output error" in message
    assert snapshot_directory(job.run) == before


@pytest.fixture
def headerless_checkpoint(tmp_path):
    """The oldest checkpoints have no integrity header, so h5py edits to this one go undetected."""
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "unsealed")


def test_newer_format_is_rejected_and_not_quarantined(tmp_path, source_job, headerless_checkpoint):
    with h5py.File(headerless_checkpoint / "index.h5", "r+") as index:
        index.attrs["format_version"] = 2
    job = copy_run(source_job, tmp_path, steps=[2])
    headerless_checkpoint.rename(job.run / "checkpoints" / "step-00000003")
    before = snapshot_directory(job.run)
    assert "format_version 2" in job.expect_error()
    assert snapshot_directory(job.run) == before


@pytest.mark.parametrize(
    ("name", "count", "reason"),
    [
        ("tensors", 2**40, "the limit is 4194304"),
        ("tensors", 2**22, "longer than the file"),
        ("pieces", 2**50, "longer than the file"),
        ("checksums", 2**50, "longer than the file"),
        ("config", 2**31, "the limit is 1073741824"),
    ],
)
def test_oversized_manifest_list_is_rejected_before_reading(
    headerless_checkpoint, name, count, reason
):
    with h5py.File(headerless_checkpoint / "index.h5", "r+") as index:
        manifest = index["manifest"]
        dtype = manifest.pop(name).dtype
        manifest.create_dataset(name, (count,), dtype, chunks=(8,), fletcher32=True)
    assert reason in expect_input_error("inspect", headerless_checkpoint, "--verify")


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("tensors", "rows", 2**62),
        ("tensors", "pieces", 2**40),
        ("tensors", "dimensions", 40),
        ("pieces", "rank", -1),
        ("pieces", "rank", 2**22),
        ("pieces", "first_row", -(2**63)),
        ("pieces", "block_rows", 0),
        ("pieces", "first_checksum", 2**63 - 1),
    ],
)
def test_out_of_range_manifest_field_is_rejected(headerless_checkpoint, name, field, value):
    with h5py.File(headerless_checkpoint / "index.h5", "r+") as index:
        records = index["manifest"][name][...]
        records[field][0] = value
        index["manifest"][name][...] = records
    assert "out of range" in expect_input_error("inspect", headerless_checkpoint, "--verify")


def add_external_link(file, name, external_path):
    file[name] = h5py.ExternalLink(external_path, name)


def add_virtual_dataset(file, name, external_path):
    with h5py.File(external_path) as external_file:
        layout = h5py.VirtualLayout(external_file[name].shape, external_file[name].dtype)
        layout[...] = h5py.VirtualSource(external_file[name])
    file.create_virtual_dataset(name, layout)


def add_external_storage(file, name, external_path):
    with h5py.File(external_path) as external_file:
        values = external_file[name][...]
    file.create_dataset(name, data=values, external=[(f"{external_path}.raw", 0, values.nbytes)])


@pytest.mark.parametrize(
    "add_external_reference", [add_external_link, add_virtual_dataset, add_external_storage]
)
@pytest.mark.parametrize(
    ("file_name", "name"),
    [("index.h5", "manifest/checksums"), ("rank-00000.h5", "model/model.norm.weight")],
)
def test_external_hdf5_reference_is_rejected(
    tmp_path, headerless_checkpoint, add_external_reference, file_name, name
):
    """The external file has the correct values, so following the reference would succeed."""
    external_path = shutil.copy(headerless_checkpoint / file_name, tmp_path / "outside.h5")
    with h5py.File(headerless_checkpoint / file_name, "r+") as file:
        del file[name]
        add_external_reference(file, name, str(external_path))
    assert f"{headerless_checkpoint / file_name} is corrupt" in expect_input_error(
        "inspect", headerless_checkpoint, "--verify"
    )
