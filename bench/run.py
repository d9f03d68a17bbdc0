#!/usr/bin/env python3
"""Times whole training steps on the CPU, and prints one of the tables of docs/performance.md.

Run it with build/venv/bin/python (scripts/setup --test), on a build with -DLONGSHIP_TESTS=ON.
`peers` and `experts` also need PyTorch and transformers (scripts/setup --test --peer).

A step is the forward pass, the loss, the backward pass and AdamW; longship's also loads its batch
and computes the gradient norm. Start-up is not timed. Nor is the first step, except under mpirun.
Implementations are interleaved: a value is a median over rounds, and a ratio is taken per round.
Peak memory is the process's peak resident set size, the interpreter and the libraries included.

workloads:
  S        a small model, on 2 sequences of 2,048 tokens
  L        the same model, on one document of 16,384
  P        the same model, on one sequence of 16,384 packed from 8 documents
  SmolLM2  SmolLM2-135M's shape, on one sequence of 2,048
"""

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import nan
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import interleaving
from implementations import Bench, Result, TimedRun, check_attended_pairs
from tables import (
    compute_median_seconds,
    find_fastest,
    format_speedup,
    format_throughput,
    get_peak_mib,
    has_cpu_flag,
    print_table,
)
from usage import LONGSHIP, measure_command
from workloads import AUX_WEIGHT, EXPERT_FFN_DIM, EXPERTS, SMALL, TOP_K, WORKLOADS, Workload

OTHER_BENCHMARKS = """the other benchmarks in bench/, each explained at the top of its file:
  attention.c     the CPU's attention, as a fraction of the peak
  checkpoints.c   saving and loading, against plain writes and reads
  kernels.c       a GPU's attention and matmul; pytorch_gpu.py does the same in PyTorch
  layouts.c       the imbalance and traffic of each context-parallel layout
  slow_link.c     how much of the ring's communication overlaps with attention
  planner.py      `longship plan` against measured steps
  prepare.py      `longship prepare` against the tokenizers library alone
  startup.py      the time and memory to start on millions of documents
"""

Table = list[dict[str, str]]  # each line maps a column's title to its cell

# PyTorch's own kernels, and the two libraries that it calls. longship's oneDNN reads these too.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SIZE_SCALING_BASE = Workload(1, (2048, 1024, 512, 256, 128, 128))

# The axis that has two ranks, the workload, and its sequences per step.
SPLITS = {
    "dp": ("dp", "L", 2),
    "tp": ("tp", "L", 1),
    "pp": ("pp", "L", 8),
    "cp-L": ("cp", "L", 1),
    "cp-P": ("cp", "P", 1),
}
TINY_DOCUMENT_LENGTH = 8


def benchmark_baselines(bench: Bench, options: argparse.Namespace) -> Table:
    """longship against the faster of eager and compiled PyTorch, and against transformers.

    The baselines `eager` and `compiled` are PyTorch, and `llama` is transformers. PyTorch's memory
    is the smaller of its two. The fraction of the peak is longship's `utilisation`.
    """
    if options.avx2:
        bench = replace(bench, program=bench.program.with_name("longship-avx2"))
        os.environ.update(AVX2_ONLY)
    rows = []
    for name in options.workloads:
        workload = WORKLOADS[name].shrink(options.shrink)
        starters = {
            baseline: interleaving.make_pytorch_starter(bench, workload, baseline)
            for baseline in options.peers
        }
        starters = {"longship": interleaving.make_longship_starter(bench, workload), **starters}
        rounds, steps = interleaving.run_interleaved(starters, bench.round_count)
        check_attended_pairs(steps, workload)
        peak = steps[0]["model_flops"] / steps[0]["seconds"] / (steps[0]["utilisation"] or nan)
        rate = steps[0]["model_flops"] / compute_median_seconds(rounds, "longship")
        row = {
            "workload": name,
            "tokens/s": format_throughput(rounds, "longship", workload),
            "of peak": f"{rate / peak:.0%}",
            "MiB": f"{get_peak_mib(rounds, 'longship'):,.0f}",
        }
        for title, names in (("PyTorch", {"eager", "compiled"}), ("transformers", {"llama"})):
            if selected := names & set(options.peers):
                best = find_fastest(rounds, selected)
                row[f"{title}, tokens/s"] = format_throughput(rounds, best, workload)
                row[f"{title}, MiB"] = (
                    f"{min(get_peak_mib(rounds, baseline) for baseline in selected):,.0f}"
                )
                row[f"speed over {title}"] = format_speedup(rounds, "longship", best)
        rows.append(row)
    return rows


def benchmark_size_scaling(bench: Bench, options: argparse.Namespace) -> Table:
    """A packed sequence against one ten times as long, and against ten times the layers."""
    base = SIZE_SCALING_BASE.shrink(options.shrink)
    cases = {
        "the base": base,
        "ten times the row": replace(base, documents=base.documents * 10),
        "ten times the layers": replace(base, shape=replace(SMALL, layers=10 * SMALL.layers)),
    }
    starters = {
        name: interleaving.make_longship_starter(bench, workload)
        for name, workload in cases.items()
    }
    rounds, _ = interleaving.run_interleaved(starters, bench.round_count)
    base_mib = get_peak_mib(rounds, "the base")
    return [
        {
            "case": name,
            "tokens/s": format_throughput(rounds, name, workload),
            "time over the base": format_speedup(rounds, "the base", name),
            "memory over the base": f"{get_peak_mib(rounds, name) / base_mib:.2f}",
        }
        for name, workload in cases.items()
    ]


def benchmark_kernel_profile(bench: Bench, options: argparse.Namespace) -> Table:
    """Each kernel's fraction of the step time, and the fraction of the peak that it reaches."""
    program = bench.program.with_name("longship-profiled")
    rows: dict[str, dict[str, str]] = {}
    for name in options.workloads:
        with TemporaryDirectory() as directory:
            job = replace(bench, program=program, step_count=1 + bench.round_count)
            workload = WORKLOADS[name].shrink(options.shrink)
            output = measure_command(*job.prepare_train_command(workload, Path(directory))).output
        for kernel, (time_fraction, peak_fraction) in json.loads(output.splitlines()[-1]).items():
            rate = f" at {peak_fraction:.0%} of peak" if peak_fraction else ""
            rows.setdefault(kernel, {"kernel": kernel})[name] = f"{time_fraction:.1%}{rate}"
    return list(rows.values())


def benchmark_rank_scaling(bench: Bench, options: argparse.Namespace) -> Table:
    """Two ranks against one on the same step, each with one thread and bound to a core."""
    runs: dict[str, TimedRun] = {}
    cases = []
    for split in options.splits:
        axis, name, sequence_count = SPLITS[split]
        workload = replace(WORKLOADS[name], sequence_count=sequence_count).shrink(options.shrink)
        step = f"{sequence_count} x {name}"
        runs[step] = partial(bench.time_longship, workload, ranks=1)
        runs[split] = partial(bench.time_longship, workload, f"parallel.{axis}=2", ranks=2)
        cases.append((split, axis, step, workload))
    rounds = bench.run_interleaved(runs)
    return [
        {
            "mesh": f"{axis} 2",
            "rows in a step": step,
            "one rank, tokens/s": format_throughput(rounds, step, workload),
            "two ranks, tokens/s": format_throughput(rounds, split, workload),
            "speed ratio": format_speedup(rounds, split, step),
        }
        for split, axis, step, workload in cases
    ]


def benchmark_layouts(bench: Bench, options: argparse.Namespace) -> Table:
    """The time that the balanced layout saves over zigzag, on P at cp 2, against the prediction.

    Attention's time is what the zigzag step saves when its documents are made tiny. It is predicted
    to fall in the ratio of the two layouts' cp_imbalance.
    """
    packed = WORKLOADS["P"].shrink(options.shrink)
    document_count, remainder = divmod(packed.seq_len, TINY_DOCUMENT_LENGTH)
    tiny = replace(
        packed,
        documents=(TINY_DOCUMENT_LENGTH + remainder,)
        + (TINY_DOCUMENT_LENGTH,) * (document_count - 1),
    )

    def make_run(workload: Workload, layout: str) -> TimedRun:
        return partial(
            bench.time_longship, workload, "parallel.cp=2", f"parallel.cp_layout={layout}", ranks=2
        )

    rounds = bench.run_interleaved(
        {
            "zigzag": make_run(packed, "zigzag"),
            "balanced": make_run(packed, "balanced"),
            "tiny documents": make_run(tiny, "zigzag"),
        }
    )

    def compute_columns(results: dict[str, Result]) -> dict[str, float]:
        zigzag, balanced = results["zigzag"], results["balanced"]
        attention = zigzag.seconds - results["tiny documents"].seconds
        predicted = attention * (1 - balanced.cp_imbalance / zigzag.cp_imbalance)
        return {
            "zigzag, imbalance": zigzag.cp_imbalance,
            "balanced, imbalance": balanced.cp_imbalance,
            "zigzag, s": zigzag.seconds,
            "of which attention, s": attention,
            "predicted saving, s": predicted,
            "saving, s": zigzag.seconds - balanced.seconds,
            "share of the prediction": (zigzag.seconds - balanced.seconds) / predicted,
        }

    columns_by_round = [compute_columns(results) for results in rounds]
    return [
        {
            column: f"{median(results[column] for results in columns_by_round):.2f}"
            for column in columns_by_round[0]
        }
    ]


def benchmark_experts(bench: Bench, options: argparse.Namespace) -> Table:
    """Experts against a dense model with the same active weights, and transformers' Mixtral."""
    workload = WORKLOADS["S"].shrink(options.shrink)
    moe = {"experts": EXPERTS, "top_k": TOP_K, "ffn_dim": EXPERT_FFN_DIM, "aux_weight": AUX_WEIGHT}
    overrides = [f"model.moe.{key}={value}" for key, value in moe.items()]
    sparse, dense = f"longship, {EXPERTS} experts, top-{TOP_K}", "longship, dense"
    starters = {
        sparse: interleaving.make_longship_starter(bench, workload, *overrides),
        dense: interleaving.make_longship_starter(bench, workload),
    }
    for kind in ("eager", "grouped_mm"):
        starters[f"Mixtral, {kind} experts"] = interleaving.make_pytorch_starter(
            bench, workload, f"mixtral-{kind}"
        )
    rounds, _ = interleaving.run_interleaved(starters, bench.round_count)
    return [
        {
            "model": name,
            "tokens/s": format_throughput(rounds, name, workload),
            "MiB": f"{get_peak_mib(rounds, name):,.0f}",
            "longship's experts over this": format_speedup(rounds, sparse, name),
        }
        for name in starters
    ]


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_shared_options() -> argparse.ArgumentParser:
    has_bf16 = any(map(has_cpu_flag, ("avx512_bf16", "amx_bf16", "bf16")))
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--longship", type=Path, default=LONGSHIP, help="the executable")
    shared.add_argument(
        "--rounds", type=parse_positive_integer, default=3, help="runs of each implementation"
    )
    shared.add_argument(
        "--steps", type=parse_positive_integer, default=1, help="in a run of `scaling` or `layouts`"
    )
    shared.add_argument(
        "--shrink", type=parse_positive_integer, default=1, help="divides documents' lengths"
    )
    shared.add_argument(
        "--threads", type=parse_positive_integer, default=2, help="of a run without mpirun"
    )
    shared.add_argument(
        "--precisions",
        nargs="+",
        choices=["fp32", "bf16"],
        default=["fp32", "bf16"] if has_bf16 else ["fp32"],
        help="by default, bf16 only if the CPU has bf16 instructions",
    )
    return shared


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=OTHER_BENCHMARKS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, title="tables", metavar="TABLE")

    def add_command(
        name: str, run: Callable[..., Table], **choices: list[str]
    ) -> argparse.ArgumentParser:
        summary = (run.__doc__ or "").partition(".")[0]
        options = commands.add_parser(
            name, parents=[make_shared_options()], help=summary, description=run.__doc__
        )
        options.set_defaults(run=run, title=summary)
        for flag, values in choices.items():
            options.add_argument(
                f"--{flag}", nargs="+", choices=values, default=values, help="by default, all"
            )
        return options

    baselines_parser = add_command(
        "peers",
        benchmark_baselines,
        workloads=list(WORKLOADS),
        benchmark_baselines=["eager", "compiled", "llama"],
    )
    baselines_parser.add_argument(
        "--avx2", action="store_true", help="limit all to AVX2, and so to fp32"
    )
    add_command("growth", benchmark_size_scaling)
    add_command("profile", benchmark_kernel_profile, workloads=list(WORKLOADS))
    add_command("scaling", benchmark_rank_scaling, splits=list(SPLITS))
    add_command("layouts", benchmark_layouts)
    add_command("experts", benchmark_experts)
    options = parser.parse_args()
    if getattr(options, "avx2", False):
        options.precisions = ["fp32"]
    if not options.longship.is_file():
        parser.error(f"{options.longship} does not exist: build it, or pass --longship")
    return options


def main() -> None:
    options = parse_options()
    rows: Table = []
    for precision in options.precisions:
        program = options.longship.resolve()
        bench = Bench(program, precision, options.threads, options.steps, options.rounds)
        rows += [{"precision": precision, **row} for row in options.run(bench, options)]
    print_table(options.title, bench, rows)
    if options.shrink > 1:
        print(f"\nDocuments were {options.shrink} times shorter than the workloads'.")


if __name__ == "__main__":
    main()
