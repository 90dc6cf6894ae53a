"""`scaled_dot_product_attention` as from torch 2.5: zeros for a fully masked row, and grouped-query attention."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from autoshim.backports.backporter import Backporter

_original = F.scaled_dot_product_attention


def install(patcher: Backporter) -> None:
    patcher.replace_op(F, "scaled_dot_product_attention", scaled_dot_product_attention)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if enable_gqa:
        groups = _groups(query, key)
        is_same_for_all_queries = not is_causal and (attn_mask is None or math.prod(attn_mask.shape[-3:-1]) == 1)
        if groups > 1 and groups == _groups(query, value) and is_same_for_all_queries:
            # The queries of a group attend as one longer sequence, so the keys and values are not copied.
            *batch, heads, length, width = query.shape
            query = query.reshape(*batch, heads // groups, groups * length, width)
            result = scaled_dot_product_attention(query, key, value, attn_mask, **options)
            return result.reshape(*result.shape[:-3], heads, length, result.shape[-1])
        key, value = _repeated(key, groups), _repeated(value, _groups(query, value))
    if has_torch_function_variadic(query, key, value, attn_mask):  # `CausalBias` accepts only the public function.
        inputs = query, key, value, attn_mask
        return handle_torch_function(F.scaled_dot_product_attention, inputs, *inputs, **options)
    if attn_mask is None or (not torch.jit.is_tracing() and not attn_mask.numel()):
        return _original(query, key, value, attn_mask=attn_mask, **options)

    if attn_mask.dtype == torch.bool:
        attends = attn_mask.any(-1, keepdim=True)
    else:
        attn_mask = _as_under_autocast(attn_mask)
        attends = attn_mask.detach().amax(-1, keepdim=True) != -math.inf
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value, attn_mask)):
        # Unmask the empty rows, or their NaNs would reach every gradient.
        attn_mask = attn_mask >= attends if attn_mask.dtype == torch.bool else torch.where(attends, attn_mask, 0)
    return torch.where(attends, _original(query, key, value, attn_mask=attn_mask, **options), 0)


def _groups(query: Tensor, shared: Tensor) -> int:
    """How many heads of the query share each head of a key or value."""
    if query.shape[-3] % shared.shape[-3]:
        raise RuntimeError(
            f"enable_gqa: the key's and value's heads ({shared.shape[-3]}) must divide the query's ({query.shape[-3]})"
        )
    return query.shape[-3] // shared.shape[-3]


def _repeated(shared: Tensor, groups: int) -> Tensor:
    return shared.unsqueeze(-3).expand(*shared.shape[:-2], groups, -1, -1).flatten(-4, -3)


def _as_under_autocast(mask: Tensor) -> Tensor:
    """Cast a float mask as autocast will, since the cast turns float32's lowest value into -inf."""
    device_type = mask.device.type
    is_cast = mask.dtype == torch.float32 and not mask.is_meta and torch.is_autocast_enabled(device_type)
    return mask.to(torch.get_autocast_dtype(device_type)) if is_cast else mask
