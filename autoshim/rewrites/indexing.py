"""Gathering and scattering along one axis."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.rewrites.accumulation import accumulate, combine
from autoshim.rewrites.basics import (
    Operand,
    clamp_min,
    clone,
    constant,
    flatten_around,
    item,
    padded,
    upcast,
    with_size,
    wrap_dim,
)

#: Takes a tensor, an index and a source, all at rank 3.
Update = Callable[[Tensor, Tensor, Tensor], Tensor]

_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def _corner(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The part of a tensor that starts at its origin and has this shape."""
    if tensor.dim() != len(shape) or any(size > have for size, have in zip(shape, tensor.shape, strict=True)):
        raise Unservable("the index does not fit the tensor")
    for dim, size in enumerate(shape):
        tensor = tensor if tensor.shape[dim] == size else tensor.narrow(dim, 0, size)
    return tensor


def _lifted(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor.view(1)


def _compact(index: Tensor, dim: int) -> Tensor:
    """Reshape an index to (before, dim, after). An outer axis that was only expanded is reduced to size 1."""
    shape = list(index.shape)
    for side in (range(dim), range(dim + 1, index.dim())):
        if all(index.stride(other) == 0 or shape[other] == 1 for other in side):
            for other in side:
                shape[other] = 1
    return flatten_around(_corner(index, tuple(shape)), dim)


def _scattered(tensor: Tensor, dim: int, index: Tensor, source: Operand, update: Update) -> Tensor:
    """Apply `update(part, index, source)`, at rank 3, to the part of the tensor that the index covers."""
    dim, index, whole = wrap_dim(dim, tensor), _lifted(index), _lifted(tensor)
    shape = with_size(index.shape, dim, whole.shape[dim])
    source = (
        _corner(_lifted(source), index.shape) if isinstance(source, Tensor) else whole.new_full(index.shape, source)
    )
    part = update(flatten_around(_corner(whole, shape), dim), _compact(index, dim), flatten_around(source, dim)).view(
        shape
    )
    if shape != whole.shape:
        whole = clone(whole)
        _corner(whole, shape).copy_(part)
        return whole
    return part.view(tensor.shape)


def scatter_3d(part: Tensor, index: Tensor, source: Tensor) -> Tensor:
    # A backend may refuse an index that is longer than the axis.
    size, excess = part.shape[1], source.shape[1] - part.shape[1]
    if excess <= 0:
        return part.scatter(1, index.expand(source.shape), source)
    return padded(part, 1, 0, excess).scatter(1, index.expand(source.shape), source)[:, :size].contiguous()


def scatter_3d_(part: Tensor, index: Tensor, source: Tensor) -> Tensor:
    if source.shape[1] > part.shape[1]:
        return part.copy_(scatter_3d(part, index, source))
    return part.scatter_(1, index.expand(source.shape), source)


def _reduced(part: Tensor, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    part, size, how = upcast(part), part.shape[1], "sum" if reduce == "mean" else reduce
    result = accumulate(upcast(source), index, size, how)
    if include_self and reduce != "mean":
        return combine(how, part, result)
    counts = accumulate(torch.ones_like(index, dtype=torch.float32), index, size)
    if include_self:
        result, counts = part + result, counts + 1
    if reduce == "mean":
        rounding = None if part.is_floating_point() else "floor"
        result = result.div(clamp_min(counts, 1).to(part.dtype), rounding_mode=rounding)
    return torch.where(counts > 0, result, part)


@implements("gather")
def gather(tensor: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    dim, tensor, picks = wrap_dim(dim, tensor), _lifted(tensor), _lifted(index)
    part = _corner(tensor, with_size(picks.shape, dim, tensor.shape[dim]))
    return flatten_around(part, dim).gather(1, flatten_around(picks, dim)).view(index.shape)


@implements("scatter.src", "scatter.value")
def scatter(tensor: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    return _scattered(tensor, dim, index, source, scatter_3d)


@implements("scatter_add", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter_reduce(
    tensor: Tensor, dim: int, index: Tensor, source: Operand, reduce: str = "sum", include_self: bool = True
) -> Tensor:
    update = functools.partial(_reduced, reduce=_REDUCTIONS.get(reduce, reduce), include_self=include_self)
    return _scattered(tensor, dim, index, source, update)


def _rows(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of an `index_*` op as those of a scatter at rank 3."""
    dim = wrap_dim(dim, tensor)
    shape = with_size(_lifted(tensor).shape, dim, index.numel())
    if index.dim() > 1 or _lifted(source).shape != shape or source.dtype != tensor.dtype:
        raise Unservable("the source does not match the index")
    return flatten_around(tensor, dim), index.long().view(1, -1, 1), flatten_around(source, dim)


@implements("index_add")
def index_add(tensor: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    part, index, source = _rows(tensor, dim, index, source)
    if tensor.dtype == torch.bool:
        raise Unservable("bools are not summed")
    return _reduced(part, index, source if alpha == 1 else upcast(source) * alpha, "sum").view(tensor.shape)


@implements("index_reduce")
def index_reduce(tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    return _reduced(*_rows(tensor, dim, index, source), reduce, include_self).view(tensor.shape)


@implements("index_copy")
def index_copy(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_3d(*_rows(tensor, dim, index, source)).view(tensor.shape)


def fills_rows(call: Call) -> bool:
    """`self` is contiguous and not 0-dim, so an in-place op can write into a rank-3 view of it."""
    tensor = call.arguments["self"]
    return tensor.is_contiguous() and tensor.dim() > 0


@implements("index_copy_", when=fills_rows)
def index_copy_(tensor: Tensor, dim: int, index: Tensor, source: Tensor, write: Update = scatter_3d_) -> Tensor:
    """Write the rows in place, so that adding a token does not copy a whole key-value cache."""
    write(*_rows(tensor, dim, index, source))
    return tensor


def wrap_index(index: Tensor, size: int) -> Tensor:
    index, sign = index.long(), index.float()  # A GPU compares floats more quickly than 64-bit integers.
    return torch.where(sign < constant(0, sign), index + constant(size, index), index)


@implements("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(tensor: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    value = value.to(tensor.dtype) if isinstance(value, Tensor) and not value.is_cpu else constant(item(value), tensor)
    source = value.expand(with_size(rows.shape, 1, index.numel()))
    return scatter_3d(rows, wrap_index(index, rows.shape[1]).view(1, -1, 1), source).view(tensor.shape)


@implements("take")
def take(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.reshape(-1).index_select(0, wrap_index(index, tensor.numel()).reshape(-1)).view(index.shape)


@implements("put")
def put(tensor: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    if index.numel() != source.numel() or index.dtype != torch.int64 or source.dtype != tensor.dtype:
        raise Unservable("the call looks invalid")
    return tensor.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(tensor.shape)
