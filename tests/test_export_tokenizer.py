"""An export carries what training used, and transformers reads it as `prepare` did."""

import json
import logging

import numpy as np
import pytest
from harness import Job, expect_input_error, run_longship
from hf_files import export_model, make_import_job, make_random_model, read_config, write_model
from preparing import PYTHON, TEMPLATE, Workspace, encode_json_lines, read_documents
from stored import write_non_finite_checkpoint
from tokenizer_records import (
    END_ID,
    TURN_END_ID,
    VOCABULARY,
    make_tokenizer_json,
    read_json,
    write_recorded_tokens,
    write_tokenizer_directory,
)

MODEL_TYPES = {
    "llama": {},
    "mistral": {"model.window": 8},
    "qwen2": {"model.qkv_bias": True},
    "qwen3": {"model.qk_norm": True},
    "qwen2_moe": {"model.moe.experts": 2, "model.moe.top_k": 1},
}
CHAT = [{"role": "user", "content": "the ship"}, {"role": "assistant", "content": "sails"}]


@pytest.fixture(scope="module")
def chat_job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("chat"))
    tokenizer = write_tokenizer_directory(job.directory / "tokenizer")
    job.train(
        {"data.train": write_recorded_tokens(job.directory / "a.h5", tokenizer, "a", [TURN_END_ID])}
    )
    return job


@pytest.fixture
def load_tokenizer(caplog):
    """Loads with transformers, and fails on any warning."""
    from transformers import AutoConfig, AutoTokenizer

    def load(directory, **options):
        caplog.clear()
        AutoConfig.from_pretrained(directory)
        tokenizer = AutoTokenizer.from_pretrained(directory, **options)
        assert caplog.messages == []
        return tokenizer

    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    yield load
    logger.removeHandler(caplog.handler)


def train_on_tokenizer(directory, tokenizer, model_type):
    job = Job(directory, {**MODEL_TYPES[model_type], "train.steps": 1})
    job.train({"data.train": write_recorded_tokens(directory / "a.h5", tokenizer)})
    exported = export_model(job)
    assert read_config(exported)["model_type"] == model_type
    return exported


def test_force_removes_stale_tokenizer_files_and_keeps_others(job, chat_job):
    stale = {"additional_chat_templates/tool_use.jinja": "x", "merges.txt": "x", "notes.txt": "x"}
    directory = write_tokenizer_directory(job.directory / "export", stale)
    run_longship("export", chat_job.run, directory, "--force")
    assert not {"additional_chat_templates", "merges.txt"} & {p.name for p in directory.iterdir()}
    job.train()
    names = {path.name for path in export_model(job, "--force").iterdir()}
    assert names == {"config.json", "model.safetensors", "notes.txt"}


@pytest.mark.parametrize(
    "keys",
    [
        {"vocab": VOCABULARY | {"a": 1, "b": 0}},
        {"added_tokens": ["</s>"]},
        {"added_tokens": ["</s>", "<|end|>", *map(str, range(10))]},
        {"normalizer": {"type": "NFC"}},
    ],
)
def test_export_rejects_a_tokenizer_that_contradicts_the_record(chat_job, tmp_path, keys):
    other = write_tokenizer_directory(tmp_path / "other", **keys)
    assert str(other) in expect_input_error(
        "export", chat_job.run, tmp_path / "out", "--tokenizer", other
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.sanitize
def test_requested_tokenizer_does_not_replace_the_trained_template(chat_job, tmp_path):
    keys = {"added_tokens": ["</s>", "<|end|>", "<think>"]}
    other = write_tokenizer_directory(tmp_path / "other", {"chat_template.jinja": "b"}, **keys)
    run_longship("export", chat_job.run, tmp_path / "out", "--tokenizer", other)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "a"
    assert read_json(tmp_path / "out/tokenizer.json") == make_tokenizer_json(**keys)


def test_model_of_bytes_takes_only_a_tokenizer_of_bytes(job):
    (job.directory / "book.txt").write_text("Call me Ishmael.")
    job.train({"data.train": job.directory / "book.txt"})
    other = write_tokenizer_directory(job.directory / "other")
    assert "not bytes" in expect_input_error(
        "export", job.run, job.directory / "out", "--tokenizer", other
    )
    write_tokenizer_directory(other, vocab={f"<0x{byte:02X}>": byte for byte in range(256)})
    directory = export_model(job, "--tokenizer", other)
    assert (directory / "tokenizer.json").exists()
    assert read_config(directory)["eos_token_id"] == 257


def test_stop_tokens_are_added_to_existing_generation_settings(tmp_path):
    model = write_model(tmp_path / "model", *make_random_model(vocab_size=16))
    settings = '{"temperature": 0.60, "eos_token_id": %s,\n "top_k": 7}'
    write_tokenizer_directory(model, {"generation_config.json": settings % f"[\n{END_ID}\n]"})
    tokenizer = write_tokenizer_directory(tmp_path / "tokenizer")
    data = write_recorded_tokens(tmp_path / "a.h5", tokenizer, "a", [TURN_END_ID])
    job = make_import_job(tmp_path, model, {"data.train": data})
    job.train()
    expected = settings % [END_ID, TURN_END_ID]
    assert (export_model(job) / "generation_config.json").read_text() == expected


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_export_rejects_non_finite_weights(tmp_path, dtype, value):
    checkpoint = write_non_finite_checkpoint(tmp_path / "step", value)
    message = expect_input_error("export", checkpoint, tmp_path / "export", "--dtype", dtype)
    assert "model.norm.weight" in message and "must be finite" in message
    assert [path.name for path in tmp_path.iterdir()] == ["step"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("class_name", [None, "PreTrainedTokenizerFast", "GPT2Tokenizer"])
def test_transformers_tokenises_an_export_as_its_source(
    tmp_path, load_tokenizer, model_type, class_name
):
    from transformers import GPT2Tokenizer, PreTrainedTokenizerFast

    # Each of the three sets of rules yields different ids: the file's, GPT-2's and Qwen2's.
    vocabulary = VOCABULARY | {"1": 5, "11": 6, "A": 7}
    settings = {"eos_token": "</s>", "tokenizer_class": class_name}
    source = write_tokenizer_directory(
        tmp_path / "tokenizer",
        {"tokenizer_config.json": {key: value for key, value in settings.items() if value}},
        vocab=vocabulary,
        merges=["a b", "1 1"],
        normalizer={"type": "Lowercase"},
    )
    source_class = GPT2Tokenizer if class_name == "GPT2Tokenizer" else PreTrainedTokenizerFast
    expected = source_class.from_pretrained(source)("Ab11").input_ids
    assert expected == ([7, 1, 6] if class_name == "GPT2Tokenizer" else [3, 6])
    directory = train_on_tokenizer(tmp_path, source, model_type)
    assert load_tokenizer(directory)("Ab11").input_ids == expected


@pytest.mark.slow
def test_pinned_class_also_loads_with_trust_remote_code(tmp_path, load_tokenizer, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    source = write_tokenizer_directory(tmp_path / "tokenizer", normalizer={"type": "Lowercase"})
    directory = train_on_tokenizer(tmp_path, source, "qwen2")
    assert load_tokenizer(directory, trust_remote_code=True)("Ab").input_ids == [3]


def test_transformers_advises_no_regex_fix_for_a_large_vocabulary(tmp_path, load_tokenizer):
    vocabulary = VOCABULARY | {str(index): index for index in range(5, 100_001)}
    tokenizer = make_tokenizer_json(vocab=vocabulary) | {"pre_tokenizer": {"type": "Whitespace"}}
    source = write_tokenizer_directory(tmp_path / "tokenizer", {"tokenizer.json": tokenizer})
    job = Job(tmp_path, {"model.window": 8, "model.dim": 8, "model.vocab": 100_003})
    job.train({"data.tokenizer": source, "train.steps": 1, "data.seq_len": 4})
    assert load_tokenizer(export_model(job))("ab c").input_ids == [3, 2]


def train_on_conversation(directory, step_count):
    """With a template that is not the tokenizer's, and ends turns with another token than its."""
    workspace = Workspace(directory)
    settings = {"eos_token": "<|start|>", "chat_template": "{{ messages[0].content }}"}
    workspace.write("tiny/tokenizer_config.json", json.dumps(settings))
    workspace.write("tiny/additional_chat_templates/tool_use.jinja", "unused")
    workspace.write("turns.jinja", TEMPLATE)
    workspace.write("chat.jsonl", encode_json_lines([{"messages": CHAT}]))
    words = workspace.make_arguments("chat.jsonl", "--chat-template", "turns.jinja")
    run_longship(*words, cwd=directory, env=PYTHON)
    job = Job(directory, {"data.train": workspace.out, "data.seq_len": 64})
    job.train({"train.steps": step_count, "train.rows": 1})
    return export_model(job), read_documents(workspace.out)[0]


def test_export_has_the_template_and_stop_token_of_prepare(tmp_path, load_tokenizer):
    directory, document = train_on_conversation(tmp_path, 1)
    tokenizer = load_tokenizer(directory)
    ids = tokenizer.apply_chat_template(CHAT, tools=[])["input_ids"]
    assert len(ids) > 10 and ids == document[: len(ids)]
    for name in ("config.json", "generation_config.json"):
        stop_token_ids = np.atleast_1d(read_json(directory / name)["eos_token_id"])
        assert tokenizer.convert_tokens_to_ids("<|end|>") in stop_token_ids


@pytest.mark.peer
def test_generate_stops_after_the_trained_answer(tmp_path, load_tokenizer):
    from transformers import AutoModelForCausalLM

    directory, _ = train_on_conversation(tmp_path, 80)
    tokenizer = load_tokenizer(directory)
    prompt = tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModelForCausalLM.from_pretrained(directory).generate(**prompt, max_new_tokens=30)
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "sails<|end|>"
