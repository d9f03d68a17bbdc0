"""Conversations, templates and byte-level tokenizers for the tests of chat data."""

import importlib
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import groupby

import h5py
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from harness import ROOT, run_longship
from preparing import PYTHON, encode_json_lines, read_documents

SPECIAL_TOKENS = ["<|start|>", "<|end|>", "<|user|>", "<|assistant|>"]  # ids from 258
TOOLS_BLOCK = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
CALLS = "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
PROMPT = "{{ '<|start|>assistant\n' if add_generation_prompt }}"


def make_template(body="{{ m.content }}" + CALLS, prompt=PROMPT):
    """`body` writes the message `m` between its header and its stop token."""
    turn = "<|start|>{{ m.role }}\n" + body + "<|end|>\n"
    return TOOLS_BLOCK + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def make_message(role, content, **fields):
    return {"role": role, "content": content} | fields


def make_chat(*contents, **fields):
    """A string is the user's or the assistant's by its position. A dict is a whole message."""
    messages = [
        content if isinstance(content, dict) else make_message(role, content)
        for content, role in zip(contents, ["user", "assistant"] * len(contents), strict=False)
    ]
    return {"messages": messages} | fields


def make_call(content="", arguments=None, name="get_tide"):
    function = {"name": name, "arguments": arguments or {"port": "Oslo"}}
    calls = [{"type": "function", "function": function}]
    return make_message("assistant", content, tool_calls=calls)


def make_tool(name="get_tide", parameter="port"):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def import_prepare_module(name):
    """For calls in this process, which imports transformers once for all tests."""
    importlib.import_module("transformers")  # or else prepare would hide PyTorch from other tests
    if str(ROOT / "prepare") not in sys.path:
        sys.path.append(str(ROOT / "prepare"))
    return importlib.import_module(f"longship_prepare.{name}")


def write_byte_tokenizer(directory, special_tokens, **settings):
    """One token for each byte, so that a mask is exact to the character. It prepends <s>."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special_tokens])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    settings = defaults | {"eos_token": "</s>"} | settings
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def decode_targets(tokenizer, ids, mask):
    """Returns the text of each run of targets."""
    runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [
        tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        for is_target, run in runs
        if is_target
    ]


class Preparer:
    """Runs prepare in a directory that has a byte-level tokenizer in `tokenizer`."""

    def __init__(self, directory, uses_executable):
        self.directory, self._uses_executable = directory, uses_executable
        self.output_path, self.tokenizer_path = directory / "out.h5", directory / "tokenizer"
        self.tokenizer = write_byte_tokenizer(self.tokenizer_path, SPECIAL_TOKENS)

    def _run_command(self, arguments):
        if self._uses_executable:
            result = run_longship("prepare", *arguments, status=None, env=PYTHON)
            return result.returncode, result.stderr
        command, errors = import_prepare_module("command"), io.StringIO()
        try:
            with redirect_stderr(errors), redirect_stdout(io.StringIO()):
                command.run_prepare(
                    command.parse_options([str(argument) for argument in arguments])
                )
        except command.InputError as error:
            return 2, str(error)
        return 0, errors.getvalue()

    def _run(self, records, *options, template=None, is_parquet=False, tokenizer=None):
        path = self.directory / ("a.parquet" if is_parquet else "a.jsonl")
        if is_parquet:
            table = pyarrow.Table.from_struct_array(pyarrow.array(records))
            pyarrow.parquet.write_table(table, path)
        else:
            path.write_text(encode_json_lines(records))
        if template:
            (self.directory / "t.jinja").write_text(template)
            options += ("--chat-template", self.directory / "t.jinja")
        options += ("--tokenizer", tokenizer or self.tokenizer_path)
        return self._run_command([path, *options, "--out", self.output_path, "--force"])

    def encode(self, records, *options, **settings):
        """Returns the ids of each document. The command must succeed with no warning."""
        assert self._run(records, *options, **settings) == (0, "")
        return read_documents(self.output_path)

    def find_targets(self, records, *options, **settings):
        """Returns the text of each run of targets, in each document."""
        documents = self.encode(records, *options, **settings)
        masks = read_documents(self.output_path, "loss_mask")
        return [
            decode_targets(self.tokenizer, *each) for each in zip(documents, masks, strict=True)
        ]

    def get_error(self, records, *options, **settings):
        status, message = self._run(records, *options, **settings)
        assert status == 2, message
        return message

    def read_attribute(self, name):
        with h5py.File(self.output_path) as file:
            return file.attrs[name]


@pytest.fixture(params=["in-process", pytest.param("executable", marks=pytest.mark.slow)])
def preparer(request, tmp_path):
    """The executable imports transformers at each call, so only the slow tier runs it."""
    return Preparer(tmp_path, request.param == "executable")
