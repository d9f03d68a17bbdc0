"""Runs libFuzzer programs, each until it has used its CPU time or finds a failure.

A rejected input frees nothing, so memory use grows. Each fuzzer therefore restarts after a round,
from the corpus that it keeps in PROGRAM.corpus/. A failing input is saved as PROGRAM.crash-HASH.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

ROUND_INPUTS = 60_000

# The quarantine still exceeds what one input frees.
# With the defaults, most of the time goes to page faults.
ASAN_OPTIONS = "quarantine_size_mb=16:allocator_release_to_os_interval_ms=-1:malloc_context_size=5"


def get_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_round(program, seconds):
    corpus = Path(f"{program}.corpus")
    corpus.mkdir(exist_ok=True)
    flags = {
        "runs": ROUND_INPUTS,
        "max_total_time": max(1, round(seconds)),
        "max_len": 8192,
        "timeout": 120,
        "rss_limit_mb": 6000,
        "malloc_limit_mb": 100,
        "detect_leaks": 0,  # the harness checks for leaks
        "dict": f"{corpus}.dict",
        "artifact_prefix": f"{program}.",
    }
    return subprocess.run(
        [program, corpus, *(f"-{name}={value}" for name, value in flags.items())],
        env={**os.environ, "LONGSHIP_FUZZ_CORPUS": str(corpus), "ASAN_OPTIONS": ASAN_OPTIONS},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )


def run_fuzzer(program, seconds):
    start_seconds, input_count = get_cpu_seconds(), 0
    while True:
        result = run_round(program, start_seconds + seconds - get_cpu_seconds())
        if result.returncode != 0:
            print(f"{result.stderr[-6000:]}\n{program.name} found a failure", flush=True)
            return False
        count, edge_count = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stderr)[-1]
        input_count += int(count)
        if (used_seconds := get_cpu_seconds() - start_seconds) >= seconds:
            summary = f"{input_count} inputs, {edge_count} edges, {used_seconds:.0f} CPU s"
            print(f"{program.name}: {summary}", flush=True)
            return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, for each")
    arguments = parser.parse_args()
    results = [run_fuzzer(program.resolve(), arguments.seconds) for program in arguments.programs]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
