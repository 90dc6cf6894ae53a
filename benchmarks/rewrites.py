"""Every rewrite that torch-directml uses, at a realistic size and at ten times that.

    SOFTDML_DRY=1 SOFTDML_MEMORY_MB=65536 tests/softdml/run -m benchmarks.rewrites [NAME ...]

In dry mode nothing is computed, and the dispatches, the traffic and the memory are still real.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import softdml
import torch
import torch_directml
from torch import Tensor

import autoshim
from autoshim.ops.call import tensors_in
from benchmarks.cases import CASES, Case, passes
from benchmarks.table import print_table


class Cost(NamedTuple):
    dispatches: int
    traffic: float  #: The bytes that shaders were given, as a multiple of the inputs' and results'.
    memory: float  #: The most that was held at once beside the inputs, as the same multiple.
    routes: dict[str, str]


def flush() -> None:
    """The plugin frees a temporary only when its queue is flushed."""
    torch.zeros(1).to(torch_directml.device()).neg().cpu()


def peak_bytes(run: Callable[[], Any]) -> float:
    """What a call needs at once, found by flushing after each operation of a formula."""
    seen: list[float] = []

    def in_use() -> float:
        return sum(torch_directml.gpu_memory()) * 1e6

    def sample() -> None:
        seen.append(in_use())
        flush()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal dispatches
        if not {"rewrites", "corrections"} & set(frame.f_globals["__name__"].split(".")[:-1]):
            return None
        frame.f_trace_opcodes = True
        if dispatches != softdml.counters()["dispatches"] or event == "line":
            sample()
            dispatches = softdml.counters()["dispatches"]
        return trace

    sample()
    before, dispatches, tracer = in_use(), 0, sys.gettrace()
    seen.clear()
    sys.settrace(trace)
    try:
        result = run()
    finally:
        sys.settrace(tracer)
    sample()
    del result
    return max(seen) - before


def costs(case: Case, scale: float) -> Iterator[Cost]:
    """Of the forward pass, and of the backward pass if there is one."""
    with torch.autograd.set_multithreading_enabled(False):  # Only this thread is traced.
        for run, inputs in passes(case, scale, torch_directml.device(), filled=False):
            flush()
            held = sum(map(_distinct_bytes, (*inputs, *tensors_in([run()]))))
            flush()
            before = softdml.counters()
            with autoshim.profile() as profile:
                run()
            spent = {name: count - before[name] for name, count in softdml.counters().items()}
            routes = {row.op: row.route for row in profile.report.rows}
            yield Cost(spent["dispatches"], spent["bytes_bound"] / held, peak_bytes(run) / held, routes)


def _distinct_bytes(tensor: Tensor) -> int:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())].nbytes


def rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        both = [list(costs(CASES[name], scale)) for scale in (1, 10)]
        for suffix, small, large in zip(("", ", backward"), *both, strict=False):
            if small.routes:
                shares = [f"{each:.1f}" for each in (small.traffic, large.traffic, small.memory, large.memory)]
                left = "yes" if "cpu" in (*small.routes.values(), *large.routes.values()) else ""
                yield [name + suffix, str(small.dispatches), str(large.dispatches), *shares, left]


if __name__ == "__main__":
    autoshim.enable(report=False)
    header = ["Op", "Dispatches", "x10", "Traffic", "x10", "Memory", "x10", "On the CPU"]
    print_table(header, rows(sys.argv[1:] or list(CASES)))
