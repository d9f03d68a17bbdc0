"""Memory, thread count and open file count do not grow during a long run."""

import signal
from pathlib import Path

import pytest
from harness import BUILD, Job
from processes import TIMEOUT_SECONDS, UNBOUNDED_RUN_CONFIG, start_job_and_wait, wait_until

SETTINGS = {
    **UNBOUNDED_RUN_CONFIG,
    "data.valid_fraction": 0.2,
    "run.valid_every": 10,
    "checkpoint.every": 10,
    "checkpoint.keep": 2,
    "parallel.cp": 2,
}

# Leaking one small allocation per step, or 300 bytes per save, would exceed this.
HEAP_SLACK_KIB = 128

# At constant heap usage, malloc's layout varies a saving rank's resident memory by 1.5 MiB, so this
# bound only detects growth outside malloc.
RESIDENT_SLACK_KIB = 2048


def read_resource_usage(pid):
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "KiB": int(status["RssAnon"].split()[0]),
        "threads": int(status["Threads"]),
        "open files": len(list((process / "fd").iterdir())),
    }


class ResourceMonitor:
    def __init__(self, metrics, pids):
        self.metrics, self.pids, self.step_count = metrics, pids, 0

    def has_reached(self, step):
        self.step_count += self.metrics.read().count(b"\n")
        return self.step_count >= step

    def measure_min_usage(self, first_step):
        """Returns each rank's minimum usage over 200 steps, which excludes saves in progress."""
        for step in range(0, first_step, 100):
            wait_until(lambda step=step: self.has_reached(step + 100))
        samples = []
        wait_until(
            lambda: (
                samples.append([*map(read_resource_usage, self.pids)])
                or self.has_reached(first_step + 200)
            )
        )
        return [
            {resource: min(usage[resource] for usage in rank_usages) for resource in rank_usages[0]}
            for rank_usages in zip(*samples, strict=True)
        ]


@pytest.mark.slow
def test_memory_and_open_files_do_not_grow_over_5000_steps(tmp_path, monkeypatch):
    job, heap_log_directory = (
        Job(tmp_path, SETTINGS, BUILD / "longship-instrumented"),
        tmp_path / "heaps",
    )
    heap_log_directory.mkdir()
    monkeypatch.setenv("RECORD_HEAP", str(heap_log_directory))
    with (
        start_job_and_wait(job, 2) as (process, pids),
        (job.run / "metrics.jsonl").open("rb") as metrics,
    ):
        monitor = ResourceMonitor(metrics, pids)
        early, late = monitor.measure_min_usage(1000), monitor.measure_min_usage(6000)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(TIMEOUT_SECONDS) == 75
    print(early, late, sep="\n")
    for before, after in zip(early, late, strict=True):
        assert after.pop("KiB") <= before.pop("KiB") + RESIDENT_SLACK_KIB
        assert after == before
    for rank in "01":
        heap_kib = [int(line) // 1024 for line in (heap_log_directory / rank).read_text().split()]
        window = len(heap_kib) // 31  # 200 steps
        before, after = min(heap_kib[5 * window : 6 * window]), min(heap_kib[-window:])
        print(f"rank {rank}: {before} and then {after} KiB of heap")
        assert after <= before + HEAP_SLACK_KIB
    assert len(list(job.run.glob("*tfevents*"))) == 1
    assert len(list((job.run / "checkpoints").iterdir())) <= 2
