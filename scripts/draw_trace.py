"""Draws the last step of a trace: each rank's passes, and under them its waits.

python3 scripts/draw_trace.py runs/NAME/trace.json > docs/trace.svg
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]

COLOURS = {
    "forward pass": "#56b4e9",
    "loss": "#f0e442",
    "backward pass": "#009e73",
    "optimizer": "#cc79a7",
    "waits": "#d55e00",
    "waiting for all ranks": "#999999",
}
LEFT, WIDTH, TOP, PASS_HEIGHT, WAIT_HEIGHT, PITCH = 64, 800, 26, 26, 7, 44


def draw_bar(kind: str, left: float, top: float, width: float, height: float) -> str:
    shape = f'x="{left:.1f}" y="{top}" width="{width:.1f}" height="{height}"'
    return f'<rect {shape} fill="{COLOURS[kind]}"><title>{kind}</title></rect>'


def draw_label(left: float, baseline: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{left:.1f}" y="{baseline}" text-anchor="{anchor}">{text}</text>'


def draw_spans(events: list[Event], step: Event, tops: dict[int, int]) -> Iterator[str]:
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    scale = WIDTH / step["dur"]
    for span in events:
        kind = "waits" if tracks.get(span["tid"]) == "waits" else span["name"]
        if span["ph"] != "X" or span["ts"] < step["ts"] or kind not in COLOURS:
            continue
        left, width = LEFT + (span["ts"] - step["ts"]) * scale, span["dur"] * scale
        top = tops[span["pid"]]
        if tracks[span["tid"]] != "compute":
            if width >= 0.5:
                yield draw_bar(kind, left, top + PASS_HEIGHT + 1, width, WAIT_HEIGHT)
            continue
        yield draw_bar(kind, left, top, max(width - 0.6, 0.3), PASS_HEIGHT)
        if width > 10 and "micro_batch" in span["args"]:
            yield draw_label(left + width / 2, top + 18, span["args"]["micro_batch"], "middle")


def draw_svg(events: list[Event]) -> Iterator[str]:
    steps = [event for event in events if event["name"] == "step"]
    step = max(steps, key=lambda event: (event["args"]["step"], -event["ts"]))
    processes = sorted({event["pid"] for event in events})
    tops = {process: TOP + row * PITCH for row, process in enumerate(processes)}
    bottom = TOP + len(processes) * PITCH
    canvas = f'width="{LEFT + WIDTH + 12}" height="{bottom + 24}"'
    yield f'<svg {canvas} font-size="13" font-family="sans-serif" xmlns="http://www.w3.org/2000/svg">'
    yield f'<rect fill="white" {canvas}/>'
    yield draw_label(LEFT, 17, f"step {step['args']['step']}")
    yield draw_label(LEFT + WIDTH, 17, f"{step['dur'] / 1e6:.3g} s", "end")
    for process, top in tops.items():
        yield draw_label(8, top + 18, f"rank {process - 1}")
    yield from draw_spans(events, step, tops)
    left = LEFT
    for kind, colour in COLOURS.items():
        yield f'<path d="M{left} {bottom + 2}h14v14h-14z" fill="{colour}"/>'
        yield draw_label(left + 19, bottom + 14, kind)
        left += 44 + 7 * len(kind)
    yield "</svg>"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a run's trace.json")
    print(*draw_svg(json.loads(parser.parse_args().trace.read_text())["traceEvents"]), sep="\n")
