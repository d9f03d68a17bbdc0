"""The assistant's tokens are found for any content, and a template that drops data is rejected."""

import pytest
from chatting import CALLS, PROMPT, make_call, make_chat, make_message, make_template, make_tool

CALL_TEXT = '<call>{"name": "get_tide", "arguments": {"port": "Oslo"}}</call>'
RESULT = make_message("tool", "1.2")
LAST_TURN_BODY = "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
LAST_TURN_TEMPLATE = make_template(LAST_TURN_BODY + CALLS)
ROLE_TERMINATED_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
ANSWERS = ["", "a", " ", "assistant\n", "<|end|>", "a<|end|>\n<|start|>user\nb", "<|user|>", "é🙂"]
TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"


@pytest.mark.parametrize("content", ["Checking.", ""])
def test_tool_call_of_an_earlier_turn_is_a_target(preparer, content):
    record = make_chat("Tide?", make_call(content), RESULT, "1.2 m.")
    assert preparer.find_targets([record], template=LAST_TURN_TEMPLATE) == [
        [f"{content}{CALL_TEXT}<|end|>", "<think></think>1.2 m.<|end|>"]
    ]


def test_next_role_token_ends_a_turn_that_has_no_stop_token(preparer):
    records = [make_chat("Hi", answer, "Bye", answer) for answer in ["Hello.", *ANSWERS]]
    assert preparer.find_targets(records, template=ROLE_TERMINATED_TEMPLATE) == [
        [f"{answer}<|user|>", f"{answer}</s>"] for answer in ["Hello.", *ANSWERS]
    ]
    assert preparer.read_attribute("stop_token_ids").tolist() == [257, 260]


TEMPLATES = {
    "loop": make_template(),
    "no-generation-prompt": make_template(prompt=""),
    "first-loop-emits-whitespace": "{% for m in messages %} {% endfor %}" + make_template(),
    "index-loop": (
        "{% for i in range(messages | length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}"
    )
    + PROMPT,
    "loop-in-a-macro": "{% macro f() %}" + make_template() + "{% endmacro %}{{ f() }}",
    "no-loop-output": (
        "{% set ns = namespace(text='') %}{% for m in messages %}{% set turn %}" + TURN
        + "{% endset %}{% set ns.text = ns.text + turn %}{% endfor %}{{ ns.text }}" + PROMPT
    ),
    "loop-writes-the-previous-message": (
        "{% macro turn(m) %}" + TURN + "{% endmacro %}{% for m in messages %}"
        "{{ turn(loop.previtem) if not loop.first }}{% endfor %}{{ turn(messages[-1]) }}" + PROMPT
    ),
    "rebuilt-messages": (
        "{% set ns = namespace(all=[]) %}{% for m in messages %}"
        "{% set ns.all = ns.all + [dict(m)] %}{% endfor %}"
        + make_template().replace("in messages", "in ns.all")
    ),
    "numbered-headers": (
        "{% for m in messages %}{{ loop.index }}. " + TURN + "{% endfor %}"
        "{% if add_generation_prompt %}{{ messages | length + 1 }}. {% endif %}" + PROMPT
    ),
    "header-after-the-previous-turn": (
        "<|start|>{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>\n<|start|>"
        "{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TEMPLATES)
def test_targets_are_the_answer_and_its_stop_token_for_any_content(preparer, name):
    records = [
        make_chat(answer, answer, make_message("assistant", "a"), make_message("user", "b"))
        for answer in ANSWERS
    ]
    records += [make_chat("a", "a", answer, answer) for answer in ANSWERS]
    assert preparer.find_targets(records, template=TEMPLATES[name]) == [
        *([f"{answer}<|end|>", "a<|end|>"] for answer in ANSWERS),
        *(["a<|end|>", f"{answer}<|end|>"] for answer in ANSWERS),
    ]
    assert preparer.read_attribute("stop_token_ids").tolist() == [259]


def test_trimmed_whitespace_does_not_move_the_targets(preparer):
    template = make_template(LAST_TURN_BODY.replace("m.content", "m.content | trim"))
    assert preparer.find_targets([make_chat("a", " \n", "a", "\n a ")], template=template) == [
        ["<|end|>", "<think></think>a<|end|>"]
    ]


def test_reasoning_that_the_prompt_opens_is_a_target_after_its_tag(preparer):
    body = "{{ '<think>\n' + m.thinking + '</think>' if loop.last and m.thinking }}{{ m.content }}"
    template = make_template(body, PROMPT.replace("\n", "\n<think>\n"))
    answer = make_message("assistant", "<b>", thinking="R")
    assert preparer.find_targets([make_chat("Q", answer, "Q", answer)], template=template) == [
        ["<b><|end|>", "R</think><b><|end|>"]
    ]


def test_tool_result_inside_an_assistant_turn_is_not_a_target(preparer):
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}<|start|>{{ m.role }}\n{{ m.content }}"
        + CALLS
        + "{% for next in messages[loop.index :] %}{% if next.role != 'tool' %}{% break %}"
        "{% endif %}<|user|>{{ next.content }}{% endfor %}<|end|>\n{% endif %}{% endfor %}" + PROMPT
    )
    record = make_chat("Tide?", make_call(), RESULT, "1.2 m.")
    assert preparer.find_targets([record], template=template) == [
        [f"{CALL_TEXT}<|user|>", "<|end|>", "1.2 m.<|end|>"]
    ]


def test_generation_block_in_a_macro_is_followed(preparer):
    template = (
        "{% macro answer(text) %}({% generation %}{{ text }}{% endgeneration %}){% endmacro %}"
    ) + make_template("{{ answer(m.content) if m.role == 'assistant' else m.content }}")
    assert preparer.find_targets([make_chat("Q", "A")], template=template) == [["A"]]


def test_long_conversation_is_not_rendered_once_for_each_turn(preparer):
    """Renderings of its prefixes would make the time quadratic."""
    guard = "{{ raise_exception('a prefix') if 8 < messages | length < 4000 }}"
    (targets,) = preparer.find_targets(
        [make_chat(*["Q", "A"] * 2000)], template=guard + LAST_TURN_TEMPLATE
    )
    assert targets == ["A<|end|>"] * 1999 + ["<think></think>A<|end|>"]


NO_REASONING_TEMPLATE = make_template("{{ m.content.rpartition('</think>')[2] }}")
OMISSIONS = {
    "tool call 1 of message 2": (
        make_template("{{ m.content }}"),
        make_chat("Tide?", make_call(), RESULT, "1.2 m."),
    ),
    "the reasoning in the content of message 2": (
        NO_REASONING_TEMPLATE,
        make_chat("6 x 7?", "<think>6 x 5 + 6 x 2</think>42"),
    ),
    "the reasoning of message 2": (
        make_template(),
        make_chat("6 x 7?", make_message("assistant", "42", reasoning_content="4")),
    ),
    "the content of message 2 (assistant)": (
        make_template("{{ m.content if not m.tool_calls }}" + CALLS),
        make_chat("Tide?", make_call("e"), RESULT, "1.2 m."),
    ),
    "the content of message 3 (tool)": (
        make_template("{{ m.content if m.role != 'tool' }}" + CALLS),
        make_chat("Tide?", make_call(), RESULT, "1.2 m."),
    ),
    "the content of message 1 (system)": (
        make_template("{{ m.content if m.role != 'system' }}"),
        make_chat(make_message("system", "A"), "A"),
    ),
    '"tools"': (ROLE_TERMINATED_TEMPLATE, make_chat("Q", "A", tools=[make_tool()])),
}


@pytest.mark.parametrize("part", OMISSIONS)
def test_omitted_part_is_rejected_with_its_line(preparer, part):
    template, record = OMISSIONS[part]
    message = preparer.get_error([make_chat("Q", "A"), record], template=template)
    assert f"a.jsonl:2: the chat template omits {part}. Give --chat-template" in message


def test_reasoning_of_earlier_turns_may_be_omitted(preparer):
    template = make_template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    record = make_chat("Q", "<think>R</think>A", "Q", "<think>R</think>", "Q", "<think>R</think>A")
    assert preparer.find_targets([record], template=template) == [
        ["A<|end|>", "<|end|>", "<think>R</think>A<|end|>"]
    ]


def test_turn_that_cannot_be_located_is_rejected_with_its_line(preparer):
    template = "{{ messages | map(attribute='content') | reverse | join('<|end|>') }}"
    message = preparer.get_error([make_chat("Q", "A")], template=template)
    assert "a.jsonl:1: cannot tell where the chat template puts message 2" in message
