#!/usr/bin/env python3
"""Compares `longship plan` with measured steps on this machine.

It first writes a hardware file for the machine, by fitting the rates of matmul, attention and
memory to three small jobs, each of which depends mostly on one of them. None has the shape or the
data of the workloads S, L or P (bench/run.py --help). It then prints planned and measured steps for
those three, and the two-rank search's ranking beside each mesh's measured step.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from implementations import Bench, TimedRun
from tables import compute_median_seconds
from usage import LONGSHIP, measure_command
from workloads import WORKLOADS, Shape, Workload

Hardware = dict[str, Any]

# The calibration workloads, by the hardware keys that each one fits.
CALIBRATION_WORKLOADS = {
    ("matmul_share",): Workload(3, (512,), Shape(2, 384, 6, 2, 1024, 2048)),
    ("attention_forward_share", "attention_backward_share"): Workload(
        1, (10240,), Shape(1, 128, 2, 1, 128, 256)
    ),
    ("memory_gb_per_s",): Workload(12, (128,) * 24, Shape(2, 32, 1, 1, 512, 1024)),
}

# Above any core's peak rate, so that every fitted efficiency is below 1.
INITIAL_HARDWARE = {"extends": "cpu", "fp32_tflops": 10, "bf16_tflops": 10, "memory_gb_per_s": 10}
INITIAL_HARDWARE |= {
    "matmul_share": 0.01,
    "attention_forward_share": 0.01,
    "attention_backward_share": 0.01,
}


@dataclass(frozen=True)
class Planner:
    bench: Bench
    directory: Path

    def run_plan(self, workload: Workload, hardware: Hardware, *flags: Any) -> Any:
        path = self.directory / "hardware.yaml"
        path.write_text(json.dumps(hardware))
        program, _, config = self.bench.prepare_train_command(workload, self.directory)
        command = [program, "plan", config, "--hardware", path, "--json", *flags]
        return json.loads(measure_command(*command).output)

    def measure_step_seconds(self, jobs: dict[str, TimedRun]) -> dict[str, float]:
        rounds = self.bench.run_interleaved(jobs)
        return {name: compute_median_seconds(rounds, name) for name in jobs}

    def fit_hardware(self) -> Hardware:
        """Scales each rate by planned over measured time of its workload, until they converge."""
        calibration_planner = Planner(replace(self.bench, step_count=5), self.directory)
        jobs: dict[str, TimedRun] = {
            keys[0]: partial(calibration_planner.bench.time_longship, workload)
            for keys, workload in CALIBRATION_WORKLOADS.items()
        }
        measured = calibration_planner.measure_step_seconds(jobs)
        hardware: Hardware = dict(INITIAL_HARDWARE)
        for _ in range(12):
            for keys, workload in CALIBRATION_WORKLOADS.items():
                time_ratio = self.run_plan(workload, hardware)["step_seconds"] / measured[keys[0]]
                for key in keys:
                    hardware[key] *= time_ratio
        return hardware


def compare_steps(planner: Planner, hardware: Hardware, workloads: dict[str, Workload]) -> None:
    bench = planner.bench
    measured = planner.measure_step_seconds(
        {name: partial(bench.time_longship, w) for name, w in workloads.items()}
    )
    print("\n| workload | planned, s | measured, s | error |\n| --- | --- | --- | --- |")
    for name, workload in workloads.items():
        planned, actual = planner.run_plan(workload, hardware)["step_seconds"], measured[name]
        print(f"| {name} | {planned:.3f} | {actual:.3f} | {planned / actual - 1:+.0%} |")


def compare_search(planner: Planner, hardware: Hardware, name: str, workload: Workload) -> None:
    """Measures the best candidate of each mesh."""
    best: dict[str, Any] = {}
    for candidate in planner.run_plan(workload, hardware, "--search", "--ranks", 2)["candidates"]:
        axis = next(axis for axis in ("tp", "cp", "pp", "dp") if candidate["mesh"][axis] == 2)
        best.setdefault(f"{axis} 2", candidate)
    run = partial(planner.bench.time_longship, workload, ranks=2)
    measured = planner.measure_step_seconds(
        {mesh: partial(run, *candidate["overrides"].split()) for mesh, candidate in best.items()}
    )
    print(f"\n| {name} on two ranks | planned, s | measured, s |\n| --- | --- | --- |")
    for mesh, candidate in best.items():
        times = f"{candidate['step_seconds']:.3f} | {measured[mesh]:.3f}"
        print(f"| {mesh}: {candidate['overrides']} | {times} |")
    excess = measured[next(iter(best))] / min(measured.values()) - 1
    print(f"\nThe search's first candidate took {excess:.0%} longer than the best.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longship", type=Path, default=LONGSHIP, help="the executable")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--threads", type=int, default=2, help="of the runs on one rank")
    parser.add_argument("--steps", type=int, default=3, help="in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each job")
    parser.add_argument("--shrink", type=int, default=1, help="divides the documents' lengths")
    parser.add_argument("--keep", type=Path, help="a directory for the fitted hardware files")
    options = parser.parse_args()
    workloads = {name: WORKLOADS[name].shrink(options.shrink) for name in "SLP"}
    bench = Bench(
        options.longship, options.precision, options.threads, options.steps, options.rounds
    )

    def fit_and_report(planner: Planner) -> Hardware:
        hardware = planner.fit_hardware()
        name = f"{options.precision}-{planner.bench.thread_count}-threads.yaml"
        print(f"\n{name}: {json.dumps(hardware)}")
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            (options.keep / name).write_text(json.dumps(hardware, indent=0))
        return hardware

    with tempfile.TemporaryDirectory() as directory:
        single_rank = Planner(bench, Path(directory))
        compare_steps(single_rank, fit_and_report(single_rank), workloads)
        two_ranks = Planner(replace(bench, thread_count=1), Path(directory))
        hardware = fit_and_report(two_ranks)
        for name in "SP":
            compare_search(two_ranks, hardware, name, workloads[name])


if __name__ == "__main__":
    main()
