"""The ids and masks of conversations against transformers', for each chat template in TRL."""

import json
import random
import re
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from chatting import decode_targets, import_prepare_module, write_byte_tokenizer

pytestmark = pytest.mark.peer

CONVERSATION_COUNT = 40
SPECIAL_TOKEN = re.compile(r"<[^<>\s'\"{}\\]+>|\[/?[A-Z_]{4,}\]")
ROLE_HEADER = re.compile(r"assistant|model\b|CHATBOT", re.IGNORECASE)
ROLE_TOKENS = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]  # built by concatenation
ANSWERS = ["", "a", "e", " ", "\n Hello.\n", "assistant", "user\nHi", "été 🙂", "<b>Bold</b> text"]
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
LABEL = re.compile(r"(?:Context|Target|Earlier|Last)\d+x")


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """The source of each template in the latest wheel, by name."""
    directory = tmp_path_factory.mktemp("trl")
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", directory]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "trl"], check=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        names = [n for n in wheel.namelist() if re.fullmatch(r"trl/chat_templates/.*\.jinja", n)]
        return {Path(name).stem: wheel.read(name).decode() for name in names}


def make_record(seed, is_labelled):
    """With `is_labelled`, each text that is not blank is a label that says what it must become."""
    generator, labels = random.Random(seed), iter(range(1000))

    def make_text(kind, text):
        return f"{kind}{next(labels)}x" if is_labelled and text.strip() else text

    def make_answer(text, is_last):
        message = {"role": "assistant", "content": make_text("Target", text)}
        if has_reasoning and generator.random() < 0.7:
            reasoning = make_text("Last" if is_last else "Earlier", "Let me think.")
            if is_inline:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
            else:
                message["reasoning_content"] = reasoning
        return message

    has_calls, has_reasoning, is_inline, has_system, has_tools, has_repeats = (
        generator.random() < probability for probability in (0.45, 0.45, 0.4, 0.3, 0.6, 0.1)
    )
    record, messages = {}, []
    if has_system:
        messages.append({"role": "system", "content": make_text("Context", "Be brief.")})
    if has_calls and has_tools:
        function = {"name": make_text("Context", "get_tide"), "description": "Tides"}
        record["tools"] = [{"type": "function", "function": function | {"parameters": SCHEMA}}]
    exchange_count = generator.randint(1, 3)
    for exchange in range(exchange_count):
        messages.append({"role": "user", "content": make_text("Context", "a question?")})
        for _ in range(generator.choice([0, 1, 1, 2]) if has_calls else 0):
            ids = [
                f"call{generator.randrange(10**5):05}" for _ in range(generator.choice([1, 1, 2]))
            ]
            message = make_answer(generator.choice(["", "", "Checking."]), is_last=False)
            functions = [
                {"name": "get_tide", "arguments": {"port": make_text("Target", "Oslo")}}
                for _ in ids
            ]
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": function}
                for id_, function in zip(ids, functions, strict=True)
            ]
            messages.append(message)
            for id_ in ids:
                result = {"tool_call_id": id_, "content": make_text("Context", "1.2")}
                messages.append({"role": "tool", "name": "get_tide"} | result)
        if has_repeats:
            messages.append(make_answer("Wait.", is_last=False))
        messages.append(make_answer(generator.choice(ANSWERS), exchange == exchange_count - 1))
    return record | {"messages": messages}


def serialize_arguments(message):
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
        for call in message.get("tool_calls", [])
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def split_content(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


class TemplateCheck:
    """Compares prepare with transformers, with a tokenizer that has the template's tokens."""

    def __init__(self, directory, source, twin_source):
        from transformers import AutoTokenizer

        special_tokens = sorted({*SPECIAL_TOKEN.findall(source + twin_source), *ROLE_TOKENS})
        self._backend = write_byte_tokenizer(directory, special_tokens, chat_template=source)
        self._reference = AutoTokenizer.from_pretrained(directory)
        self._source, self._twin_source = source, twin_source
        self._chat = import_prepare_module("chat")
        tokenizer = import_prepare_module("tokenizer").load_tokenizer(str(directory))
        self._chat_format = self._chat.ChatFormat(tokenizer, None, tokenizer.get_end_id(None))

    def _encode(self, record):
        parse_conversation = import_prepare_module("conversation").parse_conversation
        conversation = parse_conversation(record, "a.jsonl:1", None, is_columnar=False)
        return self._chat_format.encode_batch([conversation])[0]

    def _apply_template(self, record, source, **options):
        """Returns transformers' result for the first form that shows the questions, or None."""
        for convert in dict, serialize_arguments, split_content:
            messages = [convert(message) for message in record["messages"]]
            arguments = {"tools": record.get("tools"), "chat_template": source} | options
            try:
                text = self._reference.apply_chat_template(messages, tokenize=False, **arguments)
            except Exception:  # a template may fail in any way
                continue
            if re.search(r"a question\?|Context", text) and "'type': 'text'" not in text:
                return self._reference.apply_chat_template(
                    messages, return_assistant_tokens_mask="endgeneration" in source, **arguments
                )
        return None

    def _decode(self, ids):
        return self._backend.decode(ids, skip_special_tokens=False)

    def _trim_mask(self, ids, mask):
        """Removes from each run of targets the whitespace after its stop token."""
        mask, end = list(mask), None
        for index in reversed(range(len(ids))):
            if not mask[index]:
                end = None
            elif index + 1 == len(ids) or not mask[index + 1]:
                end = index + 1
            if end and self._decode([ids[index]]).strip():
                if ids[index] >= 256:
                    mask[index + 1 : end] = [0] * (end - index - 1)
                end = None
        return mask

    def _check_twin(self, record, ids, mask):
        """Returns whether there is a twin that renders the same text."""
        twin = self._twin_source and self._apply_template(record, self._twin_source)
        if not twin or twin["input_ids"] != ids:
            return False
        actual, expected = (self._trim_mask(ids, m) for m in (mask, twin["assistant_masks"]))
        assert decode_targets(self._backend, ids, actual) == decode_targets(
            self._backend, ids, expected
        )
        assert actual == expected
        return True

    def _check_rule(self, record):
        """Each turn is a target from after its header through a special token, and no other is."""
        ids, mask = self._encode(record)
        runs = decode_targets(self._backend, ids, self._trim_mask(ids, mask))
        question = {"messages": [{"role": "user", "content": "a question?"}]}
        prompt = self._apply_template(question, self._source, add_generation_prompt=True)
        # After such a prompt the model does not generate reasoning.
        is_reasoning_closed = self._decode(prompt["input_ids"]).rstrip().endswith("</think>")
        kinds = ("Target",) if is_reasoning_closed else ("Target", "Earlier", "Last")
        expected = {label for label in LABEL.findall(self._decode(ids)) if label.startswith(kinds)}
        actual = set(LABEL.findall("".join(runs)))
        assert expected <= actual and not any(label.startswith("Context") for label in actual)
        for run in runs:
            assert self._backend.encode(run).ids[-1] >= 256, run
            first_word = re.search(r"/?\w+", run)
            is_stop_token = run == "<|assistant|>"
            assert is_stop_token or not first_word or not ROLE_HEADER.match(first_word[0]), run

    def check_conversation(self, seed):
        """Returns a description of the outcome."""
        record, labelled = make_record(seed, False), make_record(seed, True)
        rendered = self._apply_template(labelled, self._source)
        labels = set(LABEL.findall(json.dumps(labelled)))
        omitted = labels - set(
            LABEL.findall(self._decode(rendered["input_ids"] if rendered else []))
        )
        if any(not label.startswith("Earlier") for label in omitted):
            with pytest.raises(
                self._chat.InputError, match=r"a\.jsonl:1: the chat template"
            ) as error:
                self._encode(record)
            reason = re.sub(r"\d+", "N", str(error.value).split(": ")[1].split(". Give")[0])
            return f"rejected: {reason}"
        ids, mask = self._encode(record)
        expected = self._apply_template(record, self._source)["input_ids"]
        assert ids == expected + [257] * (expected[-1] != 257)
        if self._check_twin(record, expected, mask[: len(expected)]):
            return "same ids, and the twin's mask"
        self._check_rule(labelled)
        return "same ids, and the rule's mask"


def test_ids_and_masks_equal_those_of_transformers(templates, tmp_path):
    outcomes, failures = Counter(), []
    for name, source in templates.items():
        twin_source = templates.get(name.removesuffix("_training") + "_training", "")
        check = TemplateCheck(tmp_path / name, source, twin_source)
        try:
            results = [check.check_conversation(seed) for seed in range(CONVERSATION_COUNT)]
            assert any(result.startswith("same ids") for result in results)
            outcomes.update(results)
        except Exception as error:  # so that one run names every template that fails
            failures.append(f"{name}: {error}")
    print(f"{len(templates)} templates:", json.dumps(outcomes, indent=1))
    assert len(templates) > 100 and not failures, "\n".join(failures)
