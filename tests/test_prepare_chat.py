"""Conversations through `longship prepare`, and its ids against those of transformers."""

import re
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest
from harness import ROOT, Job, expect_input_error
from preparing import PYTHON, TEMPLATE, Workspace, encode_json_lines, make_prose, read_documents

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = ["user", "assistant"] * 2
CONTENTS = ["say été", "été", "and the 海の ship 🙂?", "sails 🙂 north"]
CHAT = {"messages": [{"role": r, "content": w} for r, w in zip(ROLES, CONTENTS, strict=True)]}
ANSWERS = ["été<|end|>", "sails 🙂 north<|end|>"]


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def decode_target_spans(workspace, decode=None):
    """Returns the text of each contiguous span of target tokens, for each document."""
    decode = decode or (lambda ids: workspace.tokenizer.decode(ids, skip_special_tokens=False))
    return [
        [
            decode([token for token, _ in span])
            for is_target, span in groupby(zip(*document, strict=True), lambda pair: pair[1])
            if is_target
        ]
        for document in zip(
            read_documents(workspace.out), read_documents(workspace.out, "loss_mask"), strict=True
        )
    ]


def test_only_assistant_turns_are_targets(workspace, tmp_path):
    long_text = make_prose(150_000)  # is written before the first mask
    question = {"messages": CHAT["messages"][:1]}
    workspace.write("a.jsonl", encode_json_lines([{"text": long_text}, CHAT, question]))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([CHAT]), tmp_path / "b.parquet")
    text = "".join(f"<|start|>{m['role']}\n{m['content']}<|end|>\n" for m in CHAT["messages"])
    assert workspace.prepare("a.jsonl", "b.parquet")[1:] == [workspace.ids(text)] * 2
    assert decode_target_spans(workspace) == [[long_text + "<|end|>"], ANSWERS, ANSWERS]
    assert "skipped 1 conversation" in workspace.result.stderr


def test_training_counts_assistant_tokens(workspace, tmp_path):
    workspace.prepare(workspace.write("a.jsonl", encode_json_lines([CHAT])))
    job = Job(
        tmp_path / "job", {"data.train": workspace.out, "train.epochs": 1, "data.seq_len": 128}
    )
    job.train()
    assert job.read_metrics()[0]["targets"] == len(workspace.tokenizer.encode("".join(ANSWERS)))


TEMPLATES = {
    "generation-blocks": (
        "{% for m in messages %}\r\n  {% if m.role == 'user' %}\r\n{{ m.content | tojson }}\r\n"
        "  {% else %}\r\n{%- generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}"
        "{% endif %}{% endfor %}",
        ["été", "sails 🙂 north"],
    ),
    "another-last-turn": (
        TEMPLATE.replace(
            "{{ m.content }}", "{{ 'hm\n' if loop.last and m.role != 'user' }}{{ m.content }}"
        ),
        [ANSWERS[0], "hm\n" + ANSWERS[1]],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_assistant_turns_are_found_in_other_templates(workspace, name):
    template, answers = TEMPLATES[name]
    workspace.write("t.jinja", template.encode("utf-8-sig"))
    workspace.prepare(
        workspace.write("a.jsonl", encode_json_lines([CHAT])), "--chat-template", "t.jinja"
    )
    assert decode_target_spans(workspace) == [answers]


def test_byte_tokenizer_requires_template_and_targets_eos(workspace):
    name = workspace.write("a.jsonl", encode_json_lines([CHAT]))
    assert "--chat-template" in workspace.expect_error(name, tokenizer="bytes")
    workspace.write("t.jinja", TEMPLATE.replace("<|end|>", ""))
    assert workspace.prepare(name, "--chat-template", "t.jinja", tokenizer="bytes")[0][0] == 256
    assert decode_target_spans(workspace, list) == [
        [[*"été\n".encode()], [*"sails 🙂 north\n".encode(), 257]]
    ]


@pytest.mark.slow
def test_prepare_rejects_invalid_conversation_or_template(workspace):
    workspace.write("a.jsonl", encode_json_lines([CHAT, {"messages": [{"speaker": "human"}]}]))
    assert 'a.jsonl:2: message 1: it must have "role" and "content"' in workspace.expect_error(
        "a.jsonl"
    )
    workspace.write("a.jsonl", encode_json_lines([CHAT]))
    workspace.write("t.jinja", "{{ raise_exception('roles must alternate') }}")
    assert re.search(
        "a.jsonl:1: .*must alternate", workspace.expect_error("a.jsonl", "--chat-template=t.jinja")
    )
    workspace.write("t.jinja", "\n{% for %}")
    assert "t.jinja:2: " in workspace.expect_error("a.jsonl", "--chat-template=t.jinja")


def test_other_trainers_forms_encode_as_the_clean_form(workspace):
    def make_record(answer, question="Q"):
        messages = [{"role": "user", "content": question}, {"role": "assistant", **answer}]
        return {"messages": messages + CHAT["messages"][:2]}

    def make_exchange(question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": "A"}]

    def make_call(key):
        return make_record({"tool_calls": [{"name": "f", key: {"x": 1}}]})

    part = {"type": "text", "text": "A"}
    context_only = make_record({"content": "A", "weight": 0})
    flags = {"loss": False, "training": False, "loss_mask": 0, "step_loss_mask": 0, "masked": True}
    pairs = [
        *((make_record({"content": "A", key: flag}), context_only) for key, flag in flags.items()),
        (make_record({"content": "A", "masked": False}), make_record({"content": "A"})),
        (make_record({"content": [part | {"train": False}]}), context_only),
        *((make_call(key), make_call("arguments")) for key in ("args", "input")),
        (
            {"instruction": [part], "input": ["é", None], "output": "A"},
            {"messages": make_exchange('A\n["é", null]')},
        ),
        ({"input": make_exchange("Q")[:1], "output": "A"}, {"messages": make_exchange("Q")}),
    ]
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    workspace.write("t.jinja", TEMPLATE.replace("<|end|>", calls + "<|end|>"))
    workspace.write("a.jsonl", encode_json_lines(record for pair in pairs for record in pair))
    documents = workspace.prepare("a.jsonl", "--chat-template=t.jinja")
    masks = read_documents(workspace.out, "loss_mask")
    assert len(documents) == 2 * len(pairs)
    assert (documents[::2], masks[::2]) == (documents[1::2], masks[1::2])

    mixed = make_record({"content": [part | {"train": False}, part]})
    message = workspace.expect_error(
        workspace.write("b.jsonl", encode_json_lines([mixed])), "--force"
    )
    assert "b.jsonl:1: message 2: its content parts must be all targets" in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise ModuleNotFoundError('absent')", "cannot import transformers: absent"),
        ("__version__ = '4.57.1'", "transformers 4.57.1 is too old"),
        ("__version__ = '5.99.0'", "transformers 5.99.0 has no usable _compile_jinja_template"),
    ],
)
def test_unusable_transformers_is_reported_with_an_install_command(workspace, source, expected):
    workspace.write("packages/transformers.py", source)
    workspace.write("a.jsonl", encode_json_lines([CHAT]))
    workspace.write("t.jinja", TEMPLATE)
    arguments = workspace.make_arguments("a.jsonl", "--chat-template=t.jinja", tokenizer="bytes")
    environment = PYTHON | {"PYTHONPATH": str(workspace.directory / "packages")}
    message = expect_input_error(*arguments, cwd=workspace.directory, env=environment)
    assert expected in message and "-m pip install 'transformers==5.27.*'" in message


@pytest.mark.peer
def test_ids_match_transformers(workspace):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(SMOLLM)
    texts = [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))]
    texts += [make_prose(300), "".join(texts) * 10]
    workspace.write("a.jsonl", encode_json_lines([*({"text": text} for text in texts), CHAT]))
    expected = [reference(text).input_ids for text in texts]
    expected.append(reference.apply_chat_template(CHAT["messages"])["input_ids"])
    ids = workspace.prepare("a.jsonl", tokenizer=SMOLLM)
    assert ids == [[*document, reference.eos_token_id] for document in expected]
    assert decode_target_spans(workspace, reference.decode)[-1] == [
        "été<|im_end|>",
        "sails 🙂 north<|im_end|>",
    ]
