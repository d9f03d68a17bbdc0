"""Every storage form of a conversation yields the ids and the mask of its clean form."""

import json

import pytest
from chatting import CALLS, make_call, make_chat, make_message, make_template, make_tool
from preparing import read_documents

TEMPLATE = make_template("{{ m.reasoning_content }}|{{ m.content }}" + CALLS)
CHAT = make_chat("Q1", "A1", "Q2", "A2")
SYSTEM_CHAT = {"messages": [make_message("system", "S"), *CHAT["messages"]]}
TOOL_CHAT = make_chat("Q", make_call(), make_message("tool", "1.2"), "A", tools=[make_tool()])
FUNCTION = make_call()["tool_calls"][0]["function"]
REASONING_CHAT = make_chat("Q", make_message("assistant", "A", reasoning_content="R"))


def replace_call(**fields):
    messages = list(TOOL_CHAT["messages"])
    messages[1] = {"role": "assistant"} | fields
    return TOOL_CHAT | {"messages": messages}


def make_sharegpt(*pairs, **fields):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs]} | fields


def serialize_levels(value):
    """Serialises every object and list, innermost first."""
    if isinstance(value, list):
        return json.dumps([serialize_levels(item) for item in value])
    if isinstance(value, dict):
        return json.dumps({key: serialize_levels(item) for key, item in value.items()})
    return value


def make_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


FORMS = {
    "serialized-messages": ({"messages": json.dumps(CHAT["messages"])}, CHAT),
    "serialized-at-every-level": (
        {key: serialize_levels(value) for key, value in TOOL_CHAT.items()},
        TOOL_CHAT,
    ),
    "serialized-arguments": (
        replace_call(**make_call(None, '{"port":"Oslo"}')),
        TOOL_CHAT,
    ),
    "flat-call": (replace_call(tool_calls=[FUNCTION]), TOOL_CHAT),
    "function-call": (replace_call(function_call=FUNCTION, tool_calls=[]), TOOL_CHAT),
    "structured-result": (
        make_chat("Q", make_call(), make_message("tool", {"é": None}), "A"),
        make_chat("Q", make_call(), make_message("tool", '{"é": null}'), "A"),
    ),
    "content-parts": (
        make_chat(make_message("user", make_parts("Q")), make_message("gpt", make_parts("A", "1"))),
        make_chat("Q", "A1"),
    ),
    "role-spellings": (
        make_chat(make_message("HUMAN", "Q1"), make_message("Assistant", "A1"), "Q2", "A2"),
        CHAT,
    ),
    "model-role": (make_chat("Q1", "A1", "Q2", make_message("model", "A2")), CHAT),
    "empty-messages": ({"messages": [], "text": "real text"}, {"text": "real text"}),
    "struct-of-lists": (
        {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
        make_chat("Q", "A"),
    ),
    "sharegpt": (
        make_sharegpt(("human", "Q1"), ("gpt", "A1"), ("human", "Q2"), ("gpt", "A2"), system="S"),
        SYSTEM_CHAT,
    ),
    "sharegpt-tools": (
        make_sharegpt(
            *[("human", "Q"), ("function_call", json.dumps(FUNCTION))],
            *[("observation", "1.2"), ("gpt", "A")],
            tools=json.dumps([make_tool()]),
        ),
        TOOL_CHAT,
    ),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, make_chat("Q\nI", "A")),
    "alpaca-history": (
        {
            "instruction": "Q2",
            "input": "",
            "output": "A2",
            "history": [["Q1", "A1"]],
            "system": "S",
        },
        SYSTEM_CHAT,
    ),
    "thinking": (make_chat("Q", make_message("assistant", "A", thinking="R")), REASONING_CHAT),
    "reasoning": (make_chat("Q", make_message("assistant", "A", reasoning="R")), REASONING_CHAT),
    "reasoning-part": (
        make_chat("Q", make_message("assistant", [{"type": "thinking", "thinking": "R"}, "A"])),
        REASONING_CHAT,
    ),
}


def assert_same_documents(preparer, stored, clean, is_parquet=False):
    results = []
    for records, is_table in (stored, is_parquet), (clean, False):
        ids = preparer.encode(records, template=TEMPLATE, is_parquet=is_table)
        results.append((ids, read_documents(preparer.output_path, "loss_mask")))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", FORMS)
def test_form_encodes_as_its_clean_form(preparer, name):
    stored, clean = FORMS[name]
    assert_same_documents(preparer, [stored, CHAT], [clean, CHAT])


def test_parquet_padding_is_not_rendered(preparer):
    book_call = make_call("", {"title": "Edda"}, "find_book")
    records = [TOOL_CHAT, make_chat("Q", book_call, tools=[make_tool("find_book", "title")]), CHAT]
    assert_same_documents(preparer, records, records, is_parquet=True)


@pytest.mark.parametrize("name", ["serialized-messages", "sharegpt-tools", "alpaca-history"])
def test_parquet_form_encodes_as_its_clean_form(preparer, name):
    stored, clean = FORMS[name]
    assert_same_documents(preparer, [stored], [clean], is_parquet=True)


def test_null_argument_is_kept_outside_parquet_structs(preparer):
    expected = [['|<call>{"name": "get_tide", "arguments": {"port": null}}</call><|end|>']]
    record = make_chat("Q", make_call("", {"port": None}))
    assert preparer.find_targets([record], template=TEMPLATE) == expected
    record = make_chat("Q", make_call("", '{"port": null}'))
    assert preparer.find_targets([record], template=TEMPLATE, is_parquet=True) == expected


def test_content_that_is_json_stays_text(preparer):
    answer = json.dumps(make_parts("A"))
    assert preparer.find_targets([make_chat("Q", answer)], template=TEMPLATE) == [
        [f"|{answer}<|end|>"]
    ]


@pytest.mark.parametrize("expression", ["'' + call.function.arguments", "call.function.arguments"])
def test_template_that_needs_string_arguments_gets_the_string(preparer, expression):
    template = make_template().replace("call.function | tojson", expression)
    records = [make_chat("Q", make_call("", value)) for value in ('{"a":"é"}', {"a": "é"})]
    assert preparer.find_targets(records, template=template) == [
        ['<call>{"a":"é"}</call><|end|>'],
        ['<call>{"a": "é"}</call><|end|>'],
    ]


def test_template_that_needs_content_parts_gets_them(preparer):
    template = make_template("{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert preparer.find_targets([CHAT], template=template) == [["A1<|end|>", "A2<|end|>"]]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}], ids=str)
def test_flagged_answer_is_not_a_target(preparer, flag):
    wrong, right = (
        make_message("assistant", "41", **flag),
        make_message("assistant", "42", weight=1),
    )
    record = make_chat("6 x 7?", wrong, "Check it.", right)
    with_blocks = make_template(
        "{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"
    )
    assert preparer.find_targets([record], template=make_template()) == [["42<|end|>"]]
    assert preparer.find_targets([record], template=with_blocks) == [["42"]]


def test_only_the_completion_is_a_target(preparer):
    records = [
        {"prompt": "The sky is", "completion": " blue."},
        {"prompt": CHAT["messages"][:3], "completion": CHAT["messages"][3:]},
    ]
    assert preparer.find_targets(records, template=TEMPLATE) == [[" blue.</s>"], ["|A2<|end|>"]]
    expected = preparer.tokenizer.encode("The sky is blue.</s>").ids
    assert preparer.encode(records[:1]) == [expected]
    assert preparer.read_attribute("has_conversations") == 0


def test_completion_labelled_false_is_not_a_target(preparer):
    record = {"prompt": "The sky is", "completion": " green."}
    assert preparer.find_targets([{**record, "label": True}]) == [[" green.</s>"]]
    assert "no document to train on" in preparer.get_error([{**record, "label": False}])


def test_template_variables_are_those_of_each_record(preparer):
    records = [make_chat("Q", "A", chat_template_kwargs={"mark": "!"}), make_chat("Q", "A")]
    template = make_template("{{ m.content }}{{ mark }}")
    assert preparer.find_targets(records, template=template) == [["A!<|end|>"], ["A<|end|>"]]


INVALID_RECORDS = {
    "image_url": make_chat(make_message("user", [{"type": "image_url"}]), "A"),
    '"weight" must be 0': make_chat("Q", make_message("assistant", "A", weight=0.5)),
    'the role "asistant"': make_chat("Q", make_message("asistant", "A"), "Q", "A"),
    '"arguments" is not valid JSON': make_chat("Q", make_call("", '{"port": "Os')),
    '"messages" must be a JSON list': {"messages": '[{"role": "user", '},
}


@pytest.mark.parametrize("expected", INVALID_RECORDS)
def test_invalid_record_is_rejected_with_its_line(preparer, expected):
    message = preparer.get_error([CHAT, INVALID_RECORDS[expected]], template=TEMPLATE)
    assert "a.jsonl:2: " in message and expected in message
