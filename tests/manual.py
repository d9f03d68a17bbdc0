"""Reads the manual's pages, and turns their code blocks into scripts. See docs/developing.md."""

import re
import shlex
from dataclasses import dataclass

from harness import ROOT

PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "bench/README.md",
    ROOT / "tests/README.md",
    ROOT / "tests/emulator/README.md",
]
NEEDS = {"slow", "network", "peer", "root", "nvcc", "gpu", "cluster"}
FENCE = re.compile(r"^(?:<!-- needs: (.*?) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    needs: frozenset

    @property
    def file_name(self):
        """A YAML or Python block is a file if its first line is a comment with only a name."""
        named = re.match(r"# (\S+\.(?:yaml|py))\n", self.text)
        return named[1] if named and self.language in ("yaml", "python") else None

    @property
    def as_shell(self):
        if self.file_name:
            return f"printf %s {shlex.quote(self.text)} > {self.file_name}\n"
        if self.language == "python":
            return f"python -c {shlex.quote(self.text)}\n"
        return self.text.replace(" || break", "") if self.language == "sh" else ""


def parse_blocks(markdown):
    return [
        Block(language, text, frozenset(needs.split(", ") if needs else ()))
        for needs, language, text in FENCE.findall(markdown)
    ]


def read_blocks(page):
    return parse_blocks(page.read_text())


def read_prose(page):
    return FENCE.sub("", page.read_text())


def read_anchors(page):
    """The anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def get_page_name(page):
    return str(page.relative_to(ROOT))


def make_script(blocks):
    """A bash script that runs `blocks` in order, and exits on any status other than 0 and 75."""
    start = "set +e -Eux -o pipefail\ntrap 'status=$?; ((status == 75)) || exit $status' ERR\n"
    return start + "".join(block.as_shell for block in blocks)
