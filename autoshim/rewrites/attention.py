"""Attention a slice of the queries at a time, so that its memory grows with the sequence and not with its square."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import capacity
from autoshim.errors import Unservable
from autoshim.ops.call import MAX_ATTENTION_WORK, attention_work, needs_grad, score_bytes, tensors_in
from autoshim.rewrites.basics import arange, constant, joined, where

# The scores of one slice take at most this share of the device, and this many bytes. A backward pass holds several.
SHARE = 1 / 64
MOST_BYTES = 1 << 28

_unfused = torch.ops.aten._scaled_dot_product_attention_math.default


def require_valid(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> None:
    """Make the checks of PyTorch's attention kernel that the matrix products would not make."""
    has_one_dtype = query.dtype == key.dtype == value.dtype and query.is_floating_point()
    is_mask_valid = mask is None or (not is_causal and mask.dtype in (torch.bool, torch.float32, query.dtype))
    if min(query.dim(), key.dim(), value.dim()) < 2 or not has_one_dtype or not is_mask_valid:
        raise Unservable("the call looks invalid")


def has_a_wider_mask(query: Tensor, mask: Tensor | None) -> bool:
    """Whether the scores must be widened to hold the mask's values."""
    return mask is not None and mask.dtype == torch.float32 and query.itemsize < mask.itemsize


def additive_mask(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, rows: range) -> Tensor | None:
    """The mask to add to the attention scores of these query rows, or None."""
    if is_causal:
        places = arange(max(rows.stop, key.shape[-2]), query, torch.float32)
        mask = places[rows.start : rows.stop, None] >= places[: key.shape[-2]]
    elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1 and len(rows) < query.shape[-2]:
        if mask.shape[-2] != query.shape[-2]:
            raise Unservable("the mask does not suit the query")
        mask = mask[..., rows.start : rows.stop, :]
    return where(mask, constant(0, query), -math.inf) if mask is not None and mask.dtype == torch.bool else mask


def in_slices(attend: Callable[[range], Tensor], query: Tensor, key: Tensor) -> Tensor:
    """Join the results for slices of the query's rows."""
    length = query.shape[-2]
    by_memory = int(min(capacity(query.device) * SHARE, MOST_BYTES)) * length // max(score_bytes(query, key), 1)
    rows = max(min(by_memory, MAX_ATTENTION_WORK * length // max(attention_work(query, key), 1)), 1)
    rows = math.ceil(length / math.ceil(length / rows))  # Slices of one size share their compiled kernels.
    return joined([attend(range(start, min(start + rows, length))) for start in range(0, length, rows)], -2)


@implements("scaled_dot_product_attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, **options: Any
) -> Tensor:
    require_valid(query, key, value, mask, is_causal)
    if has_a_wider_mask(query, mask):
        wide = attention(query.float(), key.float(), value.float(), mask, dropout_p, is_causal, **options)
        return wide.to(query.dtype)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rows: range) -> Tensor:
        mask = additive_mask(query, key, mask, is_causal, rows)
        return _unfused(query[..., rows.start : rows.stop, :], key, value, mask, dropout_p, **options)[0]

    inputs = query, key, value, mask
    if needs_grad(tensors_in(inputs)):
        # The backward pass makes each slice's scores again, with the same random state for dropout.
        return in_slices(lambda rows: checkpoint(attend, *inputs, rows, use_reentrant=False), query, key)
    return in_slices(lambda rows: attend(*inputs, rows), query, key)
