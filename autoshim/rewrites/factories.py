"""Ops that make a tensor from numbers. They reach a backend through `out=`, which says the dtype and the device."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.reroute import upload
from autoshim.rewrites.basics import arange, indicator
from autoshim.rewrites.registry import rewrite


@rewrite("eye.out", "eye.m_out")
def eye(*sizes: int, out: Tensor) -> Tensor:
    rows, columns = sizes[0], sizes[-1]
    if not rows * columns:
        return out.new_empty((rows, columns))
    diagonal = arange(rows, out, torch.float32).view(-1, 1) == arange(columns, out, torch.float32)
    return indicator(diagonal, out.dtype)


@rewrite("arange.start_out")
def arange_on_the_cpu(start: float, end: float, step: float, out: Tensor) -> Tensor:
    """Counted on the CPU, since no other op counts. The upload does not make the program wait for the device."""
    return upload(torch.arange(start, end, step, dtype=out.dtype, device="cpu"), out.device)
