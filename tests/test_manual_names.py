"""The pages, files, functions and keys that the manual names all exist."""

import re

import pytest
from harness import ROOT, run_longship
from manual import PAGES, get_page_name, read_anchors, read_prose

each_page = pytest.mark.parametrize("page", PAGES, ids=get_page_name)
# Fixed names, so that a path in a deleted directory is still checked.
SOURCE_DIRECTORIES = (
    "base|bench|checkpoints|cli|cmake|configs|data|docs|engine|inference|io|kernels|model|optimizer"
    "|options|packaging|parallel|planner|scripts|tests|train"
)


@pytest.fixture(scope="module")
def keys():
    """With the sections that hold them."""
    options = re.findall(
        r"^\| `([\w.]+)`", run_longship("train", "--help-config").stdout, re.MULTILINE
    )
    return {key.rsplit(".", cut)[0] for key in options for cut in range(key.count(".") + 1)}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


@each_page
def test_source_files_exist(page):
    paths = re.findall(rf"`((?:{SOURCE_DIRECTORIES})/[\w./-]*)[` ]", read_prose(page))
    run_directory_path = r"checkpoints/(\.|step-|[\w-]+-N\b)"
    assert [
        p for p in paths if not (ROOT / p).exists() and not re.match(run_directory_path, p)
    ] == []


@each_page
def test_config_keys_exist(page, keys):
    sections = "|".join(key for key in keys if "." not in key)
    named = re.findall(
        rf"(?<![\w./-])((?:{sections})\.[a-z_.]*[a-z_])(?=[=`:\]])", page.read_text()
    )
    # Files, tensors, the user's own names of validation sets, and fields of `plan --json`.
    others = r"\.(md|sbatch|yaml|c|h|safetensors|weight|json)$|^data\.valid\.|_bytes$"
    assert [k for k in named if k not in keys and not re.search(others, k)] == []


def test_each_step_from_main_to_the_ring_is_defined_where_the_page_says():
    page = (ROOT / "docs/architecture.md").read_text()
    steps = re.findall(r"^\| \[`([\w/.]+)`\]\S* \| `(\w+)`", page, re.MULTILINE)
    assert (steps[0][1], steps[-1][1]) == ("main", "ring_forward")
    for path, function in steps:
        assert re.search(rf"^\w.*\b{function}\(", (ROOT / path).read_text(), re.MULTILINE), function


def test_identifiers_in_the_developer_pages_exist():
    directories = [ROOT / name for name in SOURCE_DIRECTORIES.split("|") if name != "tests"]
    sources = [path for directory in directories for path in directory.rglob("*.[ch]")]
    defined = set(re.findall(r"\w+", "".join(path.read_text() for path in sources)))
    prose = read_prose(ROOT / "docs/architecture.md") + read_prose(ROOT / "docs/developing.md")
    # snake_case, UPPER_CASE and CamelCase; a name that ends in NAME is a placeholder.
    identifiers = set(re.findall(r"`(\w+_\w+|[A-Z][a-z]\w+)(?<!NAME)`", prose))
    assert identifiers and identifiers - defined == set()
