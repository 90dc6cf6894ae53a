"""Normalization ops, converted to the rank and the dtype for which the plugin's kernels are right."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.rewrites.basics import flatten_around, upcast
from autoshim.rewrites.normalization import moments, update_running_statistics
from autoshim.rewrites.tables import table

# Up to this many elements, the host overhead of an extra call costs more than an extra pass over the data.
_HOST_BOUND = 1 << 16


def _upcast_all(*arguments: Any) -> list[Any]:
    return [upcast(each) if isinstance(each, Tensor) else each for each in arguments]


def _is_half(call: Call) -> bool:
    """float16 throughout."""
    return {each.dtype for each in call.inputs} == {torch.float16}


def _filled(value: float, count: int) -> Tensor:
    return torch.full((count,), value, dtype=torch.float32, device="cpu")


def _normalized(centred: Tensor, weight: Tensor | None, bias: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    """`centred / sqrt(variance + eps) * weight + bias` along axis 1 of 3, in one pass of eval-mode batch norm."""
    zeros = table(variance, _filled, 0.0, len(variance))
    return torch.native_batch_norm(centred, weight, bias, zeros, variance, False, 0.0, eps)[0]


# The two formulas below normalize one float32 copy. In float16 they would lose digits for a large mean, and overflow
# for a large deviation.


@implements("native_layer_norm", when=_is_half, backend="directml")
def layer_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    count, width = len(normalized_shape), math.prod(normalized_shape)
    shapes = {x.shape[-count:], *(each.shape for each in (weight, bias) if each is not None)}
    if shapes != {tuple(normalized_shape)}:
        raise Unservable("the shapes do not match")
    if width == 1:
        raise Unservable("the plugin's kernel gives a rounding error for a single element")
    weight, bias = _upcast_all(weight, bias)
    if x.numel() <= _HOST_BOUND and x.dim() <= 4:
        return natively("native_layer_norm", _widened(x), normalized_shape, weight, bias, eps)
    normal, mean, rstd = natively("native_layer_norm", _widened(x).view(-1, width), [width], None, None, eps)
    shape = (*x.shape[:-count], *[1] * count)
    if weight is not None or bias is not None:  # One pass, where the plugin's layer norm would make two.
        weight, bias = (each if each is None else each.contiguous().flatten() for each in (weight, bias))
        normal = _normalized(normal.view(-1, width, 1), weight, bias, table(normal, _filled, 1.0, width), 0.0)
    return normal.view(x.shape), mean.view(shape), rstd.view(shape)


@implements("native_group_norm", when=_is_half, backend="directml")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Group norm by batch norm's kernel, with each (image, channel) pair as a separate channel."""
    centred = _widened(x).view(batch, groups, -1)
    mean = centred.mean(2, keepdim=True)
    length = torch.linalg.vector_norm(centred.sub_(mean), 2, 2, keepdim=True)
    squares, share, count = length.mul_(length), groups / (channels * area), batch * channels
    variance = (squares.expand(-1, -1, channels // groups) * share).reshape(count)
    weight, bias = (each if each is None else _widened(each.expand(batch, -1)).view(count) for each in (weight, bias))
    result = _normalized(centred.view(1, count, area), weight, bias, variance, eps)
    return result.view(x.shape), mean.view(batch, groups), (squares * share).add_(eps).rsqrt_().view(batch, groups)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format)


def _trains(call: Call) -> bool:
    """Training in float16 or float32, with more than one channel."""
    x = call.arguments["input"]
    is_held = x.dtype in (torch.float16, torch.float32) and call.arguments["training"] and x.dim() > 1
    return is_held and 1 < x.shape[1] < x.numel() and all(each.shape == x.shape[1:2] for each in call.inputs[1:])


@implements("native_batch_norm", when=_trains, backend="directml", reason="Avoids half of its kernels and passes.")
def train_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics_then_settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *running, _, momentum, eps = statistics_then_settings
    rows = flatten_around(x, 1)
    centred, mean, variance = moments(rows, [0, 2])
    mean, variance = mean.view(-1), variance.view(-1)
    weight, bias = _upcast_all(weight, bias)
    result = _normalized(centred, weight, bias, variance, eps)
    rstd = (variance + eps).rsqrt_()
    update_running_statistics(running, mean, variance, rows.numel() // len(mean), momentum)
    return result.view(x.shape), mean, rstd


@implements("native_batch_norm", backend="directml")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics_then_settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Call the plugin's kernel in float32 at rank 3, and restore the axes that it squeezes away for one channel."""
    *running, training, momentum, eps = statistics_then_settings
    if training and x.dtype == torch.float32 and x.shape[1] == 1 < x.numel():
        raise Unservable("the plugin's mean is inexact")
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
    # Recompute the mean, since the float16 one's error would add up in the gradients.
    if mean is not None and mean.dtype == torch.float16:
        mean = rows.mean((0, 2))
    grads = natively("native_batch_norm_backward", grad, rows, *parameters, mean, rstd, training, eps, output_mask)
    wanted = zip(grads, (x.shape, x.shape[1:2], x.shape[1:2]), output_mask, strict=True)
    return tuple(each.view(shape) if is_wanted else None for each, shape, is_wanted in wanted)
