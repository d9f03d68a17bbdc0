"""Includes point only down the directory table of docs/architecture.md, and form no cycle."""

import os
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
from harness import ROOT

SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".cpp", ".inc"}


def read_directory_levels():
    """Each directory's row in the table, counted from the top."""
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.split("| directory |")[1].split("\n\n")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {
        Path(name): level
        for level, cell in enumerate(cells)
        for name in re.findall(r"`([\w/]+)/`", cell)
    }


def list_sources():
    top_directories = {directory.parts[0] for directory in read_directory_levels()}
    paths = (path for name in top_directories for path in (ROOT / name).rglob("*"))
    return [path.relative_to(ROOT) for path in paths if path.suffix in SOURCE_SUFFIXES]


def resolve_includes(source, text):
    """The project's files that `text` includes, searched for as the compiler does."""
    for name in re.findall(r'^\s*#\s*include\s*([<"].*?)[">]', text, re.MULTILINE):
        candidates = [source.parent / name[1:]] * (name[0] == '"') + [Path(name[1:])]
        for path in candidates:
            if not path.is_absolute() and (ROOT / path).is_file():
                yield Path(os.path.normpath(path))
                break


def find_upward_includes(source, text, levels):
    return [
        f"{source} includes {path}"
        for path in resolve_includes(source, text)
        if path.parent != source.parent and levels.get(path.parent, -1) <= levels[source.parent]
    ]


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_includes_point_down():
    levels, sources = read_directory_levels(), list_sources()
    assert {source.parent for source in sources} == set(levels)
    found = [find_upward_includes(path, (ROOT / path).read_text(), levels) for path in sources]
    assert [line for lines in found for line in lines] == []


def test_headers_form_no_cycle():
    graph = {path: {*resolve_includes(path, (ROOT / path).read_text())} for path in list_sources()}
    assert find_cycle(graph) is None
    graph[Path("base/error.h")].add(Path("model/model.h"))
    assert find_cycle(graph)


def test_table_has_every_library():
    built = re.findall(r"^longship_library\((\w+)", (ROOT / "CMakeLists.txt").read_text(), re.M)
    assert set(built) == {directory.parts[0] for directory in read_directory_levels()}


@pytest.mark.parametrize(
    ("source", "line", "is_upward"),
    [
        ("model/a.c", '#include "base/heap.h"', False),
        ("model/a.c", '#include "model/model.h"', False),
        ("model/a.c", "#include <stdio.h>", False),
        ("model/a.c", '#include "data/dataset.h"', True),
        ("data/a.c", '#include "model/model.h"', True),
        ("base/a.c", " #  include <model/model.h>", True),
        ("kernels/cpu/a.c", '#include "../../model/model.h"', True),
        ("train/run/a.c", '#include "train/start/resume.h"', False),
        ("train/start/a.c", '#include "train/run/run.h"', True),
        ("parallel/comm/a.c", '#include "parallel/fsdp.h"', True),
        ("cli/a.c", '#include "tests/unit/testing.h"', True),
    ],
)
def test_upward_and_sideways_includes_are_found(source, line, is_upward):
    assert bool(find_upward_includes(Path(source), line, read_directory_levels())) == is_upward
