"""Times single steps of long-lived processes, interleaved so that all see the same noise.

Each process appends a line of JSON to a file after every step, and is then sent SIGSTOP. A step's
time runs from SIGCONT to the next line. The first step is not timed.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from implementations import Bench, Result, Rounds
from workloads import Workload

POLL_SECONDS = 0.002

# Among three or more implementations, one that is this many times slower than the next slowest is
# dropped from later rounds.
MAX_SLOWDOWN = 3


class SteppedProcess:
    """An implementation's process, which is stopped except inside `time_step`."""

    def __init__(self, command: list[Any], log: Path, environment: dict[str, str]) -> None:
        self.log, self.logged_bytes = log, 0
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by close)
        self.process = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self.errors,
            env=os.environ | environment,
            start_new_session=True,
        )

    def time_step(self) -> Result:
        os.killpg(self.process.pid, signal.SIGCONT)
        started = time.perf_counter()
        while not self.log.exists() or self.log.stat().st_size == self.logged_bytes:
            if self.process.poll() is not None:
                self.errors.seek(0)
                sys.exit(f"{self.process.args!r} exited early\n{self.errors.read()}")
            time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - started
        os.killpg(self.process.pid, signal.SIGSTOP)
        self.logged_bytes = self.log.stat().st_size
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return Result(seconds, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)

    def read_log(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.errors.close()


# Starts an implementation in an empty directory.
Starter = Callable[[Path], SteppedProcess]


def make_longship_starter(bench: Bench, workload: Workload, *overrides: str) -> Starter:
    def start(directory: Path) -> SteppedProcess:
        command = replace(bench, step_count=10**6).prepare_train_command(workload, directory)
        timeout_override = "run.timeout=86400"  # or the watchdog would report SIGSTOP as a stall
        return SteppedProcess(
            [*command, timeout_override, *overrides], directory / "run" / "metrics.jsonl", {}
        )

    return start


def make_pytorch_starter(bench: Bench, workload: Workload, model: str) -> Starter:
    def start(directory: Path) -> SteppedProcess:
        command = [
            *(sys.executable, Path(__file__).with_name("pytorch_step.py"), model),
            *("--precision", bench.precision, "--threads", bench.thread_count),
            *("--shape", json.dumps(asdict(workload.shape)), "--log", directory / "log"),
            *("--rows", workload.sequence_count, "--documents", *workload.documents),
        ]
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(bench.program.parent / "torch-compile-cache")}
        return SteppedProcess(command, directory / "log", cache)

    return start


def run_interleaved(
    starters: Mapping[str, Starter], round_count: int
) -> tuple[Rounds, list[dict[str, Any]]]:
    """Returns each round's results, and the first process's log. Reverses the order each round."""
    processes: dict[str, SteppedProcess] = {}
    rounds: Rounds = []
    with ExitStack() as stack:
        for name, start in starters.items():
            processes[name] = start(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.callback(processes[name].close)
            processes[name].time_step()
        names = list(processes)
        for round_index in range(round_count):
            results = {name: processes[name].time_step() for name in names}
            rounds.append(results)
            times = ", ".join(f"{name} {result.seconds:.3f} s" for name, result in results.items())
            print(f"round {round_index + 1}: {times}", file=sys.stderr)
            *others, slowest = sorted(results, key=lambda name: results[name].seconds)
            if (
                len(others) > 1
                and results[slowest].seconds > MAX_SLOWDOWN * results[others[-1]].seconds
            ):
                names.remove(slowest)
            names.reverse()
        return rounds, next(iter(processes.values())).read_log()
