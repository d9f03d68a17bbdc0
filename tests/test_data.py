"""Data loading: accepted and rejected files, and the order of sequences."""

import bz2
import fcntl
import gzip
import json
import lzma
import re

import h5py
import numpy as np
import pytest
from harness import Job, expect_input_error, make_random_documents, write_tokens
from stored import read_metric

RECORD = json.dumps({"text": "A document."}).encode() + b"\n"

# Each is written under the name notes.txt.
UNSUPPORTED_CONTENT = {
    "empty": (b"", "is empty"),
    "json-lines": (RECORD * 3, "JSON Lines.*longship prepare"),
    "json-lines-from-windows": (b"\xef\xbb\xbf" + RECORD.replace(b"\n", b"\r\n"), "JSON Lines"),
    "json-lines-long": (json.dumps({"text": "word " * 50000}).encode(), "JSON Lines"),
    "gzip": (gzip.compress(RECORD), "gzip.*longship prepare"),
    "bzip2": (bz2.compress(RECORD), "bzip2"),
    "xz": (lzma.compress(RECORD), "xz"),
    "zstd": (b"\x28\xb5\x2f\xfd\x24\x01", "zstd"),
    "parquet": (b"PAR1\x15\x04\x15", "Parquet"),
    "bare-tokens": (np.arange(99, dtype="uint16").tobytes(), "offset 0.*binary.*longship prepare"),
    "utf-16": ("Some text.".encode("utf-16"), "UTF-16.*UTF-8"),
    "megatron": (b"MMIDIDX\0\0\1", "Megatron.*NAME.idx"),
    "git-lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}

# Changes to a valid file of six tokens. None omits a dataset, and @ marks an attribute.
MALFORMED_TOKENS = {
    "no-offsets": ({"offsets": None}, "no dataset /offsets"),
    "matrix": ({"tokens": [[1, 2, 3], [4, 5, 6]]}, "/tokens has 2 dimensions"),
    "floats": ({"offsets": [0.0, 6.0]}, "/offsets must hold integers"),
    "late-start": ({"offsets": [2, 6]}, "starts at 2"),
    "falling": ({"offsets": [0, 4, 3, 6]}, "decreases from 4 to 3 at entry 2"),
    "no-last-offset": ({"offsets": [0, 3]}, "ends at 3.* 6"),
    "offset-past-the-end": ({"offsets": [0, 7]}, "ends at 7.* 6"),
    "short-mask": ({"loss_mask": [1, 1]}, "/loss_mask has 2 entries"),
    "labels-as-mask": ({"loss_mask": [1, 1, -100, 1, 1, 1]}, "-100 at offset 2"),
    "single-tokens": ({"offsets": range(7)}, "no target"),
    "only-first-tokens-count": ({"loss_mask": [1, 0, 0, 1, 0, 0]}, "no target.*loss_mask"),
    "id-of-vocabulary-size": ({"tokens": [1, 2, 3, 4, 67, 6]}, "id 67 at offset 4"),
    "negative-id": ({"tokens": [1, -1, 3, 4, 5, 6]}, "id -1 at offset 1"),
    "id-past-32-bits": ({"tokens": [1, 2**32 + 2, 3, 4, 5, 6]}, "id 4294967298 at offset 1"),
    "vocabulary-as-text": ({"@vocab_size": "67"}, "vocab_size must be an integer"),
}

H5PY_VARIANTS = {
    "small-types": {"tokens": "u1", "offsets": "u2", "mask": "?", "tokenizer": np.bytes_("mine")},
    "big-endian": {"tokens": ">u8", "offsets": ">i4", "mask": ">i2", "user_block": 1024},
    "chunked": {"storage": {"chunks": (5,), "maxshape": (None,)}, "mask": "f4"},
    "gzip": {"storage": {"compression": "gzip", "shuffle": True}, "mask": "?"},
    "large-chunks": {"storage": {"compression": "gzip", "chunks": (2**18,), "maxshape": (None,)}},
    "padded-name": {"tokenizer": np.bytes_("mine  ")},
    "lzf": {"storage": {"compression": "lzf", "fletcher32": True}, "tokenizer": b"mine"},
}


def assert_data_rejected(job, path, expected_pattern, settings=None, **options):
    message = job.expect_error({"data.train": path, **(settings or {})}, **options)
    assert path.name in message
    assert re.search(expected_pattern, message), message


@pytest.mark.sanitize
@pytest.mark.parametrize("name", UNSUPPORTED_CONTENT)
def test_unsupported_content_is_rejected_regardless_of_file_name(job, name):
    content, expected_pattern = UNSUPPORTED_CONTENT[name]
    path = job.directory / "notes.txt"
    path.write_bytes(content)
    assert_data_rejected(job, path, expected_pattern)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", MALFORMED_TOKENS)
def test_malformed_token_file_is_rejected(job, name):
    changes, expected_pattern = MALFORMED_TOKENS[name]
    content = {"tokens": range(6), "offsets": [0, 3, 6], "@vocab_size": 67, **changes}
    with h5py.File(job.directory / "bad.h5", "w") as file:
        for key, value in content.items():
            if value is not None:
                (file.attrs if key.startswith("@") else file)[key.lstrip("@")] = value
    assert_data_rejected(job, job.directory / "bad.h5", expected_pattern)


def test_paths_without_data_are_rejected(job):
    (job.directory / "hollow").mkdir()
    (job.directory / "links").mkdir()
    (job.directory / "links" / "broken").symlink_to("nowhere")
    assert_data_rejected(job, job.directory / "absent.txt", "No such file")
    assert_data_rejected(job, job.directory / "a.txt,b.txt", r"a list of paths is written \[a, b\]")
    assert_data_rejected(job, job.directory / "*.txt", "no file matches")
    assert_data_rejected(job, job.directory / "hollow", "no file")
    assert_data_rejected(job, job.directory / "links", "broken: No such file")


@pytest.mark.sanitize
@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_corrupt_token_file_is_rejected(job, compression):
    path = job.directory / "damaged.h5"
    with h5py.File(path, "w") as file:
        tokens = file.create_dataset("tokens", data=np.arange(999) % 9, compression=compression)
        file["offsets"] = [0, 999]
        file.attrs["vocab_size"] = 9
        chunk_offset = tokens.id.get_chunk_info(0).byte_offset
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-1])
    assert_data_rejected(job, path, "corrupt or incomplete")
    path.write_bytes(
        original_bytes[:chunk_offset] + b"\xff" * 8 + original_bytes[chunk_offset + 8 :]
    )
    assert_data_rejected(job, path, "cannot read tokens from offset 0")


def test_tokenizer_mismatch_is_rejected(job):
    text = job.directory / "notes.txt"
    text.write_text("Some text.")
    other = write_tokens(job.directory / "other.h5", [[1, 2, 3]], tokenizer="gpt2")
    assert_data_rejected(job, text, '"bytes".*"gpt2"', {"data.train": [text, other]})
    assert_data_rejected(job, text, '"bytes".*"gpt2"', {"data.tokenizer": "gpt2"})
    assert_data_rejected(job, text, "258.* 256", {"model.vocab": 256})


@pytest.mark.parametrize(("fraction", "split_name"), [(0.01, "validation"), (0.99, "training")])
def test_valid_fraction_with_empty_split_is_rejected(job, fraction, split_name):
    message = job.expect_error({"data.valid_fraction": fraction})
    assert f"none for {split_name}: change it (0.083 holds out one)" in message


def test_valid_fraction_of_single_document_is_rejected(job):
    (job.directory / "book.txt").write_text("Call me Ishmael.")
    assert_data_rejected(
        job, job.directory / "book.txt", "one document", {"data.valid_fraction": 0.5}
    )


@pytest.mark.parametrize("expected_error", ["No such file", "is empty", "id 67 at offset 2"])
def test_two_ranks_report_data_error_once(job, expected_error):
    path = job.directory / "bad.h5"
    if expected_error == "is empty":
        path.touch()
    elif expected_error != "No such file":
        write_tokens(path, [[1, 2, 67]], vocab_size=67)
    assert_data_rejected(job, path, expected_error, ranks=2)


@pytest.fixture
def late_invalid_token_file(job):
    """A file too large to validate at startup. Unshuffled, its invalid id is in sequence 4."""
    path, length = job.directory / "large.h5", 2**25
    with h5py.File(path, "w") as file:
        file.create_dataset("tokens", (length,), "int32", chunks=(4096,))[110] = 67
        file["offsets"] = [0, length]
        file.attrs["vocab_size"] = 67
    return path


def test_invalid_token_read_by_one_rank_is_reported_once(job, late_invalid_token_file):
    assert_data_rejected(
        job, late_invalid_token_file, "id 67 at offset 110", {"data.shuffle": False}, ranks=2
    )
    assert "id 67 at offset 110" in expect_input_error(
        "inspect", late_invalid_token_file, "--verify"
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_invalid_validation_token_is_rejected_at_startup(job, late_invalid_token_file, ranks):
    assert "id 67 at offset 110" in job.expect_error(
        {"data.valid": late_invalid_token_file}, ranks=ranks
    )
    assert not job.run.exists()


def test_skipped_step_ignores_invalid_token(job, late_invalid_token_file):
    unshuffled = {"data.train": late_invalid_token_file, "data.shuffle": False}
    job.train({**unshuffled, "train.steps": 3, "data.skip_steps": [2]})
    assert read_metric(job, "targets") == [64, 0, 64]


@pytest.mark.sanitize
def test_all_h5py_storage_variants_train_identically(tmp_path):
    documents = make_random_documents([40, 0, 9, 1, 70, 13])
    masks = [document % 3 > 0 for document in documents]
    tokens, mask = np.concatenate(documents), np.concatenate(masks)
    offsets = np.cumsum([0, *map(len, documents)])
    settings = {"train.epochs": 1, "data.tokenizer": "mine", "data.seq_len": 69}
    reference = Job(tmp_path, settings)
    reference.train(
        {"data.train": write_tokens(tmp_path / "a.h5", documents, masks, vocab_size=67)}
    )
    assert sum(read_metric(reference, "targets")) == sum(
        document_mask[1:].sum() for document_mask in masks
    )

    for name, variant in H5PY_VARIANTS.items():
        job, storage = Job(tmp_path / name, settings), variant.get("storage", {})
        with h5py.File(
            job.directory / "tokens.h5", "w", userblock_size=variant.get("user_block")
        ) as file:
            file.create_dataset("tokens", dtype=variant.get("tokens"), data=tokens, **storage)
            file.create_dataset("offsets", dtype=variant.get("offsets"), data=offsets, **storage)
            file.create_dataset("loss_mask", data=mask.astype(variant.get("mask", "i1")), **storage)
            file.attrs.update(vocab_size=np.uint8(67), tokenizer=variant.get("tokenizer", "mine"))
        job.train()
        assert read_metric(job, "loss") == read_metric(reference, "loss"), name


def test_token_file_is_read_without_locking(job):
    with open(job.directory / "tokens.h5") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        job.train()
    assert len(job.read_metrics()) == 2


@pytest.mark.sanitize
def test_text_directory_trains_as_byte_tokens(tmp_path):
    texts = {"B.txt": "Sorted first.\r\n", "a/deep.md": "naïve " * 9, "b.py": "x = 1\n"}
    (tmp_path / "texts" / "a").mkdir(parents=True)
    for name, text in {**texts, ".hidden": "secret", "__init__.py": "", "a/empty": ""}.items():
        (tmp_path / "texts" / name).write_bytes(text.encode())
    documents = [[256, *text.encode(), 257] for text in texts.values()]
    tokens = write_tokens(tmp_path / "same.h5", documents, vocab_size=258)
    from_text, from_tokens = (Job(tmp_path / name, {"train.rows": 1}) for name in ("x", "y"))
    stderr = from_text.train({"data.train": tmp_path / "texts"}).stderr
    from_tokens.train({"data.train": tokens})
    assert stderr.count("skipping 2 empty files") == 1
    assert read_metric(from_text, "loss") == read_metric(from_tokens, "loss")


@pytest.mark.parametrize("packing", ["fit", "split"])
def test_step_batches_are_independent_of_mesh(tmp_path, packing):
    """Two epochs of 13 sequences, 6 per step. A unique target count identifies each sequence."""
    seq_len, target_counts = 170, [i * i for i in range(1, 14)]
    documents = make_random_documents([seq_len + 1] * 13)
    masks = [np.arange(seq_len + 1) <= count for count in target_counts]
    tokens = write_tokens(tmp_path / "rows.h5", documents, masks, vocab_size=67)
    settings = {"data.train": tokens, "data.seq_len": seq_len, "data.packing": packing}
    settings |= {"train.epochs": 2, "train.rows": 6}
    jobs = [Job(tmp_path / f"dp{ranks}", settings) for ranks in (1, 2, 3)]
    for ranks, job in enumerate(jobs, 1):
        job.train(ranks=ranks)
        assert read_metric(job, "targets") == read_metric(jobs[0], "targets")
        assert read_metric(job, "loss") == pytest.approx(read_metric(jobs[0], "loss"), rel=1e-5)
    targets = read_metric(jobs[0], "targets")
    assert len(targets) == 5
    assert sum(target_counts) - sum(targets[:2]) in target_counts
    assert sum(targets) == 2 * sum(target_counts)


@pytest.mark.parametrize("sequence_count", [1, 5])
def test_validation_with_uneven_sequence_count_equals_one_rank(tmp_path, sequence_count):
    valid = write_tokens(
        tmp_path / "valid.h5", make_random_documents(range(20, 20 + sequence_count), seed=1)
    )
    losses = []
    for ranks in (1, 4):
        job = Job(tmp_path / f"dp{ranks}", {"data.valid": valid, "train.rows": 4})
        job.train(ranks=ranks)
        losses.append(job.read_metrics()[-1]["valid_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_eval_covers_every_pair_once(job):
    documents = make_random_documents([2, 1, 33, 34, 100, 7], seed=1)
    job.train()

    def evaluate(name, subset, settings=None, **options):
        path = write_tokens(job.directory / name, subset)
        result = job.evaluate({"data.valid": path, **(settings or {})}, **options)
        assert result["targets"] == sum(len(document) - 1 for document in subset)
        return result["loss"] * result["targets"]

    partial_loss_sum = evaluate("front.h5", documents[:3]) + evaluate("back.h5", documents[3:])
    training_only = {"data.packing": "split", "data.document_mask": False}
    assert evaluate("all.h5", documents, training_only, ranks=2) == pytest.approx(
        partial_loss_sum, rel=1e-5
    )


@pytest.mark.parametrize("packing", ["fit", "split"])
@pytest.mark.parametrize("seq_len", [1, 7, 64])
def test_epochs_train_on_every_pair(job, packing, seq_len):
    tokens = write_tokens(
        job.directory / "few.h5", make_random_documents([9, 1, 23, 2]), vocab_size=67
    )
    settings = {"data.train": tokens, "data.packing": packing, "data.seq_len": seq_len}
    job.train({**settings, "train.epochs": 3, "train.rows": 4})
    assert sum(read_metric(job, "targets")) == read_metric(job, "tokens")[-1] == 3 * 31
    assert min(read_metric(job, "targets")) > 0


def test_validation_split_is_independent_of_seed(tmp_path):
    train_target_counts, valid_target_counts = [], []
    for seed in (0, 1):
        job = Job(tmp_path / str(seed), {"data.valid_fraction": 0.25, "train.seed": seed})
        job.train({"train.epochs": 1})
        train_target_counts.append(sum(read_metric(job, "targets")))
        valid_target_counts.append(job.evaluate()["targets"])
    assert valid_target_counts[0] == valid_target_counts[1] > 0
    with h5py.File(job.directory / "tokens.h5") as file:
        assert (
            train_target_counts[0] + valid_target_counts[0] == (np.diff(file["offsets"]) - 1).sum()
        )
