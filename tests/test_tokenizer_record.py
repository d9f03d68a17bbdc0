"""Training, resumes, stages and `eval` identify a tokenizer by its content."""

import shutil

import h5py
import numpy as np
import pytest
from harness import Job, expect_input_error, make_random_documents, run_longship, write_tokens
from hf_files import export_model, make_import_job, make_random_model, read_config, write_model
from tokenizer_records import (
    END_ID,
    TURN_END_ID,
    VOCABULARY,
    make_tokenizer_json,
    read_json,
    write_files,
    write_recorded_tokens,
    write_tokenizer_directory,
)

WITH_THINK = {"added_tokens": ("</s>", "<|end|>", "<think>")}
RETRAINED = {"vocab": VOCABULARY | {"a": 1, "b": 0}}
CHANGES = {
    "retrained": (RETRAINED, 'id 0 is "a" in the first and "b" in the second'),
    "merges": ({"merges": ["b c", "a b"]}, "merges"),
    "normalizer": ({"normalizer": {"type": "Lowercase"}}, "normalizer"),
    "added-token": (WITH_THINK, 'only the second has id 7, "<think>"'),
}


def write_data(directory, name, template=None, stop_token_ids=(END_ID,), **keys):
    """Every tokenizer that this writes has the same path, which is then deleted."""
    tokenizer = write_tokenizer_directory(directory / "tokenizer", **keys)
    path = write_recorded_tokens(directory / name, tokenizer, template, stop_token_ids)
    shutil.rmtree(tokenizer)
    return path


def write_pretrained_model(directory, **keys):
    model = write_model(directory, *make_random_model(vocab_size=16, eos_token_id=END_ID))
    return write_tokenizer_directory(model, **keys)


def write_llm_c_shard(path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 40
    path.write_bytes(header.tobytes() + np.array([50256, 1, 2, 3] * 10, "<u2").tobytes())
    return path


@pytest.mark.parametrize("change", CHANGES)
def test_train_rejects_two_tokenizers_of_one_name(job, change):
    keys, difference = CHANGES[change]
    first, second = write_data(job.directory, "a.h5"), write_data(job.directory, "b.h5", **keys)
    for settings in (
        {"data.train": [first, second]},
        {"data.train": [{"path": path, "weight": 1} for path in (first, second)]},
        {"data.train": first, "data.valid": second},
    ):
        message = job.expect_error(settings)
        assert all(part in message for part in (str(first), str(second), difference))


@pytest.mark.sanitize
def test_train_accepts_one_tokenizer_saved_again_under_another_name(job):
    normalizer = {"type": "Lowercase"}
    first = write_data(job.directory, "a.h5", normalizer=normalizer)
    resaved = write_tokenizer_directory(
        job.directory / "resaved",
        normalizer={"type": "Sequence", "normalizers": [normalizer]},
        merges=[["a", "b"], ["b", "c"]],
        ignore_merges=False,
        continuing_subword_prefix="",
    )
    second = write_recorded_tokens(job.directory / "b.h5", resaved)
    assert job.train({"data.train": [first, second]}, ranks=2).stderr.count("tokenizer") == 0


@pytest.mark.sanitize
def test_train_reads_a_vocabulary_with_null_characters(tmp_path):
    vocabulary = VOCABULARY | {"\0": 5, "\1" + "0": 6, "\\u0000": 7}
    model = write_pretrained_model(tmp_path / "model", vocab=vocabulary)
    job = make_import_job(tmp_path, model)
    swapped = write_data(tmp_path, "a.h5", vocab=vocabulary | {"\0": 6, "\1" + "0": 5})
    assert "id 5 is" in job.expect_error({"data.train": swapped})
    copy = write_tokenizer_directory(tmp_path / "copy", vocab=vocabulary, fuse_unk=False)
    job.train({"data.train": write_recorded_tokens(tmp_path / "b.h5", copy)})
    assert (
        "\0"
        in read_json(export_model(job, "--tokenizer", copy) / "tokenizer.json")["model"]["vocab"]
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("has_model_more", [False, True])
def test_export_has_the_larger_of_two_nested_tokenizers(tmp_path, has_model_more):
    model = write_pretrained_model(tmp_path / "model", **(WITH_THINK if has_model_more else {}))
    data_keys = {} if has_model_more else WITH_THINK
    data = write_data(tmp_path, "a.h5", "chat", [TURN_END_ID], **data_keys)
    job = make_import_job(tmp_path, model, {"data.train": data})
    job.train()
    directory = export_model(job)
    assert read_json(directory / "tokenizer.json") == make_tokenizer_json(**WITH_THINK)
    assert (directory / "chat_template.jinja").read_text() == "chat"
    assert read_config(directory)["eos_token_id"] == [END_ID, TURN_END_ID]


@pytest.mark.parametrize(
    "keys", [RETRAINED, {"added_tokens": ("</s>", "<think>")}, {"merges": ["b c", "a b"]}]
)
def test_stage_and_eval_reject_another_tokenizer_of_the_same_name(job, keys):
    job.train({"data.train": write_data(job.directory, "a.h5")})
    other = write_data(job.directory, "b.h5", **keys)
    stage = make_import_job(job.directory / "stage", job.run, {"data.train": other})
    assert "b.h5 has the tokenizer" in stage.expect_error()
    assert "b.h5 has the tokenizer" in expect_input_error("eval", job.run, f"data.valid={other}")


def test_data_tokenizer_replaces_the_models_with_its_template_and_stop_tokens(tmp_path):
    model = write_pretrained_model(tmp_path / "model", files={"chat_template.jinja": "old"})
    data = write_data(tmp_path, "a.h5", stop_token_ids=[TURN_END_ID], **RETRAINED)
    job = make_import_job(
        tmp_path, model, {"data.train": data, "data.tokenizer": tmp_path / "tokenizer"}
    )
    job.train()
    directory = export_model(job)
    assert read_json(directory / "tokenizer.json") == make_tokenizer_json(**RETRAINED)
    assert not (directory / "chat_template.jinja").exists()
    assert read_config(directory)["eos_token_id"] == TURN_END_ID


def test_resume_compares_data_tokenizer_by_content(job):
    tokenizer = write_tokenizer_directory(job.directory / "first")
    job.train({"data.tokenizer": tokenizer, "run.stop_at": 1})
    other = write_tokenizer_directory(job.directory / "other", **RETRAINED)
    assert 'id 0 is "a"' in job.expect_error({"data.tokenizer": other})
    job.train({"data.tokenizer": tokenizer.rename(job.directory / "moved")})
    assert read_json(export_model(job) / "tokenizer.json") == make_tokenizer_json()


def test_plan_rejects_two_tokenizers(job):
    paths = [write_data(job.directory, "a.h5"), write_data(job.directory, "b.h5", **RETRAINED)]
    assert "b.h5 has the tokenizer" in expect_input_error(
        *job.make_arguments({"data.train": paths}, "plan")
    )


def test_train_rejects_two_chat_templates_but_not_plain_text_beside_one(job):
    first, second = (write_data(job.directory, f"{name}.h5", name) for name in "ab")
    for settings in ({"data.train": [first, second]}, {"data.train": first, "data.valid": second}):
        assert f"{first} and {second} hold conversations in different" in job.expect_error(settings)
    plain = write_data(job.directory, "0.h5", files={"chat_template.jinja": "unused"})
    job.train({"data.train": [plain, first]})
    assert (export_model(job) / "chat_template.jinja").read_text() == "a"


@pytest.mark.sanitize
def test_stages_keep_the_last_chat_template_and_all_stop_tokens(tmp_path):
    named = {"chat_template.jinja": "own", "additional_chat_templates/tool_use.jinja": "tools"}
    source = write_pretrained_model(tmp_path / "model", files=named)
    for index, (template, stop_token_id, expected_templates) in enumerate(
        [(None, 5, ["own", "tools"]), ("a", 6, ["a"]), ("b", 4, ["b"]), (None, 5, ["b"])]
    ):
        files = {"chat_template.jinja": "unused"}
        data = write_data(tmp_path, f"{index}.h5", template, [stop_token_id], files=files)
        job = make_import_job(tmp_path / str(index), source, {"data.train": data})
        job.train()
        source, directory = job.run, export_model(job)
        assert sorted(path.read_text() for path in directory.rglob("*.jinja")) == expected_templates
    assert read_config(directory)["eos_token_id"] == [4, 5, 6]
    assert read_json(directory / "generation_config.json") == {"eos_token_id": [4, 5, 6]}


def test_label_is_resolved_once_at_the_start_of_a_run(job):
    tokenizer = write_tokenizer_directory(job.directory / "tokenizer")
    documents = make_random_documents([50], 7)
    job.settings["data.train"] = write_tokens(
        job.directory / "a.h5", documents, tokenizer=str(tokenizer), vocab_size=7
    )
    job.train({"run.stop_at": 1})
    write_tokenizer_directory(tokenizer, **RETRAINED)
    job.train()
    directory = export_model(job)
    assert read_json(directory / "tokenizer.json") == make_tokenizer_json()
    assert read_json(directory / "generation_config.json") == {"eos_token_id": END_ID}


def test_stop_tokens_of_a_masked_file_without_a_record_are_inferred(job):
    tokenizer = write_tokenizer_directory(job.directory / "tokenizer")
    documents, mask = [[0, 1, TURN_END_ID, 2, 3, END_ID]], [[0, 1, 1, 0, 1, 0]]
    data = write_tokens(job.directory / "a.h5", documents, mask, tokenizer=str(tokenizer))
    job.train({"data.train": data, "model.vocab": 7})
    assert read_config(export_model(job))["eos_token_id"] == TURN_END_ID


def test_train_rejects_a_label_whose_vocabulary_does_not_fit(tmp_path):
    job = make_import_job(tmp_path, write_pretrained_model(tmp_path / "model"))
    data = write_tokens(tmp_path / "a.h5", [[0, 1, 2]], tokenizer="absent", vocab_size=3)
    assert "a.h5 states a vocabulary of 3" in job.expect_error({"data.train": data})
    shard = write_llm_c_shard(tmp_path / "a.bin")
    assert "a.bin states a vocabulary of 50257" in job.expect_error({"data.train": shard})
    mixed = {"data.train": [shard, write_data(tmp_path, "b.h5")]}
    assert "a.bin states a vocabulary of 50257" in Job(tmp_path / "new").expect_error(mixed)


def test_train_rejects_text_beside_token_ids(job):
    text = write_files(job.directory, {"notes.txt": "Some text."}) / "notes.txt"
    unstated = write_tokens(job.directory / "unstated.h5", [[1, 2, 3]])
    for ids in (write_llm_c_shard(job.directory / "a.bin"), job.directory / "tokens.h5", unstated):
        for settings in ({"data.train": [text, ids]}, {"data.train": ids, "data.valid": text}):
            message = job.expect_error({**settings, "model.vocab": 50257})
            assert str(text) in message and str(ids) in message
    job.train({"data.train": [text, unstated], "data.tokenizer": "bytes"})


def test_export_of_llm_c_shards_stops_at_their_delimiter(tmp_path):
    job = Job(tmp_path, {"data.train": write_llm_c_shard(tmp_path / "a.bin"), "model.dim": 8})
    job.train({"train.steps": 1})
    assert read_config(export_model(job))["eos_token_id"] == 50256


def test_token_file_cannot_write_outside_the_export(job):
    data = write_data(job.directory, "a.h5")
    with h5py.File(data, "a") as file:
        for name in (
            "model.safetensors",
            "../outside.jinja",
            "additional_chat_templates/a/b.jinja",
        ):
            file[f"tokenizer/{name}"] = np.ones(3, np.uint8)
    job.train({"data.train": data})
    assert {path.name for path in export_model(job).rglob("*")} == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    }
    assert not (job.directory / "outside.jinja").exists()


@pytest.mark.sanitize
@pytest.mark.parametrize("value", [[-1], ["a"], np.arange(5000)])
def test_inspect_rejects_malformed_stop_tokens(tmp_path, value):
    path = write_tokens(tmp_path / "a.h5", [[1, 2]], stop_token_ids=value)
    assert "stop_token_ids must hold" in run_longship("inspect", path, status=2).stderr
