"""TensorBoard shows the values in metrics.jsonl after restarts, resumes, rewinds and kills."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import numpy as np
import pytest
from harness import EMULATED, Job, make_validation_settings
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.summary.writer.event_file_writer import EventFileWriter

SETTINGS = {"train.steps": 6, "checkpoint.every": 2, "data.valid_fraction": 0.3}


def flatten_scalars(value, tag):
    if isinstance(value, dict):
        for key, member in value.items():
            yield from flatten_scalars(member, f"{tag}/{key}" if tag else key)
    elif value is not None:
        yield tag, float(np.float32(value))


def read_logged_scalars(job):
    scalars = {}
    for line in job.read_metrics():
        time_and_step = [line.pop("time"), line.pop("step")]
        for tag, value in flatten_scalars(line, ""):
            scalars.setdefault(tag, []).append([*time_and_step, value])
    return scalars


def load_scalars(reader):
    reader.Reload()
    scalars = {
        tag: [
            [event.wall_time, event.step, event.tensor_proto.float_val[0]]
            for event in reader.Tensors(tag)
        ]
        for tag in reader.Tags()["tensors"]
    }
    return {tag: points for tag, points in scalars.items() if points}


def make_event_reader(job):
    return EventAccumulator(str(job.run), tensor_size_guidance={"scalars": 0})


def find_latest_event_file(job):
    return max(job.run.glob("*.longship-metrics"))


def run_lifecycle(job):
    """Yields after each of a start, a restart, a resume, a rewind and a simulated kill."""
    job.train({"run.stop_at": 3, "run.valid_every": 1, "checkpoint.save": False})
    yield
    job.train({"run.stop_at": 2, "run.valid_every": 1})
    assert (job.run / "metrics-1.jsonl").exists()
    yield
    job.train({"run.stop_at": 5, "run.valid_every": 1})
    yield
    job.train({"run.stop_at": 4, "data.skip_steps": [3]}, "--rewind", 2)
    assert [line["loss"] is None for line in job.read_metrics()] == [False, False, True, False]
    yield
    # As after a kill in the middle of a record.
    events = find_latest_event_file(job)
    events.write_bytes(events.read_bytes()[:-20])
    job.train({"data.skip_steps": [3]})
    yield


@pytest.mark.sanitize
def test_readers_match_metrics_after_restart_resume_rewind_and_kill(tmp_path):
    job = Job(tmp_path, SETTINGS)
    live_reader = make_event_reader(job)
    for _ in run_lifecycle(job):
        assert (
            load_scalars(live_reader)
            == load_scalars(make_event_reader(job))
            == read_logged_scalars(job)
        )
    sizes = [path.stat().st_size for path in sorted(job.run.glob("*tfevents*"))]
    assert sizes[:-1] == [0] * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.emulated)])
def test_nested_fields_are_logged_as_scalars(tmp_path, device):
    job = Job(tmp_path, {"parallel.cp": 2, "run.device": device})
    job.program = EMULATED if device == "cuda" else job.program
    name = "naïve " + "x" * 150
    job.train(make_validation_settings({name: job.directory / "tokens.h5"}), ranks=2)
    scalars = load_scalars(make_event_reader(job))
    assert scalars == read_logged_scalars(job)
    nested = {f"valid_losses/{name}", "received_bytes/context", "wait_seconds/data"}
    assert nested <= scalars.keys()


def test_resume_keeps_foreign_event_files_and_rebuilds_missing_events(tmp_path):
    job = Job(tmp_path, SETTINGS)
    job.train({"run.stop_at": 2})
    moved = find_latest_event_file(job).rename(tmp_path / "moved")
    EventFileWriter(str(job.run)).close()
    [foreign] = job.run.glob("*tfevents*")
    foreign_with_longship_name = job.run / "events.out.tfevents.9000000000.longship-metrics"
    foreign_with_longship_name.write_bytes(foreign.read_bytes())
    (job.run / "events.out.tfevents.0000000001.longship-metrics").symlink_to(moved)
    before = {path: path.read_bytes() for path in job.run.glob("*tfevents*")}
    job.train()
    assert {path: path.read_bytes() for path in before} == before
    assert load_scalars(EventAccumulator(str(find_latest_event_file(job)))) == read_logged_scalars(
        job
    )


def poll_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.3)
    return result


@contextlib.contextmanager
def start_server(job, fast):
    """Yields a function that fetches all of the run's scalars through the HTTP API."""
    log = job.directory / "tensorboard.log"
    options = ["--host=127.0.0.1", "--port=0", "--reload_interval=1", f"--load_fast={fast}"]
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", f"--logdir={job.directory}", *options],
            stderr=errors,
        )

    def fetch_json(route, **query):
        url = f"{address[0]}/data/plugin/scalars/{route}?{urllib.parse.urlencode(query)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return json.load(reply)

    try:
        address = poll_until(lambda: re.search(r"http://127.0.0.1:\d+", log.read_text()))
        assert address, log.read_text()
        yield lambda: {
            tag: fetch_json("scalars", run="run", tag=tag)
            for tag in fetch_json("tags").get("run", {})
        }
    finally:
        process.terminate()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["true", "false"], ids=["rust", "python"])
def test_server_shows_every_scalar_regardless_of_start_time(tmp_path, fast):
    job = Job(tmp_path, SETTINGS)

    def assert_scalars_served(fetch_scalars):
        poll_until(lambda: fetch_scalars() == read_logged_scalars(job))
        assert fetch_scalars() == read_logged_scalars(job)

    with start_server(job, fast) as fetch_scalars:
        for _ in run_lifecycle(job):
            assert_scalars_served(fetch_scalars)
    with start_server(job, fast) as fetch_scalars:
        assert_scalars_served(fetch_scalars)
