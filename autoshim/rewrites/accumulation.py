"""Combining the values that share an index, without a scatter that adds.

A backend's `scatter_add` may keep just one of the values that collide. These formulas never write two needed values to
one place, so the result is also deterministic. The values are sorted by index, and each run of equal indices is reduced
in a tree of blocks, so the work is linear.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    arange,
    chunks,
    clone,
    constant,
    padded,
    spare_bytes,
    where,
    with_size,
)

# Up to this many elements, comparing every index with every slot is quicker than a sort and its many small steps.
_DENSE_LIMIT = 2**20
_WIDEST_BLOCK = 32
_BYTES_TO_SORT_A_KEY = 48

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": lambda a, b: torch.where((a > b) | (a != a), a, b),
    "amin": lambda a, b: torch.where((a < b) | (a != a), a, b),
}
_REDUCE: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "amax": torch.amax,
    "amin": torch.amin,
}


def combine(reduce: str, first: Tensor, second: Tensor) -> Tensor:
    return _COMBINE[reduce](first, second)


def neutral(reduce: str, dtype: torch.dtype) -> float:
    """The value that changes nothing when it is combined with another."""
    if reduce in ("sum", "prod"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


def _selected(reduce: str, mask: Tensor, values: Tensor, dim: int | None = None) -> Tensor:
    """The values where the mask holds, reduced along a dim if one is given. The mask lacks their last axis."""
    values = where(mask.unsqueeze(-1), values, neutral(reduce, values.dtype))
    return values if dim is None else _REDUCE[reduce](values, dim).to(values.dtype)


def accumulate(values: Tensor, index: Tensor, size: int, reduce: str = "sum") -> Tensor:
    """Reduce each `values[a, k, b]` into `result[a, index[a, k, b], b]`.

    The index may have size 1 on its outer axes.
    """
    before, _, after = values.shape
    if len(index) * size * index.shape[2] >= 2**31 - 1 or values.dtype == torch.bool or values.is_complex():
        raise Unservable("it accumulates real numbers, in fewer than 2**31 slots")
    if reduce == "sum" and values.is_floating_point() and values.numel() * size <= _DENSE_LIMIT:
        hits = index.unsqueeze(1) == arange(size, index, index.dtype).view(size, 1, 1)
        return where(hits, values.unsqueeze(1), 0).sum(2)

    # If the index varies along an outer axis, that axis is folded into the keys, so that one sort is enough.
    keys, slots = index.int(), size
    if index.shape[2] > 1:
        keys = keys * constant(after, keys) + arange(after, keys, keys.dtype)
        values, slots = values.reshape(before, -1, 1), slots * after
    if len(index) > 1:
        keys = keys + (arange(before, keys, keys.dtype) * constant(slots, keys)).view(-1, 1, 1)
        values, slots = values.reshape(1, -1, values.shape[2]), slots * before
    keys, row = keys.reshape(-1), values.nbytes // values.shape[1]
    parts = chunks(len(keys), len(keys) * _BYTES_TO_SORT_A_KEY, 2 * (values.nbytes + index.nbytes + slots * row))
    if parts[0].stop > EXACT_IN_FLOAT32:
        parts = [slice(start, start + EXACT_IN_FLOAT32) for start in range(0, len(keys), EXACT_IN_FLOAT32)]
    totals = (_by_sorting(values[:, part], keys[part], slots, reduce) for part in parts)
    return functools.reduce(_COMBINE[reduce], totals).reshape(before, size, after)


def _by_sorting(values: Tensor, keys: Tensor, slots: int, reduce: str) -> Tensor:
    """Reduce each `values[:, k]` into `result[:, keys[k]]`, by sorting the keys."""
    count, spare = len(keys), spare_bytes(values.nbytes)
    keys, order = keys.sort()
    is_last = keys != padded(keys, 0, 0, 1, -1)[1:]
    targets = where(is_last, keys, slots).long()  # Only the last of a run is written. The others go to a spare slot.
    # The length is padded so that it divides into whole blocks at every level but the last.
    excess = -count % 2 ** max(count.bit_length() - 6, 0)
    keys, values = padded(keys, 0, 0, excess, -1), values.index_select(1, padded(order, 0, 0, excess))
    del order, is_last
    if slots >= count:
        values = _totals(values, keys, reduce, spare)[:, :count]
        blank = constant(neutral(reduce, values.dtype), values).expand(with_size(values.shape, 1, slots + 1))
        return blank.scatter(1, targets.view(1, -1, 1).expand(values.shape), values)[:, :slots].contiguous()
    places = arange(count, keys, torch.float32)
    ends = clone(torch.zeros_like(places).scatter(0, targets, places)[:slots])
    del places, targets
    return _totals_at(values, keys, reduce, spare, ends, arange(slots, keys, keys.dtype))


def _in_blocks(values: Tensor, keys: Tensor, queries: int, spare: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split sorted values and keys into blocks.

    Returns the values as (before, blocks, width, after), the keys as (blocks, width), and the first key after each
    block. Wide blocks need fewer kernels, but each of the `queries` copies one block, and the copies must fit in
    `spare` bytes.
    """
    fitting = spare * len(keys) // (queries * values.nbytes)
    width = 2 ** max(min(fitting, _WIDEST_BLOCK, 2 * len(keys)).bit_length() - 1, 1)
    excess = -len(keys) % width
    keys = padded(keys, 0, 0, excess, -1).view(-1, width)
    following = padded(keys[:, 0], 0, 0, 1, -1)[1:]
    return padded(values, 1, 0, excess).unflatten(1, keys.shape), keys, following


def _totals(values: Tensor, keys: Tensor, reduce: str, spare: int) -> Tensor:
    """Reduce each run of equal keys into its last position. The other positions hold partial results."""
    count = len(keys)
    blocks, keys, following = _in_blocks(values, keys, count, spare)
    totals = _selected(reduce, keys.unsqueeze(2) == keys.unsqueeze(1), blocks.unsqueeze(2), 3)
    if len(keys) > 1:
        # The totals that carry over from each block to the next are summed by the same method.
        carried = _totals(_selected(reduce, keys[:, -1] == following, totals[:, :, -1]), following, reduce, spare)
        carried = padded(carried[:, :-1], 1, 1, 0, neutral(reduce, values.dtype))
        totals = combine(reduce, totals, _selected(reduce, keys == keys[:, :1], carried.unsqueeze(2)))
    return totals.flatten(1, 2)[:, :count]


def _totals_at(values: Tensor, keys: Tensor, reduce: str, spare: int, ends: Tensor, wanted: Tensor) -> Tensor:
    """The totals of the `wanted` keys, given the positions `ends` at which their runs end.

    The positions are floats, which are faster to divide.
    """
    if len(ends) >= len(keys):
        ends, totals = ends.long(), _totals(values, keys, reduce, spare)
        return _selected(reduce, keys.index_select(0, ends) == wanted, totals.index_select(1, ends))
    blocks, keys, following = _in_blocks(values, keys, len(ends), spare)
    ends = (ends * (1 / keys.shape[1])).floor()
    last = ends.long()
    totals = _selected(reduce, keys.index_select(0, last) == wanted.unsqueeze(1), blocks.index_select(1, last), 2)
    if len(keys) == 1:
        return totals
    handed_on = _selected(reduce, keys == following.unsqueeze(1), blocks, 2)
    # The first block has no carry, so the position given for a run that ends there does not matter.
    return combine(reduce, totals, _totals_at(handed_on, following, reduce, spare, (ends - 1).abs(), wanted))
