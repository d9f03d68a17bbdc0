"""Formats benchmark results as Markdown tables."""

import platform
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from implementations import Bench, Rounds
from workloads import Workload


def read_cpu_field(name: str) -> str:
    match = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else ""


def has_cpu_flag(flag: str) -> bool:
    return flag in (read_cpu_field("flags") or read_cpu_field("Features")).split()


def format_cpu_name() -> str:
    details = [
        f"{key} {read_cpu_field(key)}" for key in ("cpu family", "model") if read_cpu_field(key)
    ]
    details += filter(has_cpu_flag, ("avx2", "avx512f", "avx512_bf16", "amx_bf16"))
    return ", ".join([read_cpu_field("model name") or platform.machine(), *details])


def print_table(title: str, bench: Bench, rows: list[dict[str, str]]) -> None:
    print(f"\n{title}. CPU: {format_cpu_name()}. Rounds: {bench.round_count}.\n")
    for cells in [
        list(rows[0]),
        ["---"] * len(rows[0]),
        *([row.get(key, "") for key in rows[0]] for row in rows),
    ]:
        print(f"| {' | '.join(cells)} |", flush=True)


def compute_median_seconds(rounds: Rounds, name: str) -> float:
    """Returns the median step time over the rounds that include `name`."""
    return median(results[name].seconds for results in rounds if name in results)


def find_fastest(rounds: Rounds, names: Iterable[str]) -> str:
    return min(names, key=lambda name: compute_median_seconds(rounds, name))


def format_throughput(rounds: Rounds, name: str, workload: Workload) -> str:
    """Formats the throughput of `name` in tokens/s."""
    return f"{workload.token_count / compute_median_seconds(rounds, name):,.0f}"


def format_speedup(rounds: Rounds, name: str, other: str) -> str:
    """Formats the speedup of `name` over `other`: the median of the per-round ratios."""
    shared_rounds = [results for results in rounds if name in results and other in results]
    return (
        f"{median(results[other].seconds / results[name].seconds for results in shared_rounds):.2f}"
    )


def get_peak_mib(rounds: Rounds, name: str) -> float:
    return max(results[name].peak_mib for results in rounds if name in results)
