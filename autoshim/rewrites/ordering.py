"""Ops that are built on a sort, a binary search or a scan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites import powers
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    Operand,
    arange,
    by_rows,
    clamp_max,
    clamp_min,
    clone,
    dtype_and_device,
    flatten_around,
    indicator,
    is_integer,
    padded,
    promote,
    reduced_shape,
    require_floating,
    upcast,
    where,
    wrap_dim,
)
from autoshim.rewrites.reductions import values_at

_BLOCK = 16
_FEW_TESTS = 32  # Up to this many test elements, comparing with each is cheaper than a search.


def _ranked(rows: Tensor, ranks: list[int]) -> Tensor:
    """The indices along dim 1 of the elements that have these positions in sorted order."""

    def places(part: Tensor) -> Tensor:
        order = part.sort(stable=True, dim=1).indices
        return torch.cat([order.narrow(1, rank, 1) for rank in ranks], 1)

    return by_rows(places, rows, 16 * rows.numel())


@implements("topk")
def topk(tensor: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, ...]:
    ordered = tensor.sort(stable=True, dim=wrap_dim(dim, tensor), descending=largest)
    return tuple(clone(each.narrow(dim, 0, k)) if each.dim() else each for each in ordered)


@implements("argsort.stable")
def argsort(tensor: Tensor, stable: bool, dim: int, descending: bool) -> Tensor:
    return tensor.sort(stable=stable, dim=wrap_dim(dim, tensor), descending=descending).indices


@implements("kthvalue")
def kthvalue(tensor: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, tensor)
    rows = flatten_around(tensor, dim)
    if not 1 <= k <= rows.shape[1]:
        raise Unservable("k is out of range")
    return values_at(tensor, dim, _ranked(rows, [k - 1]).view(reduced_shape(tensor, [dim], keepdim)))


@implements("median.dim")
def median_along(tensor: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, tensor)
    rows = flatten_around(tensor, dim)
    middle, last = _ranked(rows, [(rows.shape[1] - 1) // 2, rows.shape[1] - 1]).chunk(2, 1)
    places = torch.where(rows.gather(1, last).isnan(), last, middle)
    return values_at(tensor, dim, places.view(reduced_shape(tensor, [dim], keepdim)))


@implements("median")
def median(tensor: Tensor) -> Tensor:
    return median_along(tensor.reshape(-1), 0, False)[0]


@implements("nanmedian.dim")
def nanmedian_along(tensor: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The median of the values that are not NaN. A sort puts those first."""
    dim = wrap_dim(dim, tensor)
    rows = flatten_around(tensor, dim)
    middle = (clamp_min(indicator(rows == rows).sum(1, keepdim=True) - 1, 0) * 0.5).long()
    places = rows.sort(stable=True, dim=1).indices.gather(1, middle)
    return values_at(tensor, dim, places.view(reduced_shape(tensor, [dim], keepdim)))


@implements("nanmedian")
def nanmedian(tensor: Tensor) -> Tensor:
    return nanmedian_along(tensor.reshape(-1), 0, False)[0]


@implements("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    sequence: Tensor, values: Operand, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """A binary search. It looks at the same elements as the CPU's, which matters if the sequence ends in NaN."""
    length, shape = sequence.shape[-1] if sequence.dim() else 0, getattr(values, "shape", ())
    if not 0 < 2 * length <= EXACT_IN_FLOAT32 or side not in (None, "right", "right" if right else "left"):
        raise Unservable("the sequence or the side does not suit a search")
    if sequence.dim() > 1 and sequence.shape[:-1] != shape[:-1]:
        raise Unservable("the values do not match the sequences")
    rows, wanted = promote(sequence if sorter is None else sequence.gather(sequence.dim() - 1, sorter), values)
    rows = rows.reshape(-1, length)
    wanted = wanted.reshape(len(rows), -1)
    low, high = (wanted.new_full(wanted.shape, end, dtype=torch.float32) for end in (0, length))
    for _ in range(length.bit_length()):  # A further step leaves `high` alone once it has met `low`.
        middle = (low + high).mul_(0.5).floor_()
        probed = rows.gather(1, clamp_max(middle, length - 1).long())
        is_before = probed > wanted if right or side == "right" else probed >= wanted
        low, high = torch.where(is_before, low, middle + 1), torch.where(is_before, middle, high)
    return high.to(torch.int32 if out_int32 else torch.int64).view(shape)


@implements("bucketize.Tensor")
def bucketize(values: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    if boundaries.dim() != 1:
        raise Unservable("the boundaries are not a vector")
    return searchsorted(boundaries, values, out_int32, right, None, None)


def _running(step: Callable[[Tensor, Tensor], Tensor], tensor: Tensor, dim: int) -> Tensor:
    """An inclusive scan in log2(n) steps, with an offset that doubles at each step."""
    rows = flatten_around(upcast(tensor), wrap_dim(dim, tensor))
    length = rows.shape[1]
    for stride in (2**power for power in range((length - 1).bit_length())):
        rows = torch.cat([rows[:, :stride], step(rows[:, : length - stride], rows[:, stride:])], 1)
    return (rows if length > 1 else clone(rows)).view(tensor.shape)


@implements("cumsum")
def cumsum(tensor: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """Sum in short blocks, and then sum their totals likewise. One running sum in float32 would drift."""
    dim, tensor = wrap_dim(dim, tensor), tensor.to(dtype or tensor.dtype)
    rows = flatten_around(upcast(tensor), dim)
    length = rows.shape[1]
    if length <= _BLOCK:
        return rows.cumsum(1).view(tensor.shape)
    sums = padded(rows, 1, 0, -length % _BLOCK).unflatten(1, (-1, _BLOCK)).cumsum(2)
    sums += padded(cumsum(sums[:, :-1, -1], 1, None), 1, 1, 0).unsqueeze(2)
    return sums.flatten(1, 2)[:, :length].contiguous().view(tensor.shape)


def _scaled_products(rows: Tensor) -> Tensor:
    """Scale the factors so that every running product stays near 1. The CPU avoids overflow by using float64."""
    exponents = powers.whole(powers.log4(rows).cumsum(1))
    factors = powers.times_four_to(rows, padded(exponents[:, :-1], 1, 1, 0) - exponents)
    return powers.times_four_to(_running(torch.mul, factors, 1), exponents)


@implements("cumprod")
def cumprod(tensor: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    is_whole = is_integer(tensor) or tensor.dtype == torch.bool
    tensor = upcast(tensor.to(dtype or (torch.int64 if is_whole else tensor.dtype)))
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    if rows.dtype not in (torch.float32, torch.complex64) or rows.shape[1] <= 2:
        return _running(torch.mul, tensor, dim)
    return by_rows(_scaled_products, rows, 4 * rows.nbytes).view(tensor.shape)


def _running_extreme(extreme: Callable[..., Tensor], tensor: Tensor, values: Tensor, places: Tensor, dim: int) -> None:
    """`cummax` or `cummin`. Among equal values or NaNs, the index is that of the latest."""
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    best = _running(extreme, rows, 1)
    holders = where((rows == best) | (rows != rows), arange(rows.shape[1], rows, torch.float32).view(-1, 1), 0)
    places.copy_(_running(torch.maximum, holders, 1).view(places.shape))
    values.copy_(best.view(values.shape))


implements("_cummax_helper")(functools.partial(_running_extreme, torch.maximum))
implements("_cummin_helper")(functools.partial(_running_extreme, torch.minimum))


@implements("_logcumsumexp")
def logcumsumexp(tensor: Tensor, dim: int) -> Tensor:
    require_floating(tensor)
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    sums = by_rows(lambda part: _running(torch.logaddexp, part, 1), rows, 2 * rows.nbytes)
    return sums.view(tensor.shape).to(tensor.dtype)


@implements("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(elements: Operand, tests: Operand, assume_unique: bool, invert: bool) -> Tensor:
    dtype = dtype_and_device((elements, tests))[0]  # Unlike `promote`, the CPU rounds a number to a 16-bit dtype.
    elements, tests = (each.to(dtype) for each in promote(elements, tests))
    if elements.dtype == torch.bool:
        raise Unservable("bools are not searched")
    wanted, tests = elements.reshape(-1), tests.reshape(-1)
    if len(tests) <= _FEW_TESTS:
        found = by_rows(lambda part: (part.view(-1, 1) == tests).any(1), wanted, 5 * len(wanted) * len(tests))
    else:
        tests = tests.sort().values
        bounds = (where(tests.isnan(), math.inf, tests) if tests.is_floating_point() else tests)[:-1]

        def searched(part: Tensor) -> Tensor:
            return tests.index_select(0, searchsorted(bounds, part, False, False, None, None)) == part

        found = by_rows(searched, wanted, 4 * wanted.nbytes)
    return (~found if invert else found).view(elements.shape)
