"""Every call into transformers, which takes a second or two to import and is imported on demand."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from logging.handlers import BufferingHandler
from types import ModuleType
from typing import Any

import jinja2

from longship_prepare import InputError, format_exception

MIN_VERSION = (5, 27)  # as in pyproject.toml


def _make_installation_error(problem: str) -> InputError:
    requirement = f"transformers=={MIN_VERSION[0]}.{MIN_VERSION[1]}.*"
    return InputError(f"{problem}. Run `{sys.executable} -m pip install '{requirement}'`")


@cache
def _import_transformers() -> ModuleType:
    if "transformers" not in sys.modules:
        # None makes a module absent. transformers would import these wherever they are installed.
        for name in "torch", "torchvision", "torchaudio", "mistral_common":
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    try:
        import transformers
    except ImportError as error:
        raise _make_installation_error(
            f"cannot import transformers: {format_exception(error)}"
        ) from None
    version = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", version))) < MIN_VERSION:
        raise _make_installation_error(f"transformers {version} is too old for prepare")
    return transformers


@contextmanager
def _capture_log() -> Iterator[list[logging.LogRecord]]:
    """Collects transformers' log records, and prints neither them nor Python's warnings."""
    logger, handler = logging.getLogger("transformers"), BufferingHandler(sys.maxsize)
    previous_handlers, previous_level = logger.handlers, logger.level
    logger.handlers = [handler]
    logger.setLevel(logging.WARNING)
    _import_transformers().logging.warning_once.cache_clear()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield handler.buffer
    finally:
        logger.handlers = previous_handlers
        logger.setLevel(previous_level)


def load_pretrained(name: str, ignores_class: bool = False) -> tuple[Any, bool]:
    """Returns the tokenizer of a directory or a hub model, and whether transformers warned.

    With `ignores_class`, tokenizer.json is loaded as it is, whatever class the other files name.
    """
    transformers = _import_transformers()
    loader = transformers.TokenizersBackend if ignores_class else transformers.AutoTokenizer
    with _capture_log() as records:
        return loader.from_pretrained(name, trust_remote_code=False), bool(records)


def get_jinja_environment() -> jinja2.Environment:
    """Returns the sandbox, filters and extensions in which apply_chat_template renders."""
    version = _import_transformers().__version__
    try:
        # No public function returns the environment.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        return _compile_jinja_template("").environment
    except (ImportError, AttributeError, TypeError) as error:
        raise _make_installation_error(
            f"transformers {version} has no usable _compile_jinja_template: "
            + format_exception(error)
        ) from None
