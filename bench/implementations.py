"""Writes longship's data and config for a workload, and times complete runs, interleaved.

Runs under mpirun are timed this way, from their metrics. interleaving.py times single steps.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from usage import measure_command
from workloads import Workload


@dataclass(frozen=True)
class Result:
    seconds: float  # median step time
    peak_mib: float  # peak resident set size
    cp_imbalance: float = 1


TimedRun = Callable[[], Result]
Rounds = list[dict[str, Result]]  # for each round, the results by implementation name


def write_documents(path: Path, workload: Workload) -> None:
    """Writes one step's data. A document of N (input, target) pairs has N + 1 tokens."""
    import h5py  # here, so that --help works without them
    import numpy as np

    offsets = np.cumsum(
        [0, *(length + 1 for length in workload.documents * workload.sequence_count)]
    )
    with h5py.File(path, "w") as file:
        file["tokens"] = np.random.default_rng(0).integers(workload.shape.vocab, size=offsets[-1])
        file["offsets"] = offsets


def check_attended_pairs(steps: list[dict[str, Any]], workload: Workload) -> None:
    if any(step["attended_pairs"] != workload.attended_pairs for step in steps):
        sys.exit(
            f"longship reported attended_pairs other than {workload.attended_pairs} for {workload}"
        )


@dataclass(frozen=True)
class Bench:
    """The settings that all implementations share."""

    program: Path
    precision: str
    thread_count: int
    step_count: int
    round_count: int

    def make_config(self, workload: Workload, directory: Path) -> dict[str, Any]:
        return {
            "model": asdict(workload.shape),
            "data": {
                "train": str(directory / "tokens.h5"),
                "seq_len": workload.seq_len,
                "packing": "split",
                "shuffle": False,
            },
            "train": {
                "steps": self.step_count,
                "rows": workload.sequence_count,
                "precision": self.precision,
            },
            "checkpoint": {"save": False},
            "run": {"dir": str(directory / "run"), "device": "cpu", "threads": self.thread_count},
        }

    def prepare_train_command(self, workload: Workload, directory: Path) -> list[Any]:
        """Writes the documents and config of `workload` to `directory`, and returns the command."""
        write_documents(directory / "tokens.h5", workload)
        config = directory / "bench.yaml"
        config.write_text(json.dumps(self.make_config(workload, directory)))
        return [self.program, "train", config]

    def time_longship(
        self, workload: Workload, *overrides: str, ranks: int | None = None
    ) -> Result:
        """Times one run. With `ranks`, runs under mpirun with one thread and core per rank."""
        launcher = (
            ["mpirun", "--map-by", "core", "--bind-to", "core", "-np", ranks] if ranks else []
        )
        threads = ["run.threads=1"] if ranks else []
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            command = [
                *launcher,
                *self.prepare_train_command(workload, directory),
                *threads,
                *overrides,
            ]
            peak_mib = measure_command(*command, environment=as_root).peak_bytes / 2**20
            lines = (directory / "run" / "metrics.jsonl").read_text().splitlines()
        steps = [json.loads(line) for line in lines]
        check_attended_pairs(steps, workload)
        seconds = median(step["seconds"] for step in steps)
        return Result(seconds, peak_mib, steps[0].get("cp_imbalance") or 1)

    def run_interleaved(self, runs: Mapping[str, TimedRun]) -> Rounds:
        """Reverses the order each round, so that drift in machine speed biases no result."""
        rounds = []
        for round_index in range(self.round_count):
            results = {}
            for name in reversed(list(runs)) if round_index % 2 else runs:
                result = results[name] = runs[name]()
                print(
                    f"round {round_index + 1}, {name}: {result.seconds:.3f} s a step, "
                    f"{result.peak_mib:.0f} MiB",
                    file=sys.stderr,
                )
            rounds.append(results)
        return rounds
