"""Norms, brought to the rank and the dtype for which the plugin's kernels are right."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from autoshim.backends.directml import copying, native
from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.ops.call import Call
from autoshim.rewrites.basics import flatten_around
from autoshim.rewrites.normalization import training_batch_norm

_packer = functools.lru_cache(maxsize=256)(copying.packer)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Between float16 and float32, past the hooks: a diffusion model has a hundred norms, and the host is its limit."""
    if type(tensor) in (Tensor, Parameter) and not tensor.is_cpu and tensor.numel():
        return _packer(tensor.shape, tensor.dtype, dtype, tensor.device)(tensor)
    return tensor.to(dtype)


def _upcast_all(*arguments: Any) -> list[Any]:
    return [_cast(x, torch.float32) if isinstance(x, Tensor) and x.dtype == torch.float16 else x for x in arguments]


def _is_half(call: Call) -> bool:
    return call.arguments["input"].dtype == torch.float16 and call.rank < native.MAX_RANK


def _in_float32(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_cast(each, torch.float16) for each in natively(name, *_upcast_all(*arguments)))


for _name in ("native_group_norm", "native_layer_norm"):
    implements(_name, when=_is_half, backend="directml")(functools.partial(_in_float32, _name))


def _trains_in_half(call: Call) -> bool:
    return call.arguments["training"] and call.arguments["input"].dtype == torch.float16


# It works on one float32 copy of the input, where the kernel would hold four.
implements("native_batch_norm", when=_trains_in_half, backend="directml")(training_batch_norm)


@implements("native_batch_norm", backend="directml")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics_then_settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """It also restores the axes that the kernel squeezes away when there is one channel."""
    *running, training, momentum, eps = statistics_then_settings
    updated = _upcast_all(*running)
    arguments = _upcast_all(flatten_around(x, 1), weight, bias)
    result, mean, rstd = natively("native_batch_norm", *arguments, *updated, training, momentum, eps)
    if not training:
        return result.view(x.shape), mean.new_empty(0), rstd.new_empty(0)
    for old, new in zip(running, updated, strict=True):
        if new is not old:
            old.copy_(new)
    return result.view(x.shape), mean.view(mean.numel()), rstd.view(rstd.numel())


@implements("native_batch_norm_backward", backend="directml")
def batch_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *parameters, mean, rstd, training, eps, output_mask = rest
    grad, rows, rstd, *parameters = _upcast_all(flatten_around(grad, 1), flatten_around(x, 1), rstd, *parameters)
    if mean is not None and mean.dtype == torch.float16:  # What rounding took from it would add up in the gradients.
        mean = rows.mean((0, 2))
    grads = natively("native_batch_norm_backward", grad, rows, *parameters, mean, rstd, training, eps, output_mask)
    wanted = zip(grads, (x.shape, x.shape[1:2], x.shape[1:2]), output_mask, strict=True)
    return tuple(each.view(shape) if is_wanted else None for each, shape, is_wanted in wanted)
