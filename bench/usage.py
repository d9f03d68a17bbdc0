"""Runs a command to completion, and measures its time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LONGSHIP = Path(os.environ.get("LONGSHIP_BUILD", ROOT / "build")) / "longship"


class Usage(NamedTuple):
    output: str  # standard output
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident; never less than the caller's own, which a new process inherits


def measure_command(*command: object, environment: Mapping[str, str] = {}) -> Usage:
    """Exits with the command's standard error if it fails."""
    arguments = [str(argument) for argument in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env={**os.environ, **environment},
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"exit {process.returncode} from {' '.join(arguments)}\n{errors.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Usage(output.read(), seconds, cpu_seconds, usage.ru_maxrss * 1024)
