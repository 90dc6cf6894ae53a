"""Ops whose result depends on how much a mask selects. As on CUDA, the host reads only that count."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import download
from autoshim.errors import Unservable
from autoshim.ops.call import broadcast_shape
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    arange,
    clamp_min,
    constant,
    flatten_around,
    indicator,
    joined,
    where,
)


def _running_count(mask: Tensor) -> Tensor:
    if len(mask) > EXACT_IN_FLOAT32:
        raise Unservable("the mask is too long to count exactly")
    return indicator(mask).cumsum(0)


def _flat_together(tensor: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    shape = broadcast_shape([tensor, mask])
    if mask.dtype != torch.bool or mask.device != tensor.device or shape is None:
        raise Unservable("the mask does not match the tensor")
    return tensor.expand(shape).reshape(-1), mask.expand(shape).reshape(-1), shape


def _nonzero(tensor: Tensor, count: int | None, fill_value: int) -> Tensor:
    """The indices of the first `count` nonzero elements, padded with `fill_value`. `count=None` gives all of them."""
    mask = tensor.reshape(-1) if tensor.dtype == torch.bool else tensor.reshape(-1) != 0
    counts = _running_count(mask)
    count = int(download(counts[-1])) if count is None else count
    if not count or not tensor.dim():
        return torch.empty((count, tensor.dim()), dtype=torch.int64, device=tensor.device)
    slots, columns = where(mask, counts, 0).long(), []  # Unselected elements are written to slot 0, which is dropped.
    blank = constant(fill_value, counts).expand(max(len(mask), count) + 1)
    for dim, size in enumerate(tensor.shape):
        along = arange(size, tensor, torch.float32)
        if size < len(mask):
            along = along.view(1, -1, 1).expand(flatten_around(mask.view(tensor.shape), dim).shape).reshape(-1)
        columns.append(blank.scatter(0, slots, along)[1 : count + 1].unsqueeze(1))
    return joined(columns, 1).long()


@implements("nonzero")
def nonzero(tensor: Tensor) -> Tensor:
    return _nonzero(tensor, None, 0)


@implements("nonzero_static")
def nonzero_static(tensor: Tensor, size: int, fill_value: int) -> Tensor:
    if size < 0 or abs(fill_value) > EXACT_IN_FLOAT32:
        raise Unservable("the size is negative, or the fill value is too large for float32")
    return _nonzero(tensor, size, fill_value)


@implements("masked_select")
def masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    tensor, mask, _ = _flat_together(tensor, mask)
    places = nonzero(mask).view(-1)
    return tensor.index_select(0, places) if len(places) else tensor.new_empty(0)


@implements("masked_scatter")
def masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    tensor, mask, shape = _flat_together(tensor, mask)
    counts = _running_count(mask)
    if source.dtype != tensor.dtype or (source.numel() < len(mask) and source.numel() < download(counts[-1])):
        raise Unservable("the source has another dtype, or is too short")
    if not source.numel():
        return tensor.view(shape).clone()
    turns = clamp_min(counts - 1, 0).long()
    return torch.where(mask, source.reshape(-1).index_select(0, turns), tensor).view(shape)
