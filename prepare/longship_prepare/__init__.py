"""Turns text, JSON Lines, CSV, Parquet and Arrow into token files for longship."""

import sys


class InputError(Exception):
    """An error in the user's input. Its message states the location, the cause and the fix."""


def escape_string(text: object) -> str:
    """Escapes newlines and control characters, so that a path or a record prints on one line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def print_error(message: str) -> None:
    print(f"longship: {escape_string(message)}", file=sys.stderr)


def print_warning(message: str) -> None:
    print_error(f"warning: {message}")


def format_exception(error: BaseException) -> str:
    """Returns another library's error message on one line, for use inside a message."""
    return " ".join((getattr(error, "strerror", None) or str(error)).split())
