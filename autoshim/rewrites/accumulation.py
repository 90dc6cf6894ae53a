"""Combining the values that share an index, without a scatter that adds.

A backend's `scatter_add` may keep just one of the values that collide. Here no two writes that matter ever meet, so
the result is also the same at every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from autoshim.errors import Unservable
from autoshim.rewrites.basics import EXACT_IN_FLOAT32, arange, where

# Up to this many elements, comparing every index with every slot is quicker than a sort and its many small steps.
_DENSE_LIMIT = 2**20

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": lambda a, b: torch.where((a > b) | (a != a), a, b),
    "amin": lambda a, b: torch.where((a < b) | (a != a), a, b),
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


def accumulate(values: Tensor, index: Tensor, size: int, reduce: str = "sum") -> Tensor:
    """`result[a, index[a, k, b], b]` collects `values[a, k, b]`. The index may have size 1 on the outer axes."""
    if size >= EXACT_IN_FLOAT32 or values.dtype == torch.bool or values.is_complex():
        raise Unservable("it accumulates real numbers, in fewer than 2**24 slots")
    if reduce == "sum" and values.is_floating_point() and values.numel() * size <= _DENSE_LIMIT:
        hits = index.unsqueeze(1) == arange(size, index, index.dtype).view(size, 1, 1)
        return where(hits, values.unsqueeze(1), 0).sum(2)

    keys, order = index.float().sort(dim=1)
    totals = _scan_runs(values.gather(1, order.expand(values.shape)), keys, reduce)
    # The last of each run holds its total. The others go to a spare slot.
    slots = where(keys != pad(keys, (0, 0, 0, 1), value=-1)[:, 1:], keys, size).long()
    before, length, after = values.shape
    result = values.new_full((before, max(length, size + 1), after), neutral(reduce, values.dtype))
    return result.scatter(1, slots.expand(values.shape), totals)[:, :size].contiguous()


def _scan_runs(values: Tensor, keys: Tensor, reduce: str) -> Tensor:
    """A running total within each run of equal keys, in steps that double."""
    length = values.shape[1]
    for step in (2**power for power in range((length - 1).bit_length())):
        same = keys == pad(keys[:, : length - step], (0, 0, step, 0), value=-1)
        earlier = pad(values[:, : length - step], (0, 0, step, 0))
        values = torch.where(same, combine(reduce, values, earlier), values)
    return values
