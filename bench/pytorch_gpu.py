"""Times PyTorch on the cases of `time_kernels --list`, and on the step of gpu_step.yaml.

Standard output has the lines that kernels.c describes. Lines for a report go to standard error,
and start with "PyTorch". An implementation that fails is reported there, and the others still run.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_gpu_step import make_training_step
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Case = dict[str, Any]
# Maps q, k and v, each (tokens, heads, head_dim), to the output in any shape.
AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def print_report_line(message: str) -> None:
    print(f"PyTorch {message}", file=sys.stderr, flush=True)


@dataclass
class Timer:
    """The method of gpu_cases.h."""

    implementation: str
    is_rehearsal: bool
    pause_milliseconds: int
    warmup_round_count: int
    timed_round_count: int
    round_flop: float

    @property
    def device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda"

    def make_random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def measure_rate(self, amount: float, call_count: int, launch: Callable[[], object]) -> str:
        """Formats `amount` divided by the seconds of one call."""
        launch()
        if self.is_rehearsal:
            return "ran"
        torch.cuda.synchronize()
        time.sleep(self.pause_milliseconds / 1e3)
        seconds = []
        for _ in range(self.warmup_round_count + self.timed_round_count):
            start = time.perf_counter()
            for _ in range(call_count):
                launch()
            torch.cuda.synchronize()
            seconds.append((time.perf_counter() - start) / call_count)
        return f"{amount / statistics.median(seconds[self.warmup_round_count :]):.0f}"

    def time_pass(self, case: Case, name: str, flop: float, launch: Callable[[], object]) -> None:
        rate = self.measure_rate(flop / 1e12, math.ceil(self.round_flop / flop), launch)
        print(case["name"], name, self.implementation, rate, sep="\t", flush=True)


def compute_first_keys(case: Case, device: str) -> Tensor:
    """The first key that each query attends to. Its last is the query's own."""
    lengths = torch.tensor(case["lengths"], device=device)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    ends = torch.arange(1, len(starts) + 1, device=device)
    return starts.maximum(ends - (case["window"] or len(starts)))


def time_attention(timer: Timer, case: Case, attend: AttentionFunction) -> None:
    token_count = sum(case["lengths"])
    pair_count = token_count * (token_count + 1) // 2 - int(compute_first_keys(case, "cpu").sum())
    unit_flop = pair_count * case["heads"] * case["head_dim"]
    q, k, v = (
        timer.make_random(token_count, case[key], case["head_dim"]).requires_grad_()
        for key in ("heads", "kv_heads", "kv_heads")
    )
    timer.time_pass(case, "forward", 4 * unit_flop, lambda: attend(q, k, v))
    out = attend(q, k, v)
    dout = torch.randn_like(out)
    backward = partial(torch.autograd.grad, out, (q, k, v), dout, retain_graph=True)
    timer.time_pass(case, "backward", 10 * unit_flop, backward)


def view_as_batch(batch_size: int, *tensors: Tensor) -> list[Tensor]:
    """Views of shape (batch_size, heads, tokens, head_dim)."""
    return [tensor.unflatten(0, (batch_size, -1)).transpose(1, 2) for tensor in tensors]


def time_sdpa(backend: SDPBackend, timer: Timer, case: Case) -> None:
    if case["window"] or len(set(case["lengths"])) > 1:
        return

    def attend(*qkv: Tensor) -> Tensor:
        batch = view_as_batch(len(case["lengths"]), *qkv)
        return functional.scaled_dot_product_attention(*batch, is_causal=True, enable_gqa=True)

    with sdpa_kernel(backend):
        time_attention(timer, case, attend)


def time_varlen(timer: Timer, case: Case) -> None:
    from torch.nn.attention.varlen import varlen_attn

    lengths = case["lengths"]
    if len(lengths) == 1 and not case["window"]:
        return
    offsets = torch.tensor([0, *lengths], device=timer.device).cumsum(0).int()
    # The left bound excludes the query's own key, and -1 is no bound.
    window_size, max_length = (case["window"] - 1, 0), max(lengths)

    def attend(*qkv: Tensor) -> Tensor:
        return varlen_attn(*qkv, offsets, offsets, max_length, max_length, window_size=window_size)

    time_attention(timer, case, attend)


def time_flex(timer: Timer, case: Case) -> None:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not case["is_primary"]:
        return
    first_keys = compute_first_keys(case, timer.device)

    def is_attended(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first_keys[query]) & (key <= query)

    mask = create_block_mask(
        is_attended, None, None, len(first_keys), len(first_keys), device=timer.device
    )
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(*qkv: Tensor) -> Tensor:
        return compiled(*view_as_batch(1, *qkv), block_mask=mask, enable_gqa=True)

    time_attention(timer, case, attend)


def time_linear_passes(
    timer: Timer,
    case: Case,
    multiply: Callable[[Tensor, Tensor], Tensor],
    row_count: int,
    weight: Tensor,
) -> None:
    output_dim, input_dim = weight.shape[-2:]
    x, dy = timer.make_random(row_count, input_dim), timer.make_random(row_count, output_dim)
    accumulator = torch.zeros_like(weight, dtype=torch.float32)
    passes = {
        "forward": lambda: multiply(x, weight.mT),
        "dx": lambda: multiply(dy, weight),
        "dweight += fp32": lambda: accumulator.add_(multiply(dy.mT, x)),
        "dweight, bf16": lambda: multiply(dy.mT, x),
    }
    for name, launch in passes.items():
        timer.time_pass(case, name, 2 * row_count * input_dim * output_dim, launch)


def time_grouped_gemms(timer: Timer, case: Case) -> None:
    ends = case["group_ends"]
    offsets = torch.tensor(ends, dtype=torch.int32, device=timer.device)
    weight = timer.make_random(len(ends), case["output_dim"], case["input_dim"])
    time_linear_passes(timer, case, partial(torch._grouped_mm, offs=offsets), ends[-1], weight)


def time_dense_gemms(timer: Timer, case: Case) -> None:
    dim = case["dim"]
    time_linear_passes(timer, case, torch.mm, dim, timer.make_random(dim, dim))


def time_training_step(timer: Timer, _case: Case) -> None:
    run_step, token_count = make_training_step(timer.device, timer.is_rehearsal)
    rate = timer.measure_rate(token_count, 1, run_step)
    print_report_line(f"eager, a whole step: {rate}{'' if timer.is_rehearsal else ' tokens/s'}")


def time_cases(time_case: Callable[[Timer, Case], None], timer: Timer, cases: list[Case]) -> None:
    for case in cases:
        try:
            time_case(timer, case)
        except Exception as error:
            traceback.print_exc()
            summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            print_report_line(f'{timer.implementation} failed on "{case["name"]}": {summary}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="the output of time_kernels --list")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with no speeds")
    arguments = parser.parse_args()
    listing = json.loads(arguments.cases.read_text())
    # For three kernels, a pool of compiler processes takes longer to start than it saves.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    print_report_line(torch.__version__)
    benchmarks: list[tuple[str, Callable[[Timer, Case], None], list[Case]]] = [
        ("cuDNN", partial(time_sdpa, SDPBackend.CUDNN_ATTENTION), listing["attention"]),
        ("flash", partial(time_sdpa, SDPBackend.FLASH_ATTENTION), listing["attention"]),
        ("varlen", time_varlen, listing["attention"]),
        ("matmul", time_grouped_gemms, listing["grouped"]),
        ("matmul", time_dense_gemms, [listing["dense"]]),
        ("eager", time_training_step, [{"name": "a whole step"}]),
        ("flex", time_flex, listing["attention"]),
    ]
    # A failed kernel invalidates its CUDA context, so each benchmark has a process. This one must
    # not initialise CUDA, which does not survive a fork.
    for implementation, time_case, cases in benchmarks:
        timer = Timer(implementation, arguments.rehearse, **listing["method"])
        process = multiprocessing.get_context("fork").Process(
            target=time_cases, args=(time_case, timer, cases)
        )
        process.start()
        process.join()
        if process.exitcode != 0:
            print_report_line(
                f"{implementation} failed: its process exited with status {process.exitcode}"
            )


if __name__ == "__main__":
    main()
