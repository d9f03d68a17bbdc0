"""Expands the inputs into a list of data files, in which each file occurs once."""

import errno
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longship_prepare import InputError, format_count, print_warning
from longship_prepare.documentation import find_documentation
from longship_prepare.token_file import is_token_file

EXAMPLE_COUNT = 5  # of the skipped files that a warning names
ANY_DEPTH = re.compile(r"(?<![^/])\*\*(/|$)")


class InputFile(NamedTuple):
    path: Path
    status: os.stat_result
    is_explicit: bool  # named on the command line, not found in a directory or by a glob

    def get_identity(self) -> tuple[int, ...]:
        """Includes size and time, because some FUSE file systems reuse inode numbers."""
        return self.status.st_dev, self.status.st_ino, self.status.st_size, self.status.st_mtime_ns


def _walk_tree(path: Path, visited: set[Path]) -> Iterator[InputFile]:
    """Follows links. A broken one raises OSError, as its data is missing."""
    try:
        status = path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            return
        raise
    if not stat.S_ISDIR(status.st_mode):
        yield InputFile(path, status, is_explicit=False)
    elif (directory := path.resolve()) not in visited:
        visited.add(directory)
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk_tree(child, visited)


def _expand_glob(pattern: str) -> Iterator[str]:
    """Expands `**` itself, because glob takes exponential time on cycles of links."""
    if not (any_depth := ANY_DEPTH.search(pattern)):
        yield from glob.iglob(pattern)
        return
    visited, remainder = set(), pattern[any_depth.end() :] or "*"
    for root in glob.iglob(pattern[: any_depth.start()] or "./"):
        for directory, children, _ in os.walk(root, followlinks=True):
            if (real_path := os.path.realpath(directory)) in visited:
                children.clear()
                continue
            visited.add(real_path)
            children[:] = sorted(child for child in children if not child.startswith("."))
            yield from _expand_glob(os.path.join(glob.escape(directory), remainder))


def _expand_input(name: str) -> list[InputFile]:
    """Sorts bytewise and omits hidden files, as the trainer does. An existing name is no glob."""
    pattern = name if os.path.lexists(name) else os.path.expanduser(name)
    is_literal = os.path.lexists(pattern)
    if is_literal and not os.path.isdir(pattern):
        return [InputFile(Path(pattern), os.stat(pattern), is_explicit=True)]
    matches = [pattern] if is_literal else sorted(_expand_glob(pattern))
    visited: set[Path] = set()
    files = [file for match in matches for file in _walk_tree(Path(match), visited)]
    if not files:
        raise InputError(f"no file matches or is under {name} (hidden files are skipped)")
    return sorted(files, key=lambda file: os.fsencode(file.path))


def _classify_non_data(file: InputFile) -> str | None:
    """Returns the kind of `file` if it is to be skipped."""
    if not stat.S_ISREG(file.status.st_mode):
        return None if file.is_explicit else "special file"
    if file.status.st_size == 0:
        return "empty file"
    return "token file" if not file.is_explicit and is_token_file(file.path) else None


def find_files(names: list[str], text_field: str | None, as_text: bool) -> list[Path]:
    """Returns the data files in the order of `names`, and warns of those that it skips."""
    files: list[InputFile] = []
    skipped: dict[str, list[Path]] = defaultdict(list)
    for name in dict.fromkeys(names):
        previous_count, kinds = len(files), set()
        for file in _expand_input(name):
            if kind := _classify_non_data(file):
                skipped[kind].append(file.path)
                kinds.add(kind)
            else:
                files.append(file)
        if len(files) == previous_count:
            if os.path.isfile(name):
                raise InputError(f"{name} is empty")
            raise InputError(f"{name} has no data, only {'s and '.join(sorted(kinds))}s")

    regular_paths = [file.path for file in files if stat.S_ISREG(file.status.st_mode)]
    documentation = find_documentation(regular_paths, text_field, as_text)
    documentation -= {file.path for file in files if file.is_explicit}
    unique_paths: dict[tuple[int, ...], Path] = {}
    for file in files:
        if file.path in documentation:
            skipped["documentation file"].append(file.path)
        elif file.get_identity() in unique_paths:
            skipped["repeated file"].append(file.path)
        else:
            unique_paths[file.get_identity()] = file.path

    for kind, repeated_paths in skipped.items():
        paths = list(dict.fromkeys(repeated_paths))
        examples = ", ".join(map(str, paths[:EXAMPLE_COUNT]))
        ellipsis = ", ..." if len(paths) > EXAMPLE_COUNT else ""
        print_warning(f"skipping {format_count(len(paths), kind)}: {examples}{ellipsis}")
    return list(unique_paths.values())
