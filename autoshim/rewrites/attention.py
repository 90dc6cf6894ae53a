"""Attention a slice of the queries at a time, so that its memory grows with the sequence and not with its square."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import capacity
from autoshim.errors import Unservable
from autoshim.ops.call import MAX_ATTENTION_WORK, attention_work, needs_grad, score_bytes, tensors_in
from autoshim.rewrites.basics import arange, joined, where

# The scores of one slice take at most this share of the device, and this many bytes. A backward pass holds several.
SHARE = 1 / 64
MOST_BYTES = 1 << 28

_unfused = torch.ops.aten._scaled_dot_product_attention_math.default


@implements("scaled_dot_product_attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, **options: Any
) -> Tensor:
    if min(query.dim(), key.dim(), value.dim()) < 2 or (is_causal and mask is not None):
        raise Unservable("the call looks invalid")
    length = query.shape[-2]
    by_memory = int(min(capacity(query.device) * SHARE, MOST_BYTES)) * length // max(score_bytes(query, key), 1)
    rows = max(min(by_memory, MAX_ATTENTION_WORK * length // max(attention_work(query, key), 1)), 1)
    rows = math.ceil(length / math.ceil(length / rows))  # Slices of one size share their compiled kernels.

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, start: int) -> Tensor:
        stop = min(start + rows, length)
        if is_causal:
            places = arange(max(length, key.shape[-2]), query, torch.float32)
            mask = places[start:stop, None] >= places[: key.shape[-2]]
        elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            mask = mask[..., start:stop, :]
        if mask is not None and mask.dtype == torch.bool:
            mask = where(mask, query.new_zeros(()), -math.inf)
        return _unfused(query[..., start:stop, :], key, value, mask, dropout_p, **options)[0]

    inputs = query, key, value, mask
    if needs_grad(tensors_in(inputs)):
        # The backward pass makes each slice's scores again, with the same random state for dropout.
        slices = [checkpoint(attend, *inputs, start, use_reentrant=False) for start in range(0, length, rows)]
    else:
        slices = [attend(*inputs, start) for start in range(0, length, rows)]
    return joined(slices, -2)
