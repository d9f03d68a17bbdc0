"""Mismatches between ranks, and data changed since the checkpoint, are reported and rejected."""

import os
import re
import shutil
import subprocess

import h5py
import numpy as np
import pytest
from corpora import write_megatron, write_shards
from harness import LONGSHIP, Job, expect_input_error, make_random_documents, write_tokens
from stored import assert_same_run, snapshot_directory

LENGTHS = [30, 50, 20]


def expect_mpmd_error(*commands):
    """Runs one MPI job with a separate command per rank, and returns its error message."""
    arguments = [word for command in commands for word in (":", "-np", 1, *command)][1:]
    return expect_input_error("--oversubscribe", "--bind-to", "none", *arguments, program="mpirun")


@pytest.mark.sanitize
def test_config_mismatch_reports_ranks_and_keys(job):
    base_command = [LONGSHIP, *job.make_arguments()]
    changed_command = [LONGSHIP, *job.make_arguments({"optimizer.lr": 0.5, "train.seed": 7})]
    assert (
        "rank 0 and ranks 1, 3 have different configs: only rank 0 has optimizer.lr=0.01, "
        "train.seed=0; only rank 1 has optimizer.lr=0.5, train.seed=7."
    ) in expect_mpmd_error(base_command, changed_command, base_command, changed_command)
    assert not job.run.exists()


def test_command_or_flag_mismatch_reports_ranks(job):
    base_command = [LONGSHIP, *job.make_arguments()]
    assert "only rank 1 has --rewind 1." in expect_mpmd_error(
        base_command, [*base_command, "--rewind", 1]
    )
    message = expect_mpmd_error(base_command, [LONGSHIP, *job.make_arguments(name="eval")])
    assert "only rank 0 has `train`; only rank 1 has `eval`" in message
    assert not job.run.exists()


def test_build_mismatch_reports_build_ids(job):
    notes = subprocess.check_output(["readelf", "-n", LONGSHIP], text=True)
    build_id = bytes.fromhex(re.search(r"Build ID: (\w+)", notes)[1])
    changed_program = job.directory / "longship"
    changed_program.write_bytes(LONGSHIP.read_bytes().replace(build_id, build_id[::-1]))
    changed_program.chmod(0o755)
    message = expect_mpmd_error(
        [LONGSHIP, *job.make_arguments()], [changed_program, *job.make_arguments()]
    )
    assert (
        f"rank 0 has build id {build_id.hex()}; only rank 1 has build id {build_id[::-1].hex()}"
        in message
    )
    assert not job.run.exists()


def write_corpus(directory, file_format, is_edited=False):
    """Writes three files, and returns the second's path. `is_edited` changes one token in it."""
    directory.mkdir(parents=True, exist_ok=True)
    documents = [ids + 33 for ids in make_random_documents(LENGTHS)]
    documents[1][25] += is_edited
    if file_format == "llm.c":
        write_shards(directory, np.concatenate(documents), [30, 80])
        return directory / "shard_000001.bin"
    for name, ids in zip("abc", documents, strict=True):
        if file_format == "txt":
            (directory / f"{name}.txt").write_bytes(bytes(ids.tolist()))
        elif file_format == "h5":
            write_tokens(directory / f"{name}.h5", [ids])
        else:
            write_megatron(directory / name, [ids])
    return directory / f"b.{file_format}"


@pytest.mark.parametrize("key", ["data.train", "data.valid"])
def test_data_mismatch_reports_ranks_and_file(job, key):
    for node in (0, 1):
        write_corpus(job.directory / f"node-{node}" / "corpus", "h5", is_edited=node)
    arguments = [LONGSHIP, *job.make_arguments({key: "corpus", "model.vocab": 258})]
    message = expect_mpmd_error(
        *(["-wdir", job.directory / f"node-{n}", *arguments] for n in (0, 1))
    )
    assert "rank 0 and rank 1 have different" in message
    assert re.findall(r"corpus/\S+h5", message) == ["corpus/b.h5"] * 2
    assert not job.run.exists()


def test_missing_shard_is_reported_before_collective_scan(job):
    for node in (0, 1):
        (job.directory / f"node-{node}").mkdir()
        shard = write_corpus(job.directory / f"node-{node}" / "corpus", "llm.c")
    shard.unlink()
    arguments = [LONGSHIP, *job.make_arguments({"data.train": "corpus"})]
    message = expect_mpmd_error(
        *(["-wdir", job.directory / f"node-{n}", *arguments] for n in (0, 1))
    )
    assert "only rank 0 has corpus/shard_000001.bin of 50 tokens" in message


def train_first_step(directory, file_format):
    """Returns a job stopped after step 1 of 2, and the path of its second data file."""
    settings = {"data.train": directory / "corpus", "model.vocab": 258, "model.dim": 16}
    job, second_file = Job(directory, settings), write_corpus(directory / "corpus", file_format)
    job.train({"run.stop_at": 1})
    return job, second_file


@pytest.mark.parametrize("file_format", ["txt", "h5", "bin", "llm.c"])
def test_resume_rejects_changed_token_unless_allowed(tmp_path, file_format):
    job, second_file = train_first_step(tmp_path, file_format)
    before = snapshot_directory(job.run)
    write_corpus(second_file.parent, file_format, is_edited=True)
    assert f"was saved: {second_file} has changed. Restore" in job.expect_error()
    assert snapshot_directory(job.run) == before
    assert "starts again" not in job.train({"run.allow_changes": ["data.train"]}).stderr


@pytest.mark.sanitize
def test_resume_reports_added_removed_copied_and_masked_files(tmp_path):
    job, second_file = train_first_step(tmp_path, "h5")
    backup_file, last_file = second_file.rename(tmp_path / "kept"), second_file.with_name("z.h5")
    assert f": {second_file} is missing." in job.expect_error()
    shutil.copy(backup_file, last_file)
    assert "c.h5 is out of order" in job.expect_error()
    shutil.copy(backup_file, second_file)
    assert f": {last_file} is out of order, or a copy" in job.expect_error()
    write_tokens(last_file, make_random_documents([9]))
    with h5py.File(second_file, "r+") as file:
        file["loss_mask"] = np.arange(50) != 7
    assert f": {second_file} has changed, {last_file} is new." in job.expect_error()


def test_resume_accepts_renamed_touched_or_repacked_file(tmp_path):
    job, second_file = train_first_step(tmp_path / "broken", "h5")
    reference, _ = train_first_step(tmp_path / "unbroken", "h5")
    with h5py.File(second_file) as old, h5py.File(second_file.with_name("bb.h5"), "w") as new:
        new.create_dataset("tokens", data=old["tokens"][...].astype("u1"), compression="gzip")
        new["offsets"] = old["offsets"][...]
    second_file.unlink()
    os.utime(second_file.with_name("a.h5"), (0, 0))
    job.train()
    reference.train()
    assert_same_run(job, reference)


@pytest.mark.parametrize(
    ("token_count", "position"),
    [(10**5, 1500), pytest.param(2**33, 2**33 - 1, marks=pytest.mark.slow)],
)
def test_change_is_detected_in_small_and_large_corpus(job, token_count, position):
    path = job.directory / "tokens.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("tokens", (token_count,), "u1", chunks=(4096,))
        file["offsets"] = [0, 100, token_count]
        file.attrs["vocab_size"] = 67
    job.train({"run.stop_at": 1})
    with h5py.File(path, "r+") as file:
        file["tokens"][position] = 1
    assert f"{path} has changed" in job.expect_error()


def test_warm_start_rejects_carrying_position_into_changed_data(tmp_path):
    job, second_file = train_first_step(tmp_path, "txt")
    write_corpus(second_file.parent, "txt", is_edited=True)
    warm_start = {"run.dir": tmp_path / "stage", "model.from": job.list_checkpoints()[0]}
    assert f"{second_file} has changed" in job.expect_error({**warm_start, "train.carry": ["data"]})


def test_data_digests_are_stable(tmp_path):
    """If the digests changed, every existing run would reject its data on resume."""
    texts = [tmp_path / "large.txt", tmp_path / "small.txt"]
    texts[0].write_text("".join(f"{number}\n" for number in range(20000)))
    texts[1].write_text("A longship is a ship that is long.\n")
    job = Job(tmp_path, {"data.train": texts, "train.steps": 1})
    job.train()
    with h5py.File(job.list_checkpoints()[0] / "index.h5") as index:
        lines = index["manifest/data_files"][...].tobytes().decode().splitlines()
    assert lines == [
        f"788b7b31dd3e521c 67384722cb599e09 {texts[0]}",
        f"d583b711e5efd9e9 d583b711e5efd9e9 {texts[1]}",
    ]
