"""run.trace, and the wait time metrics that are computed from the same spans."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from xml.etree import ElementTree

import pytest
from harness import EMULATED, ROOT, Job
from meshes import make_mesh
from stored import assert_same_run

TRACE_SETTINGS = {"run.trace": True, "train.steps": 5}
PASSES = ("forward pass", "loss", "backward pass")


def assert_nested(spans):
    """Viewers drop a span that overlaps another of its track without lying inside it."""
    ends = []
    for span in spans:
        while ends and ends[-1] <= span["begin"]:
            ends.pop()
        assert not ends or span["end"] <= ends[-1], span
        ends.append(span["end"])


def read_trace(path):
    """Validates the format. Returns each rank's sorted spans by track, with times in
    nanoseconds."""
    events = json.loads(path.read_text())["traceEvents"]
    names = defaultdict(dict)
    for event in events:
        times = {"M": set(), "X": {"ts", "dur"}}[event["ph"]]
        assert event.keys() == {"ph", "name", "pid", "tid", "args", *times}
        assert type(event["pid"]) is type(event["tid"]) is int and event["pid"] > 0
        if event["ph"] == "M":
            key = {"process_name": "pid", "thread_name": "tid"}[event["name"]]
            assert event[key] not in names[key]
            names[key][event[key]] = event["args"]["name"]
    ranks = defaultdict(lambda: defaultdict(list))
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= 0 and event["dur"] >= 0
        begin = round(1000 * event["ts"])
        span = {"name": event["name"], "begin": begin, "end": begin + round(1000 * event["dur"])}
        rank = int(names["pid"][event["pid"]].split()[1])
        ranks[rank][names["tid"][event["tid"]]].append(span | event["args"])
    for spans in (spans for tracks in ranks.values() for spans in tracks.values()):
        spans.sort(key=lambda span: (span["begin"], -span["end"]))
        assert_nested(spans)
    return ranks


def read_traced_steps(path):
    return [span["step"] for span in read_trace(path)[0]["host"] if span["name"] == "step"]


def get_step_spans(step, tracks, track):
    [step_span] = [span for span in tracks["host"] if span.get("step") == step]
    return [
        span for span in tracks[track] if step_span["begin"] <= span["begin"] < step_span["end"]
    ]


def sum_seconds(spans):
    return sum(span["end"] - span["begin"] for span in spans) / 1e9


@pytest.fixture(scope="module")
def pipeline_job(tmp_path_factory):
    settings = {**TRACE_SETTINGS, "train.rows": 3, **make_mesh(pp=2, cp=2)}
    job = Job(tmp_path_factory.mktemp("pipeline"), settings)
    job.train(ranks=4)
    return job


@pytest.mark.sanitize
def test_tracing_is_bit_identical(pipeline_job, tmp_path):
    untraced = Job(tmp_path, {**pipeline_job.settings, "run.trace": False})
    untraced.train(ranks=4)
    assert_same_run(pipeline_job, untraced)
    assert not list(untraced.run.glob("trace*"))
    for line in untraced.read_metrics():
        assert line["wait_seconds"].keys() == {"context", "pipeline", "shard", "data"}
        assert all(wait_seconds > 0 for wait_seconds in line["wait_seconds"].values())


def test_trace_shows_1f1b_on_shared_clock(pipeline_job):
    ranks = read_trace(pipeline_job.run / "trace.json")
    assert sorted(ranks) == [0, 1, 2, 3] and read_traced_steps(pipeline_job.run / "trace.json") == [
        2,
        3,
        4,
    ]
    first, last = (
        {
            f"{span['name'][0]}{span['micro_batch']}": span
            for span in get_step_spans(3, ranks[rank], "compute")
            if span["name"] in PASSES
        }
        for rank in (0, 2)
    )
    assert " ".join(first) == "f0 f1 b0 f2 b1 b2"
    assert " ".join(last) == "f0 l0 b0 f1 l1 b1 f2 l2 b2"
    for i in range(3):
        assert first[f"f{i}"]["end"] < last[f"f{i}"]["begin"]
        assert last[f"b{i}"]["end"] < first[f"b{i}"]["begin"]
    for rank, layer in ((0, 0), (2, 1)):
        layers = [span for span in get_step_spans(3, ranks[rank], "compute") if "layer" in span]
        assert Counter((span["name"], span["layer"]) for span in layers) == {
            ("layer forward", layer): 3,
            ("layer backward", layer): 3,
        }


def test_trace_shows_each_ring_step(pipeline_job):
    """The backward pass computes half of the local block first and the other half last."""
    compute = get_step_spans(3, read_trace(pipeline_job.run / "trace.json")[1], "compute")
    ring_steps = " ".join(
        f"{span['name'].split()[1][0]}{span['hop']}" for span in compute if "hop" in span
    )
    assert "f0 f1" in ring_steps and "b0 b1 b0" in ring_steps


def test_metrics_equal_maximum_of_per_rank_trace_sums(pipeline_job):
    ranks = read_trace(pipeline_job.run / "trace.json").values()
    line = pipeline_job.read_metrics()[2]
    for axis, received in line["received_bytes"].items():
        spans_by_rank = [get_step_spans(3, tracks, f"exchanges: {axis}") for tracks in ranks]
        totals = [sum(span["received_bytes"] for span in spans) for spans in spans_by_rank]
        assert max(totals) == received
        assert sum(totals) == sum(span["sent_bytes"] for spans in spans_by_rank for span in spans)
        waits = [
            [s for s in get_step_spans(3, tracks, "waits") if s["name"] == axis] for tracks in ranks
        ]
        assert max(map(sum_seconds, waits)) == pytest.approx(line["wait_seconds"][axis], abs=1e-6)


def test_diagram_shows_every_pass(pipeline_job):
    script = [sys.executable, ROOT / "scripts" / "draw_trace.py", pipeline_job.run / "trace.json"]
    svg = ElementTree.fromstring(subprocess.check_output(script))
    titles = Counter(title.text for title in svg.iterfind(".//{*}title"))
    assert [titles[name] for name in PASSES] == [12, 6, 12]


def test_short_jobs_write_traces_without_overwriting(tmp_path):
    job = Job(tmp_path, TRACE_SETTINGS)
    job.train({"run.stop_at": 1})
    job.train({"run.max_minutes": 1e-9}, status=75)
    job.train()
    job.train({"run.stop_at": 3}, "--rewind", "1")
    names = ["trace.json", "trace-2.json", "trace-3.json", "trace-4.json"]
    assert [read_traced_steps(job.run / name) for name in names] == [[1], [2], [4, 5], [3]]


@pytest.mark.emulated
@pytest.mark.parametrize("transport", ["nccl", "mpi"])
def test_gpu_spans_are_timed_on_streams(tmp_path, transport):
    """The emulator's clock advances only on tensor cores and in NCCL, whose stream runs last here.
    So a rank's wait time equals the duration of its exchanges."""
    settings = {"run.device": "cuda", "train.steps": 2, "train.rows": 1, "model.layers": 1}
    settings |= {"train.precision": "bf16", **make_mesh(tp=2, transport=transport)}
    job, untraced = (Job(tmp_path / name, settings, EMULATED) for name in "ab")
    job.train({"run.trace": True}, ranks=2, env={"EMULATOR_LAST_STREAM": "1"})
    tracks = read_trace(job.run / "trace.json")[1]
    names = Counter(span["name"] for span in tracks["compute"])
    assert all(names[name] == 1 for name in (*PASSES, "summing gradients", "optimizer"))
    assert all(sum_seconds([span]) > 0 for span in tracks["compute"] if "layer" in span)
    assert len(tracks["waits"]) == len(tracks["exchanges: tensor"])
    if transport == "nccl":
        untraced.train(ranks=2, env={"EMULATOR_LAST_STREAM": "1"})
        assert_same_run(job, untraced)
        wait_seconds = untraced.read_metrics()[1]["wait_seconds"]["tensor"]
        assert 0 < wait_seconds == pytest.approx(sum_seconds(tracks["exchanges: tensor"]), rel=0.01)
