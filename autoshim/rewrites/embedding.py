"""Embeddings, and bags of them."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.accumulation import accumulate
from autoshim.rewrites.basics import (
    arange,
    chunks,
    clamp_max,
    clamp_min,
    constant,
    indicator,
    joined,
    padded,
    upcast,
    where,
)

_SUM, _MEAN, _MAX = range(3)


@implements("embedding_dense_backward")
def embedding_dense_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    index = indices.reshape(1, -1, 1)
    total = accumulate(upcast(grad).reshape(1, index.shape[1], -1), index, num_weights)
    if scale_grad_by_freq:
        total = total / clamp_min(accumulate(torch.ones_like(index, dtype=total.dtype), index, num_weights), 1)
    if padding_idx >= 0:
        total = where(arange(num_weights, total).view(-1, 1) == padding_idx, 0, total)
    return total.view(num_weights, -1)


@implements("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Tensor, ...]:
    count, bags = indices.numel(), offsets.numel() - include_last_offset
    if not count or bags < 1 or (mode == _MAX and per_sample_weights is not None):
        raise Unservable("it serves bags of some indices")
    # An index's bag is the number of bags that start at or before it, less one.
    starts = accumulate(torch.ones_like(offsets, dtype=torch.float32).view(1, -1, 1), offsets.view(1, -1, 1), count + 1)
    bag = (starts[:, :count].cumsum(1) - 1).long()
    counted = (indices != padding_idx).view(1, -1, 1)
    sizes = accumulate(indicator(counted), bag, bags + 1)[0, :bags]
    bookkeeping = bag.view(-1).to(offsets.dtype), sizes.view(-1).to(offsets.dtype)
    parts = chunks(count, 3 * count * weight[:1].nbytes, 2 * (len(weight) + bags) * weight[:1].nbytes)
    if mode == _MAX:
        chosen = where(sizes > 0, _rows_of_maxima(weight, indices, where(counted, bag, bags), bags, parts), 0)
        return where(sizes > 0, weight.gather(0, chosen), 0), *bookkeeping, chosen.to(offsets.dtype)
    total = constant(0, starts)
    for part in parts:
        rows = upcast(weight.index_select(0, indices[part])).unsqueeze(0)
        if per_sample_weights is not None:
            rows *= upcast(per_sample_weights[part]).reshape(-1, 1)
        total = total + accumulate(where(counted[:, part], rows, 0), bag[:, part], bags + 1)[0, :bags]
    return total / clamp_min(sizes, 1) if mode == _MEAN else total, *bookkeeping, torch.zeros_like(bookkeeping[1])


def _rows_of_maxima(weight: Tensor, indices: Tensor, bag: Tensor, bags: int, parts: list[slice]) -> Tensor:
    """For each bag and column, the row of its first maximum. As on the CPU, a NaN counts only if it comes first."""
    last = len(indices) - 1
    places = arange(len(indices), weight, torch.float32).view(1, -1, 1)
    is_first = places == accumulate(places, bag, bags + 1, "amin").index_select(1, bag.view(-1))
    for_nan = where(is_first, constant(math.inf, places), -math.inf)

    def in_part(part: slice) -> tuple[Tensor, Tensor]:
        rows = upcast(weight.index_select(0, indices[part])).unsqueeze(0)
        keys = torch.where(rows.isnan(), for_nan[:, part], rows)
        maxima = accumulate(keys, bag[:, part], bags + 1, "amax")
        found = where(keys == maxima.index_select(1, bag[0, part, 0]), places[:, part], math.inf)
        return maxima, accumulate(found, bag[:, part], bags + 1, "amin")

    def better(earlier: tuple[Tensor, Tensor], later: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        is_later = (later[0] > earlier[0]) | earlier[1].isinf()
        return torch.where(is_later, later[0], earlier[0]), torch.where(is_later, later[1], earlier[1])

    chosen = clamp_max(functools.reduce(better, map(in_part, parts))[1][0, :bags], last).long()
    return indices.index_select(0, chosen.reshape(-1)).view(chosen.shape).long()


@implements("_embedding_bag_dense_backward")
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
) -> Tensor:
    if scale_grad_by_freq or not indices.numel():
        raise Unservable("it serves bags of some indices, with no scaling by frequency")
    shares = upcast(grad)
    if mode == _MAX:
        shares = where(bag_size[: len(grad), None] != 0, shares, 0)
        return accumulate(shares[None], maximum_indices[None, : len(grad)], num_weights)[0].to(grad.dtype)
    if mode == _MEAN:
        shares = shares / clamp_min(bag_size[: len(grad)].to(shares.dtype), 1).view(-1, 1)
    shares, total = padded(shares, 0, 0, 1), constant(0, shares)  # Indices after the last offset are in no bag.
    for part in chunks(
        len(indices), 3 * len(indices) * grad[:1].nbytes, 2 * (len(grad) + num_weights) * grad[:1].nbytes
    ):
        rows = shares.index_select(0, offset2bag[part])
        if per_sample_weights is not None:
            rows *= upcast(per_sample_weights[part]).reshape(-1, 1)
        total = embedding_dense_backward(rows, indices[part], num_weights, padding_idx, False).add_(total)
    return total.to(grad.dtype)


@implements("_embedding_bag_per_sample_weights_backward")
def embedding_bag_weights_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, offset2bag: Tensor, mode: int, padding_idx: int
) -> Tensor:
    if mode != _SUM or not indices.numel() or offset2bag.shape != indices.shape:
        raise Unservable("it serves sums of some indices, whose bags are given")
    shares = padded(upcast(grad), 0, 0, 1)  # Indices after the last offset are in no bag.
    parts = chunks(len(indices), 3 * len(indices) * grad[:1].nbytes, grad.nbytes + weight.nbytes)
    products = [
        shares.index_select(0, offset2bag[part]).mul_(upcast(weight.index_select(0, indices[part]))).sum(1)
        for part in parts
    ]
    return where(indices != padding_idx, joined(products, 0), 0).to(grad.dtype)
