"""Products of vectors and matrices, and distances between points."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import indicator, is_integer, upcast, where, wrap_dim
from autoshim.rewrites.registry import rewrite

_MAX_TERMS = 2**26


def _added(product: Tensor, addend: Tensor, beta: float, alpha: float) -> Tensor:
    if is_integer(product):
        beta, alpha = int(beta), int(alpha)
    # As in BLAS, a term whose factor is 0 is ignored, NaN and all.
    scaled = product if alpha == 1 else product * alpha if alpha else torch.zeros_like(product)
    return scaled.add(addend, alpha=beta) if beta else scaled


@rewrite("addmv")
def addmv(addend: Tensor, matrix: Tensor, vector: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(upcast(matrix).mm(upcast(vector).unsqueeze(1)).view(-1), upcast(addend), beta, alpha)


@rewrite("addbmm")
def addbmm(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(
        upcast(first).transpose(0, 1).flatten(1).mm(upcast(second).flatten(0, 1)), upcast(addend), beta, alpha
    )


@rewrite("trace")
def trace(matrix: Tensor) -> Tensor:
    return matrix.diagonal().sum()


@rewrite("linalg_cross")
def cross(first: Tensor, second: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, first)
    (a, b, c), (x, y, z) = upcast(first).split(1, dim), upcast(second).split(1, dim)
    return torch.cat([b * z - c * y, c * x - a * z, a * y - b * x], dim)


@rewrite("mm", "bmm")
def integer_product(first: Tensor, second: Tensor) -> Tensor:
    """Term by term, for the integers that a GPU's matrix kernels refuse or round."""
    if not is_integer(first) or first.dtype != second.dtype or first.numel() * second.shape[-1] > _MAX_TERMS:
        raise Unservable("it is for small products of integers")
    return (first.unsqueeze(-1) * second.unsqueeze(-3)).sum(first.dim() - 1)


@rewrite("dot")
def dot(first: Tensor, second: Tensor) -> Tensor:
    return (upcast(first) * upcast(second)).sum()


@rewrite("addmm", "baddbmm")
def addmm(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(upcast(first @ second), upcast(addend), beta, alpha)


def _differences(first: Tensor, second: Tensor) -> Tensor:
    """Between every two points, as (batch, first, second, coordinate)."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    first, second = (each.expand(*batch, -1, -1).reshape(-1, *each.shape[-2:]) for each in (first, second))
    if first.numel() * second.shape[1] > _MAX_TERMS:
        raise Unservable("there are too many pairs to hold their differences")
    return first.unsqueeze(2) - second.unsqueeze(1)


@rewrite("_cdist_forward")
def cdist(first: Tensor, second: Tensor, p: float, compute_mode: int | None) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.linalg.vector_norm(_differences(first, second), p, 3).view(*batch, first.shape[-2], second.shape[-2])


@rewrite("_cdist_backward")
def cdist_backward(grad: Tensor, first: Tensor, second: Tensor, p: float, distances: Tensor) -> Tensor:
    differences = _differences(first, second)
    shape = (*differences.shape[:3], 1)
    shares = differences.abs() / distances.reshape(shape)
    slopes = indicator(shares == 1, shares.dtype) if p == math.inf else shares.pow(p - 1) * bool(p)
    pulls = where(differences == 0, 0, differences.sign() * slopes) * grad.reshape(shape)
    return pulls.sum(2).view(*distances.shape[:-1], -1)
