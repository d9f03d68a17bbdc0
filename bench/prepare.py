#!/usr/bin/env python3
"""Compares `prepare` with `tokenizers` alone or, with --scaling, with itself on a tenth as much.

`prepare` is timed from its start to its exit, on JSON Lines. `tokenizers` is timed only while it
encodes the same texts, already in memory, in batches, by its fastest call, and returns the ids.
The texts are 4 kB chunks of the Python manual (scripts/setup --manual), repeated as needed.
"""

import argparse
import base64
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from usage import ROOT, Usage, measure_command

TEXT_CHARACTERS = 4000
BATCH_TEXTS = 1000
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EXCHANGES_PER_MEGABYTE = 2000  # of --megabytes, in the conversation of --scaling

WriteInput = Callable[[Path, int], object]  # given a path and a size in bytes


def generate_texts(directory: Path, byte_count: int) -> Iterator[str]:
    corpus = "".join(path.read_text() for path in sorted(directory.rglob("*.txt")))
    if not corpus:
        raise SystemExit(f"there is no .txt file in {directory}: run scripts/setup --manual")
    chunks = (corpus[i : i + TEXT_CHARACTERS] for i in range(0, len(corpus), TEXT_CHARACTERS))
    return islice(cycle(chunks), byte_count // TEXT_CHARACTERS)


def write_corpus(directory: Path, path: Path, byte_count: int) -> None:
    with path.open("w") as file:
        for text in generate_texts(directory, byte_count):
            print(json.dumps({"text": text}), file=file)


def write_files(directory: Path, path: Path, byte_count: int) -> None:
    path.mkdir()
    for index, text in enumerate(generate_texts(directory, byte_count)):
        (path / f"{index}.txt").write_text(text)


def write_json_line(directory: Path, path: Path, byte_count: int) -> None:
    path.write_text(json.dumps({"text": "".join(generate_texts(directory, byte_count))}))


def write_random_text(alphabet: str, path: Path, byte_count: int) -> None:
    character_count = byte_count // len(alphabet[0].encode())
    path.write_text("".join(random.Random(0).choices(alphabet, k=character_count)))


def write_base64(path: Path, byte_count: int) -> None:
    path.write_bytes(base64.b64encode(random.Random(0).randbytes(byte_count * 3 // 4)))


def write_conversation(path: Path, byte_count: int) -> None:
    messages = [
        {"role": role, "content": f"Message {index} of the {role}, in a long conversation."}
        for index in range(max(1, byte_count * EXCHANGES_PER_MEGABYTE // 10**6))
        for role in ("user", "assistant")
    ]
    path.write_text(json.dumps({"messages": messages}))


def time_prepare(write_input: WriteInput, tokenizer: str, byte_count: int) -> Usage:
    with tempfile.TemporaryDirectory() as name:
        input_path, template_path = Path(name, "input"), Path(name, "template.jinja")
        with ProcessPoolExecutor(1) as pool:  # `prepare` would inherit this process's peak memory
            pool.submit(write_input, input_path, byte_count).result()
        template_path.write_text(TEMPLATE)
        flags = (
            "--tokenizer",
            tokenizer,
            "--chat-template",
            template_path,
            "--out",
            f"{name}/out.h5",
        )
        return measure_command(sys.executable, ROOT / "prepare", input_path, *flags)


def time_tokenizers(options: argparse.Namespace, file: str) -> tuple[float, float]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(file)
    corpus = list(generate_texts(options.text, options.megabytes * 10**6))
    started, cpu_started = time.perf_counter(), time.process_time()
    for first in range(0, len(corpus), BATCH_TEXTS):
        for encoding in tokenizer.encode_batch_fast(corpus[first : first + BATCH_TEXTS]):
            _ = encoding.ids
    return time.perf_counter() - started, time.process_time() - cpu_started


def benchmark_speed(options: argparse.Namespace) -> None:
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(options.tokenizer, "tokenizer.json")
    hf_hub_download(options.tokenizer, "tokenizer_config.json")  # beside it, names the end token

    print("| | MB of text | seconds | CPU seconds | peak MB |\n| --- | --- | --- | --- | --- |")
    for megabytes in max(1, options.megabytes // 4), options.megabytes:
        usage = time_prepare(partial(write_corpus, options.text), file, megabytes * 10**6)
        times = f"{usage.seconds:.1f} | {usage.cpu_seconds:.1f}"
        print(f"| `prepare` | {megabytes} | {times} | {usage.peak_bytes / 1e6:.0f} |")
    with ProcessPoolExecutor(1) as pool:  # a new process, as for `prepare`
        seconds, cpu_seconds = pool.submit(time_tokenizers, options, file).result()
    print(f"| `tokenizers` alone | {options.megabytes} | {seconds:.1f} | {cpu_seconds:.1f} | |")
    print(f"\nSpeed: {seconds / usage.seconds:.0%} of `tokenizers` alone by the clock,", end=" ")
    print(f"and {cpu_seconds / usage.cpu_seconds:.0%} by CPU time.")


def benchmark_scaling(options: argparse.Namespace) -> None:
    """The ratio excludes start-up, which would make any growth look slower than it is."""
    writers: dict[str, WriteInput] = {
        "letters": partial(write_random_text, "abcdefghijklmnopqrstuvwxyz"),
        "cjk": partial(write_random_text, "".join(map(chr, range(0x4E00, 0x5E00)))),
        "repeated": partial(write_random_text, "a"),
        "base64": write_base64,
        "json-line": partial(write_json_line, options.text),
        "conversation": write_conversation,
        "corpus": partial(write_corpus, options.text),
        "files": partial(write_files, options.text),
    }
    if unknown := set(options.scaling).difference(writers):
        raise SystemExit(f"--scaling takes {', '.join(writers)}, not {', '.join(unknown)}")
    print("| input | CPU seconds: start-up | a tenth | all | ratio | peak MB |")
    print("| --- " * 6 + "|")
    for name in options.scaling or writers:
        run_prepare = partial(time_prepare, writers[name], options.tokenizer)
        start_up, tenth = (
            statistics.median(run_prepare(size).cpu_seconds for _ in range(options.rounds))
            for size in (TEXT_CHARACTERS, options.megabytes * 10**5)
        )
        usage = run_prepare(options.megabytes * 10**6)
        full_seconds = usage.cpu_seconds
        ratio = (full_seconds - start_up) / max(tenth - start_up, 1e-3)
        times = f"{start_up:.1f} | {tenth:.1f} | {full_seconds:.1f} | {ratio:.1f}"
        print(f"| {name} | {times} | {usage.peak_bytes / 1e6:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=ROOT / "build/python-manual")
    parser.add_argument("--megabytes", type=int, default=32)
    parser.add_argument("--scaling", nargs="*", metavar="INPUT", help="default: every input")
    parser.add_argument("--rounds", type=int, default=3, help="of each short run of --scaling")
    options = parser.parse_args()
    if options.scaling is None:
        benchmark_speed(options)
    else:
        benchmark_scaling(options)


if __name__ == "__main__":
    main()
