"""Runs a manual page's code blocks in a copy of the project, on less data."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import BUILD, EMULATED, LONGSHIP, ROOT, run_shell
from manual import NEEDS, make_script

UNAVAILABLE_NEEDS = {"gpu", "cluster"}

# Training keeps its steps, since pages name them, and gets short sequences and a short validation.
SHORT_SEQUENCE_WRAPPER = f"""
    if [ "$1" = train ] && [ "${{2#-}}" = "$2" ]; then
        set -- "$@" data.seq_len=32 data.valid_rows=4
    fi
    exec '{LONGSHIP}' "$@"
"""

# Commands that would run for many minutes, or until they are interrupted.
SHORTENED_COMMANDS = {
    r"^(.*bench/run\.py [a-z].*)": r"\1 --shrink 32 --rounds 1",
    r"^(.*bench/planner\.py .*)": r"\1 --shrink 32",
    r"^(.*bench/startup\.py)": r"\1 --documents 10000",
    r"^(.*bench/prepare\.py)": r"\1 --megabytes 1",
    r"(longship (train|eval) smol-32k.yaml.*)": r"\1 train.steps=2 data.seq_len=256",
    r"^mpirun -np 4 (?=longship train smol)": "mpirun -np 4 --oversubscribe ",
    r"(longship train (shorter|configs/long-rows).yaml[^#\n]*)": r"\1 run.stop_at=20 ",
    r"^(micromamba activate .*)": r"set +u; \1",
    r"^(tensorboard .*)": r"timeout 10 \1 --host 127.0.0.1 --port 0 || (($? == 124))",
}


def make_shortened_script(blocks):
    script = make_script(blocks)
    for command, shorter in SHORTENED_COMMANDS.items():
        script = re.sub(command, shorter, script, flags=re.MULTILINE)
    return script


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def copy_project(clone, script, corpus):
    """Also populates build/ as the quick start does. The programs that `script` names are wrappers
    of the real ones, so a page that rebuilds them cannot modify BUILD."""
    ignored = shutil.ignore_patterns(".git", "build", "build-*", "runs", "__pycache__", ".*_cache")
    shutil.copytree(ROOT, clone, ignore=ignored)
    for name in {"longship", *re.findall(r"\bbuild/([\w/-]+)", script)}:
        if (BUILD / name).is_file() and not name.startswith("venv/"):
            write_program(clone / "build" / name, f"exec '{BUILD / name}' \"$@\"")
    (clone / "build/venv").symlink_to(sys.prefix)
    (clone / "build/python-manual").symlink_to(corpus)


def write_small_corpus(directory):
    """Project files substitute for the Python manual, which would need the network."""
    (directory / "library").mkdir(parents=True)
    shutil.copy(ROOT / "docs/config.md", directory / "glossary.rst.txt")
    for index, source in enumerate(sorted(ROOT.glob("parallel/**/*.[ch]"))):
        shutil.copy(source, directory / "library" / f"{index}.rst.txt")
    return directory


def run_blocks(blocks, directory, request, config_directory=ROOT / "configs"):
    """Runs `blocks` in a copy of the project under `directory`, with `config_directory` as its
    configs/. Skips the test if a required tool is missing."""
    script = make_shortened_script(blocks)
    if "micromamba" in script and not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    needs = set().union(*(block.needs for block in blocks))
    if "nvcc" in needs and not EMULATED.exists():
        pytest.skip("needs a CUDA toolkit")
    if "network" in needs:
        corpus = request.getfixturevalue("python_manual")
    else:
        corpus = write_small_corpus(directory / "text")
    clone = directory / "longship"
    copy_project(clone, script, corpus)
    shutil.rmtree(clone / "configs")
    shutil.copytree(config_directory, clone / "configs")
    write_program(directory / "bin/longship", SHORT_SEQUENCE_WRAPPER)
    if re.search(r"runs/quickstart|\bruns[^/]", script):
        script = f"longship train configs/quickstart.yaml parallel.cp=1\n{script}"
    if "micromamba" in script:
        script = f'eval "$(micromamba shell hook --shell bash)"\n{script}'
    path = os.pathsep.join(
        [str(directory / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    run_shell(
        script,
        clone,
        PATH=path,
        HOME=directory,
        MAMBA_ROOT_PREFIX=directory / "mamba",
        LONGSHIP_BUILD=BUILD,
        OMP_WAIT_POLICY="passive",
        PYTEST_ADDOPTS=f"--basetemp={directory}/inner",
    )


def make_tier_params(page_name, page_blocks):
    """Yields a pytest parameter for each tier that adds blocks: default, slow and peer."""
    previous = []
    for tier, met in (("", set()), ("slow", {"slow", "network", "nvcc"}), ("peer", NEEDS)):
        available = met - UNAVAILABLE_NEEDS - {"root"}
        blocks = [block for block in page_blocks if block.as_shell and block.needs <= available]
        if blocks != previous and not all(block.file_name for block in blocks):
            names = {"slow", tier} if tier else set()
            marks = [getattr(pytest.mark, name) for name in names]
            yield pytest.param(blocks, marks=marks, id=f"{page_name} {tier}".strip())
        previous = blocks
