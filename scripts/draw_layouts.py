"""Draws the layouts of a dataset's first sequence, as bench/layouts computes them.

python3 scripts/draw_layouts.py build/bench/layouts build/python-manual > docs/layouts.svg
"""

import argparse
import subprocess
from collections.abc import Iterator

SEQ_LEN = 131072
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]  # one for each rank
LEFT, WIDTH, RIGHT = 100, 600, 150
TOP, TRIANGLE_HEIGHT, STRIP_HEIGHT, PITCH = 14, 80, 20, 28
SCALE = WIDTH / SEQ_LEN


def draw_text(x: float, y: float, label: str) -> str:
    return f'<text x="{x}" y="{y}">{label}</text>'


def draw_box(x: float, y: float, width: float, colour: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{STRIP_HEIGHT}" fill="{colour}"/>'
    )


def draw_documents(segment_lengths: list[int]) -> Iterator[str]:
    """Draws one triangle per segment, whose area is proportional to its attention cost."""
    yield draw_text(8, TOP + TRIANGLE_HEIGHT - 18, "keys that")
    yield draw_text(8, TOP + TRIANGLE_HEIGHT - 2, "a token sees")
    x = float(LEFT)
    for length in segment_lengths:
        width, height = length * SCALE, TRIANGLE_HEIGHT * length / max(segment_lengths)
        yield f'<path d="M{x:.1f} {TOP + TRIANGLE_HEIGHT}h{width:.1f}v-{height:.1f}z" fill="#999"/>'
        x += width


def draw_runs(runs: list[str], y: int) -> Iterator[str]:
    if len(runs) > WIDTH:  # runs narrower than a pixel are magnified
        runs = [f"{run.split(':')[0]}:{SEQ_LEN // 64}" for run in runs[:64]]
    x = float(LEFT)
    for run in runs:
        rank, token_count = map(int, run.split(":"))
        yield draw_box(x, y, token_count * SCALE, COLOURS[rank])
        x += token_count * SCALE


def draw_svg(segment_lengths: list[int], layouts: list[list[str]]) -> Iterator[str]:
    first_y = TOP + TRIANGLE_HEIGHT + 10
    legend_y = first_y + len(layouts) * PITCH + 4
    size = f'width="{LEFT + WIDTH + RIGHT}" height="{legend_y + PITCH}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    yield from draw_documents(segment_lengths)
    columns = LEFT + WIDTH + 14, LEFT + WIDTH + 96
    yield draw_text(columns[0], TOP + TRIANGLE_HEIGHT - 2, "imbalance")
    yield draw_text(columns[1], TOP + TRIANGLE_HEIGHT - 2, "traffic")
    for index, (name, imbalance, traffic, *runs) in enumerate(layouts):
        y = first_y + index * PITCH
        yield from draw_runs(runs, y)
        for x, label in zip((8, *columns), (name, imbalance, traffic), strict=True):
            yield draw_text(x, y + 15, label)
    for rank, colour in enumerate(COLOURS):
        yield draw_box(LEFT + 90 * rank, legend_y, STRIP_HEIGHT, colour)
        yield draw_text(LEFT + 90 * rank + STRIP_HEIGHT + 6, legend_y + 15, f"rank {rank}")
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built bench/layouts")
    parser.add_argument("data", help="documents, as for data.train")
    arguments = parser.parse_args()
    command = [
        arguments.program,
        arguments.data,
        str(SEQ_LEN),
        str(len(COLOURS)),
        "split",
        "--runs",
    ]
    output = subprocess.check_output(command, text=True)
    (_, *segment_lengths), *layouts = (line.split() for line in output.splitlines())
    print("\n".join(draw_svg([int(length) for length in segment_lengths], layouts)))


if __name__ == "__main__":
    main()
