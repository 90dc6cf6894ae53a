"""Normalization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import flatten_around, upcast, where, wrap_dim


def moments(rows: Tensor, dims: list[int], keeps_infinity: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """The deviations from the mean as a new tensor, the mean, and the variance.

    The mean's own error is measured and removed, since a norm of equal values would divide it by `sqrt(eps)`. That is
    needless for 16-bit floats, where the CPU's norms have a larger error. An infinite mean becomes NaN, unless
    `keeps_infinity`.
    """
    widened = upcast(rows)
    mean = widened.mean(dims, keepdim=True)
    if widened is rows:
        error = (rows - mean).mean(dims, keepdim=True)
        mean += where(error.isnan(), 0, error) if keeps_infinity else error
    centred = rows - mean if widened is rows else widened.sub_(mean)
    length = torch.linalg.vector_norm(centred, 2, dims, keepdim=True)
    return centred, mean, length.mul_(length).mul_(mean.numel() / rows.numel())


def _centred(rows: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Like `moments`, with the inverse of the standard deviation in place of the variance."""
    centred, mean, variance = moments(rows, dims, keeps_infinity=False)  # Only batch norm's mean is kept.
    return centred, mean, variance.add_(eps).rsqrt_()


@implements("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    result, mean, rstd = _centred(x.reshape(batch, groups, channels // groups, area), [2, 3], eps)
    result *= rstd if weight is None else rstd * upcast(weight).reshape(groups, -1, 1)
    if bias is not None:
        result += upcast(bias).reshape(groups, -1, 1)
    return result.view(x.shape), mean.view(batch, groups), rstd.view(batch, groups)


@implements("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    """Group norm's gradients from two sums over each channel, which needs only six passes over the input."""
    shape = (batch, groups, channels // groups, area)
    grad, rstd = upcast(grad).reshape(shape), upcast(rstd).reshape(batch, groups, 1, 1)
    centred = upcast(x).reshape(shape) - upcast(mean).reshape(batch, groups, 1, 1)
    # The saved mean was rounded to 16 bits. Its error would add up over the image, so it is removed.
    if mean.itemsize < centred.itemsize:
        centred -= centred.mean((2, 3), keepdim=True)
    of_bias = grad.sum(3, keepdim=True)
    of_weight = (grad * centred).sum(3, keepdim=True) * rstd
    of_x = None
    if output_mask[0]:
        scale = rstd if weight is None else rstd * upcast(weight).reshape(groups, -1, 1)
        share = scale * (-1 / (shape[2] * area))
        shift, slope = (of_bias * share).sum(2, keepdim=True), (of_weight * share).sum(2, keepdim=True) * rstd
        of_x = centred.mul_(slope).add_(shift).add_(grad * scale).view(x.shape)
    return (
        of_x,
        of_weight.sum(0).view(channels) if output_mask[1] else None,
        of_bias.sum(0).view(channels) if output_mask[2] else None,
    )


@implements("_weight_norm_interface")
def weight_norm(direction: Tensor, magnitude: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    rows = flatten_around(upcast(direction), dim)
    norms = (rows * rows).sum((0, 2), keepdim=True).sqrt()
    return (rows * (upcast(magnitude).reshape(norms.shape) / norms)).view(direction.shape), norms.view(magnitude.shape)


@implements("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Tensor, direction: Tensor, magnitude: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    grad, norms = flatten_around(upcast(grad), dim), upcast(norms).reshape(1, -1, 1)
    unit = flatten_around(upcast(direction), dim) / norms
    of_magnitude = (grad * unit).sum((0, 2), keepdim=True)
    of_direction = (grad - unit * of_magnitude) * (upcast(magnitude).reshape(norms.shape) / norms)
    return of_direction.view(direction.shape).to(direction.dtype), of_magnitude.view(magnitude.shape).to(
        magnitude.dtype
    )


@implements("renorm")
def renorm(tensor: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    rows = flatten_around(upcast(tensor), wrap_dim(dim, tensor))
    norms = torch.linalg.vector_norm(rows, p, (0, 2), keepdim=True)
    return (rows * where(norms > maxnorm, (norms + 1e-7).reciprocal() * maxnorm, 1)).view(tensor.shape)


@implements("native_layer_norm")
def layer_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    result, mean, rstd = _centred(x.reshape(-1, math.prod(normalized_shape)), [1], eps)
    result *= rstd
    if weight is not None:
        result *= upcast(weight).reshape(-1)
    if bias is not None:
        result += upcast(bias).reshape(-1)
    shape = (*x.shape[: -len(normalized_shape)], *[1] * len(normalized_shape))
    return result.view(x.shape), mean.view(shape), rstd.view(shape)


@implements("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    width = math.prod(normalized_shape)
    grad, rstd = upcast(grad).reshape(-1, width), upcast(rstd).reshape(-1, 1)
    normal = upcast(x).reshape(-1, width) - upcast(mean).reshape(-1, 1)
    # The saved mean was rounded to 16 bits. Its error would add up in the gradients, so it is removed.
    if mean.itemsize < normal.itemsize:
        normal -= normal.mean(1, keepdim=True)
    normal *= rstd
    of_weight = (grad * normal).sum(0).view(normalized_shape) if output_mask[1] else None
    of_bias = grad.sum(0).view(normalized_shape) if output_mask[2] else None
    if not output_mask[0]:
        return None, of_weight, of_bias
    grad = grad if weight is None else grad * upcast(weight).reshape(width)
    normal *= (grad * normal).mean(1, keepdim=True)
    of_x = normal.add_(grad.mean(1, keepdim=True)).sub_(grad).mul_(-rstd)
    return of_x.view(x.shape), of_weight, of_bias


@implements("rms_norm")
def rms_norm(x: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    """`rms_norm` in float32. torch 2.4 squares in the input's dtype, so float16 overflows from 256 on."""
    count = len(normalized_shape)
    if not count or list(x.shape[-count:]) != normalized_shape or not x.is_floating_point():
        raise Unservable("the input does not suit the norm")
    if weight is not None and list(weight.shape) != normalized_shape:
        raise Unservable("the weight does not suit the norm")
    wide, eps = upcast(x), torch.finfo(x.dtype).eps if eps is None else eps
    normal = wide * ((wide * wide).mean(list(range(-count, 0)), keepdim=True) + eps).rsqrt()
    return normal if weight is None else normal * weight


@implements("native_batch_norm", when=lambda call: call.arguments["training"] and call.rank > 1)
def training_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias, running_mean, running_var, _, momentum, eps = rest
    result, mean, variance = moments(flatten_around(x, 1), [0, 2])
    rstd, count = (variance + eps).rsqrt_(), x.numel() // x.shape[1]
    result *= rstd if weight is None else rstd * upcast(weight).reshape(rstd.shape)
    if bias is not None:
        result += upcast(bias).reshape(rstd.shape)
    update_running_statistics((running_mean, running_var), mean.view(-1), variance.view(-1), count, momentum)
    return result.view(x.shape), mean.view(-1), rstd.view(-1)


def update_running_statistics(
    running: Sequence[Tensor | None], mean: Tensor, variance: Tensor, count: int, momentum: float
) -> None:
    """Move batch norm's running mean and variance towards those of a batch with `count` values in each channel."""
    shares = momentum, momentum * count / (count - 1) if count > 1 else math.nan
    for old, new, share in zip(running, (mean, variance), shares, strict=True):
        if old is not None and old.dtype == new.dtype:
            old.mul_(1 - momentum).add_(new * share)
        elif old is not None:
            old.copy_((old.to(new.dtype) * (1 - momentum)).add_(new * share))
