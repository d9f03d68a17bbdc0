"""prepare follows transformers' rules for a tokenizer, and records files that reproduce its ids."""

import json
import subprocess
import sys

import h5py
import pytest
import tokenizers
from chatting import (
    SPECIAL_TOKENS,
    import_prepare_module,
    make_chat,
    make_template,
    make_tool,
    write_byte_tokenizer,
)
from harness import ROOT

GREETING = make_chat("Hi", "Hi")
CONTENT_TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


def write_llama_tokenizer(directory):
    """Its class puts a space only before the first segment of a text, and its file before each."""
    vocabulary = ["<unk>", "<s>", "</s>", "▁", "H", "i", "▁H", "▁Hi", "Hi"]
    merges = [("▁", "H"), ("▁H", "i"), ("H", "i")]
    model = tokenizers.models.BPE({v: i for i, v in enumerate(vocabulary)}, merges)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(vocabulary[:3])
    tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"}
    settings["chat_template"] = CONTENT_TEMPLATE
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def write_named_templates(directory):
    (directory / "chat_template.jinja").write_text(CONTENT_TEMPLATE)
    (directory / "additional_chat_templates").mkdir()
    template = "[tools]{{ tools | tojson }}" + CONTENT_TEMPLATE
    (directory / "additional_chat_templates/tool_use.jinja").write_text(template)


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_recorded_files(preparer):
    with h5py.File(preparer.output_path) as file:
        group, names = file["tokenizer"], []
        group.visit(names.append)
        return {n: group[n][...].tobytes() for n in names if isinstance(group[n], h5py.Dataset)}


def encode_with_record(preparer, record):
    """Returns transformers' ids from the recorded files, which must load with no warning."""
    load_files = import_prepare_module("tokenizer_files").load_files
    pretrained, has_warned = load_files(read_recorded_files(preparer))
    assert not has_warned
    return pretrained.apply_chat_template(record["messages"], record.get("tools"))["input_ids"]


@pytest.mark.parametrize(
    ("name", "expected"), [(".", [7, 2, 8, 2]), ("tokenizer.json", [7, 2, 7, 2])]
)
def test_directory_follows_its_class_and_tokenizer_json_does_not(preparer, name, expected):
    write_llama_tokenizer(preparer.tokenizer_path)
    assert preparer.encode([GREETING], tokenizer=preparer.tokenizer_path / name) == [expected]
    assert encode_with_record(preparer, GREETING) == expected


def test_named_template_is_used_and_recorded(preparer):
    write_named_templates(preparer.tokenizer_path)
    record = GREETING | {"tools": [make_tool()]}
    documents = preparer.encode([record, GREETING])
    assert preparer.tokenizer.decode_batch(documents, skip_special_tokens=False) == [
        f"[tools]{json.dumps([make_tool()])}Hi</s>Hi</s>",
        "Hi</s>Hi</s>",
    ]
    assert read_recorded_files(preparer) == read_files(preparer.tokenizer_path)
    assert encode_with_record(preparer, record) == documents[0]


def test_given_template_replaces_every_recorded_one(preparer):
    write_byte_tokenizer(preparer.tokenizer_path, SPECIAL_TOKENS, chat_template="old")
    write_named_templates(preparer.tokenizer_path)
    record = GREETING | {"tools": [make_tool()]}
    preparer.encode([record])
    digest = preparer.read_attribute("tokenizer_digest")
    (ids,) = preparer.encode([record], "--no-eos", template=make_template())
    files = read_recorded_files(preparer)
    assert sorted(files) == ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
    assert b"chat_template" not in files["tokenizer_config.json"]
    assert encode_with_record(preparer, record) == ids
    assert preparer.read_attribute("tokenizer_digest") != digest
    assert preparer.read_attribute("has_conversations") == 1


def test_tokenizer_files_may_have_any_unicode_encoding(preparer):
    write_named_templates(preparer.tokenizer_path)
    expected, files = preparer.encode([GREETING]), read_files(preparer.tokenizer_path)
    for (name, content), encoding in zip(files.items(), ["utf-8-sig", "utf-16"] * 2, strict=True):
        (preparer.tokenizer_path / name).write_text(content.decode(), encoding)
    assert preparer.encode([GREETING]) == expected
    assert read_recorded_files(preparer) == files


def test_code_beside_a_tokenizer_is_not_run(preparer):
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write_byte_tokenizer(preparer.tokenizer_path, [], chat_template=CONTENT_TEMPLATE, **settings)
    (preparer.tokenizer_path / "own.py").write_text("raise SystemExit('it ran')")
    expected = preparer.tokenizer.encode("Hi</s>Hi</s>", add_special_tokens=False).ids
    assert preparer.encode([GREETING]) == [expected]
    assert encode_with_record(preparer, GREETING) == expected


@pytest.mark.parametrize(
    ("tokenizer", "module"), [("bytes", "transformers"), ("tokenizer", "torch")]
)
def test_slow_module_is_not_imported(tmp_path, tokenizer, module):
    write_byte_tokenizer(tmp_path / "tokenizer", [])
    (tmp_path / "a.txt").write_text("Hi")
    # An installed module that cannot be imported, and takes precedence over any real one.
    (tmp_path / f"{module}.py").write_text("raise SystemExit('it was imported')")
    (tmp_path / f"{module}-9.0.dist-info").mkdir()
    (tmp_path / f"{module}-9.0.dist-info/METADATA").write_text(f"Name: {module}\nVersion: 9.0\n")
    command = [sys.executable, "-B", ROOT / "prepare", "a.txt", "--tokenizer", tokenizer]
    result = subprocess.run(
        [*command, "--out", "out.h5"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, "")
