"""The command line. It imports no other package, so that --help works before they are installed."""

import argparse
from pathlib import Path
from typing import NoReturn

from longship_prepare import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `longship prepare --help`")


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="longship prepare",
        description="Tokenise text, JSON Lines, CSV, Parquet and Arrow into a file for data.train.",
        allow_abbrev=False,
    )
    add_flag, add_eos_flag = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_flag(
        "inputs", nargs="+", metavar="INPUT", help="files, directories or globs; may be compressed"
    )
    add_flag("--tokenizer", required=True, metavar="NAME|PATH|bytes", help="on the hub, or on disk")
    add_flag("--out", required=True, type=Path, metavar="FILE.h5", help="the token file to write")
    add_flag("--force", action="store_true", help="replace an output that exists")
    add_eos_flag(
        "--no-eos", action="store_true", help="do not end each document with the end token"
    )
    add_eos_flag("--eos-token", metavar="TOKEN", help="the end token (default: the tokenizer's)")
    add_flag(
        "--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the tokenizer's"
    )
    add_flag(
        "--text-field",
        metavar="NAME",
        help="a record's field (default: a conversation, else text, else input_ids)",
    )
    add_flag("--as-text", action="store_true", help="read JSON and CSV files as plain text")
    add_flag(
        "--min-tokens", type=int, default=0, metavar="N", help="drop documents with fewer tokens"
    )
    add_flag(
        "--valid-fraction", type=float, metavar="F", help="the fraction of documents to hold out"
    )
    add_flag(
        "--valid-out",
        type=Path,
        metavar="FILE.h5",
        help="the validation file (default: FILE.valid.h5)",
    )
    options = parser.parse_intermixed_args(arguments)

    if options.min_tokens < 0:
        parser.error(f"--min-tokens must be at least 0, not {options.min_tokens}")
    if options.valid_fraction is not None and not 0 <= options.valid_fraction < 1:
        parser.error(f"--valid-fraction must be in [0, 1), not {options.valid_fraction}")
    if options.valid_out and not options.valid_fraction:
        parser.error("--valid-out needs a --valid-fraction above 0")
    return options
