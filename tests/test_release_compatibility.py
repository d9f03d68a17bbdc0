"""Release 1.0's documented commands, flags, config keys and configs still work.

fixtures/release-1.0/manual has that release's configs/, the code blocks of its README and manual,
and its flags and keys. Never update them: record an intended difference in CHANGED_DEFAULTS, and
describe it in CHANGELOG.md.
"""

import re

import pytest
import yaml
from harness import ROOT, run_longship
from manual import PAGES, parse_blocks, read_blocks
from manual_runner import UNAVAILABLE_NEEDS, make_tier_params, run_blocks
from planning import run_documented_plan

FIXTURE = ROOT / "tests/fixtures/release-1.0/manual"
INTERFACE = yaml.safe_load((FIXTURE / "interface.yaml").read_text())
CONFIGS = sorted((FIXTURE / "configs").glob("*.yaml"))

CHANGED_DEFAULTS = {
    "checkpoint.every_minutes": "15",  # with no timer, a kill could lose 1,000 long steps
}


def read_examples():
    """Maps each page of release 1.0 to its code blocks."""
    sections = re.split(r"^## (\S+\.md)$", (FIXTURE / "examples.md").read_text(), flags=re.M)
    return dict(zip(sections[1::2], map(parse_blocks, sections[2::2]), strict=True))


def get_command_lines(block):
    """The lines of `block`, without comments and indentation."""
    lines = (re.sub(r"(^| )#.*", "", line).strip() for line in block.text.splitlines())
    return set(lines) - {""}


EXAMPLES = read_examples()
CURRENT_LINES = set().union(
    *(get_command_lines(block) for page in PAGES for block in read_blocks(page))
)


def is_duplicate_of_current_manual(block):
    """Whether `block` is a costly build, installation or benchmark that test_manual.py also runs.
    A block that calls longship is never a duplicate, since later blocks may need its output."""
    calls_longship = re.search(r"^(mpirun .*)?(longship|hf) ", block.text, re.MULTILINE)
    is_costly = block.needs and block.language == "sh" and not calls_longship
    return is_costly and get_command_lines(block) <= CURRENT_LINES


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_flags_are_accepted(command):
    flags = re.findall(r"^  (--[\w-]+)", run_longship(command, "--help").stdout, re.MULTILINE)
    assert set(INTERFACE["flags"][command]) <= set(flags)


def test_keys_keep_their_defaults_and_choices():
    reference = run_longship("train", "--help-config").stdout
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \| .* \| (.*?) \| .*? \|$", reference, re.MULTILINE)
    defaults = {key: default for key, default, _ in rows if key in INTERFACE["defaults"]}
    assert defaults == INTERFACE["defaults"] | CHANGED_DEFAULTS
    legal_values = {key: set(re.findall(r"\w+", values)) for key, _, values in rows}
    for key, choices in INTERFACE["choices"].items():
        assert set(choices) <= legal_values[key], key


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_config_plans_and_is_still_shipped(config):
    assert run_documented_plan(config)["fits"]
    assert (ROOT / "configs" / config.name).exists()


def test_privileged_examples_are_in_the_current_manual():
    """test_examples_run omits blocks that need root, a GPU or a cluster. test_manual.py runs the
    first kind on a fresh Debian, and checks the syntax of the others."""
    blocks = [block for page_blocks in EXAMPLES.values() for block in page_blocks]
    privileged = [block for block in blocks if block.needs & {"root", *UNAVAILABLE_NEEDS}]
    assert privileged
    assert set().union(*map(get_command_lines, privileged)) - CURRENT_LINES == set()


def make_example_params():
    for page_name, blocks in EXAMPLES.items():
        selected = [block for block in blocks if not is_duplicate_of_current_manual(block)]
        yield from make_tier_params(page_name, selected)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", list(make_example_params()))
def test_examples_run(blocks, tmp_path, request):
    run_blocks(blocks, tmp_path, request, config_directory=FIXTURE / "configs")
