"""Products of vectors and matrices, and distances between points."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import chunks, constant, indicator, is_integer, joined, upcast, where, wrap_dim


def _added(product: Tensor, addend: Tensor, beta: float, alpha: float) -> Tensor:
    if is_integer(product):
        beta, alpha = int(beta), int(alpha)
    # As in BLAS, a term whose factor is 0 is ignored, NaN and all.
    scaled = product if alpha == 1 else product * alpha if alpha else torch.zeros_like(product)
    return scaled.add(addend, alpha=beta) if beta else scaled


@implements("addmv")
def addmv(addend: Tensor, matrix: Tensor, vector: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(upcast(matrix).mm(upcast(vector).unsqueeze(1)).view(-1), upcast(addend), beta, alpha)


@implements("addbmm")
def addbmm(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    return _added(
        upcast(first).transpose(0, 1).flatten(1).mm(upcast(second).flatten(0, 1)), upcast(addend), beta, alpha
    )


@implements("trace")
def trace(matrix: Tensor) -> Tensor:
    return matrix.diagonal().sum()


@implements("linalg_cross")
def cross(first: Tensor, second: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, first)
    (a, b, c), (x, y, z) = upcast(first).split(1, dim), upcast(second).split(1, dim)
    return torch.cat([b * z - c * y, c * x - a * z, a * y - b * x], dim)


@implements("mm", "bmm")
def integer_product(first: Tensor, second: Tensor) -> Tensor:
    """Multiply and sum elementwise, for the integers that a GPU's matrix kernels refuse or round."""
    if not is_integer(first) or first.dtype != second.dtype:
        raise Unservable("it is for products of integers")
    terms = first.numel() * second.shape[-1] * torch.int64.itemsize
    parts = chunks(first.shape[-2], terms, first.nbytes + second.nbytes + terms // first.shape[-1])
    rows = [(first[..., part, :, None] * second.unsqueeze(-3)).sum(first.dim() - 1) for part in parts]
    return joined(rows, first.dim() - 2)


@implements("dot")
def dot(first: Tensor, second: Tensor) -> Tensor:
    return (upcast(first) * upcast(second)).sum()


@implements("addmm", "baddbmm")
def addmm(addend: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    if alpha == 1 and not beta:
        return first @ second
    return _added(upcast(first) @ upcast(second), upcast(addend), beta, alpha)


def _differences(first: Tensor, second: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each slice of `first` with its pairwise differences, as (batch, first, second, coordinate)."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    first, second = (each.expand(*batch, -1, -1).reshape(-1, *each.shape[-2:]) for each in (first, second))
    needed = first.nbytes * second.shape[1]
    for part in chunks(first.shape[1], 2 * needed, first.nbytes + second.nbytes + needed // first.shape[2]):
        yield part, first[:, part, None] - second.unsqueeze(1)


@implements("_cdist_forward")
def cdist(first: Tensor, second: Tensor, p: float, compute_mode: int | None) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    rows = [torch.linalg.vector_norm(each, p, 3) for _, each in _differences(first, second)]
    return joined(rows, 1).view(*batch, first.shape[-2], second.shape[-2])


@implements("_cdist_backward")
def cdist_backward(grad: Tensor, first: Tensor, second: Tensor, p: float, distances: Tensor) -> Tensor:
    rows, (grad, lengths) = [], (each.reshape(-1, *distances.shape[-2:], 1) for each in (grad, distances))
    for part, differences in _differences(first, second):
        if p == math.inf:
            slopes = indicator(differences.abs() == lengths[:, part], grad.dtype)
        elif p in (0, 1):
            slopes = where(differences.isnan(), math.nan, constant(1, grad)) if p else constant(0, grad)
        else:
            slopes = differences.abs().div_(lengths[:, part])
            slopes = where(differences == 0, 0, slopes if p == 2 else slopes.pow(p - 1))
        rows.append(differences.sign().mul_(slopes).mul_(grad[:, part]).sum(2))
        del differences, slopes  # Free these before the next chunk's are allocated.
    return joined(rows, 1).view(*distances.shape[:-1], -1)
