"""Embeddings, and bags of them."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.accumulation import accumulate
from autoshim.rewrites.basics import arange, chunks, clamp_min, constant, indicator, padded, upcast, where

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
    if mode == _MAX or not count or bags < 1:
        raise Unservable("it serves sums and means of some indices")
    # An index's bag is the number of bags that start at or before it, less one.
    starts = accumulate(torch.ones_like(offsets, dtype=torch.float32).view(1, -1, 1), offsets.view(1, -1, 1), count + 1)
    bag = (starts[:, :count].cumsum(1) - 1).long()
    counted = (indices != padding_idx).view(1, -1, 1)
    total = constant(0, starts)
    for part in chunks(count, 3 * count * weight[:1].nbytes, 2 * (len(weight) + bags) * weight[:1].nbytes):
        rows = upcast(weight.index_select(0, indices[part])).unsqueeze(0)
        if per_sample_weights is not None:
            rows *= upcast(per_sample_weights[part]).reshape(-1, 1)
        total = total + accumulate(where(counted[:, part], rows, 0), bag[:, part], bags + 1)[0, :bags]
    sizes = accumulate(indicator(counted), bag, bags + 1)[0, :bags]
    sizes_as_indices = sizes.view(-1).to(offsets.dtype)
    result = total / clamp_min(sizes, 1) if mode == _MEAN else total
    return result, bag.view(-1).to(offsets.dtype), sizes_as_indices, torch.zeros_like(sizes_as_indices)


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
    if mode == _MAX or scale_grad_by_freq or not indices.numel():
        raise Unservable("it serves sums and means of some indices")
    shares = upcast(grad)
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
