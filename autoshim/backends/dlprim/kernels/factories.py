"""Factories: ops that compute each element from its position."""

from __future__ import annotations

import math
from typing import Any

import torch

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import mapping
from autoshim.backends.dlprim.kernels.planning import kernel, require
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import NARROW, Number, Position, example


@kernel("arange.start_step")
def arange(queue: Queue, start: Any, end: Any, step: Any, dtype: Any, layout: Any, device: Any, pin: Any) -> Kernel:
    """`arange` with integer arguments. The backend's kernel counts in float32, and cannot be replayed."""
    dtype = dtype or torch.int64
    require({type(start), type(end), type(step)} == {int} and step and layout in (None, torch.strided) and not pin)
    require(
        dtype in (torch.float32, torch.int64, torch.int32, *NARROW) and max(abs(start), abs(end), abs(step)) < 2**62
    )
    result = example([len(range(start, end, step))], dtype)
    constants = {"start": start, "delta": step}
    return mapping(queue, "SET(y, start + delta * place);", result, {"place": Position([1])}, constants=constants)


kernel("arange.start")(lambda queue, start, end, *options: arange(queue, start, end, 1, *options))
kernel("arange")(lambda queue, end, *options: arange(queue, 0, end, 1, *options))


@kernel("linspace")
def linspace(queue: Queue, start: Any, end: Any, steps: int, dtype: Any, layout: Any, device: Any, pin: Any) -> Kernel:
    """Plan `linspace`. Each half is computed from its own end, as on the CPU, so that both ends are exact."""
    require((dtype or torch.get_default_dtype()) == torch.float32 and layout in (None, torch.strided) and not pin)
    require({type(start), type(end)} <= {int, float} and math.hypot(start, end) < 1e38 and steps > 0)
    body = """
        const float delta = (end - start) / max(steps - 1, 1L);
        y = place < max(steps / 2, 1L) ? fma(delta, place, start) : fma(-delta, steps - 1 - place, end);"""
    number = Number(torch.float32)
    operands = {"start": number, "end": number, "steps": Number(torch.int64), "place": Position([1])}
    return mapping(queue, body, example([steps], torch.float32), operands)
