"""Products of vectors and matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.rewrites.basics import axis, require_real, wide
from autoshim.rewrites.registry import rewrite


def _added(product: Tensor, addend: Tensor, beta: float, alpha: float) -> Tensor:
    if not product.is_floating_point() and not product.is_complex():
        beta, alpha = int(beta), int(alpha)
    scaled = product if alpha == 1 else product * alpha
    return scaled.add(addend, alpha=beta) if beta else scaled  # At 0 the addend is ignored, NaN and all.


@rewrite("addmv")
def addmv(addend: Tensor, matrix: Tensor, vector: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(wide(matrix).mm(wide(vector).unsqueeze(1)).view(-1), wide(addend), beta, alpha)


@rewrite("addbmm")
def addbmm(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(wide(first).transpose(0, 1).flatten(1).mm(wide(second).flatten(0, 1)), wide(addend), beta, alpha)


@rewrite("vdot")
def vdot(first: Tensor, second: Tensor) -> Tensor:
    require_real(first)
    return first.dot(second)


@rewrite("trace")
def trace(matrix: Tensor) -> Tensor:
    return matrix.diagonal().sum()


@rewrite("linalg_cross")
def cross(first: Tensor, second: Tensor, dim: int) -> Tensor:
    dim = axis(dim, first)
    (a, b, c), (x, y, z) = wide(first).split(1, dim), wide(second).split(1, dim)
    return torch.cat([b * z - c * y, c * x - a * z, a * y - b * x], dim)
