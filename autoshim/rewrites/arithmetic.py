"""Elementwise arithmetic."""

from __future__ import annotations

from torch import Tensor

from autoshim.rewrites.registry import rewrite


@rewrite("lerp.Scalar", "lerp.Tensor")
def lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return start + (end - start) * weight


@rewrite("lerp_.Scalar")
def lerp_(start: Tensor, end: Tensor, weight: float) -> Tensor:
    return start.add_(end - start, alpha=weight)
