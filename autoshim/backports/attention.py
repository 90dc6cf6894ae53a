"""`scaled_dot_product_attention` as from torch 2.5: float32 scores, zeros for a masked row, and grouped queries."""

from __future__ import annotations

import math
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from autoshim.backports.backporter import Backporter

_original = F.scaled_dot_product_attention
_flags = types.SimpleNamespace(allows_float16=False)


def install(patcher: Backporter) -> None:
    patcher.replace_op(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    for function in (allow_fp16_bf16_reduction_math_sdp, fp16_bf16_reduction_math_sdp_allowed):
        patcher.replace(torch.backends.cuda, function.__name__, function)


def allow_fp16_bf16_reduction_math_sdp(enabled: bool) -> None:
    """Whether float16 attention may hold its scores in float16, which is quicker and can overflow."""
    _flags.allows_float16 = enabled


def fp16_bf16_reduction_math_sdp_allowed() -> bool:
    return _flags.allows_float16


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
        return _attend(query, key, value, attn_mask, options)

    if attn_mask.dtype == torch.bool:
        attends = attn_mask.any(-1, keepdim=True)
    else:
        attn_mask = attn_mask.to(_dtype_under_autocast(attn_mask))  # That may turn float32's lowest value into -inf.
        attends = attn_mask.detach().amax(-1, keepdim=True) != -math.inf
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value, attn_mask)):
        # Unmask the empty rows, or their NaNs would reach every gradient.
        attn_mask = attn_mask >= attends if attn_mask.dtype == torch.bool else torch.where(attends, attn_mask, 0)
    return torch.where(attends, _attend(query, key, value, attn_mask, options), 0)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """torch 2.4's attention, with float16 widened. The scores of published models, such as Pythia's, pass 65,504."""
    if _flags.allows_float16 or any(_dtype_under_autocast(each) != torch.float16 for each in (query, key, value)):
        return _original(query, key, value, attn_mask=mask, **options)
    query, key, value = query.float(), key.float(), value.float()
    mask = mask.float() if mask is not None and mask.dtype == torch.float16 else mask
    if not _is_under_autocast(query):
        return _original(query, key, value, attn_mask=mask, **options).half()
    with torch.autocast(query.device.type, enabled=False):
        return _original(query, key, value, attn_mask=mask, **options).half()


def _groups(query: Tensor, shared: Tensor) -> int:
    """How many heads of the query share each head of a key or value."""
    if query.shape[-3] % shared.shape[-3]:
        raise RuntimeError(
            f"enable_gqa: the key's and value's heads ({shared.shape[-3]}) must divide the query's ({query.shape[-3]})"
        )
    return query.shape[-3] // shared.shape[-3]


def _repeated(shared: Tensor, groups: int) -> Tensor:
    return shared.unsqueeze(-3).expand(*shared.shape[:-2], groups, -1, -1).flatten(-4, -3)


def _is_under_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64 and _is_under_autocast(tensor)
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype
