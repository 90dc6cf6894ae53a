"""Activation functions and their gradients."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import (
    clamp_max,
    clamp_min,
    constant,
    flatten_around,
    one_minus,
    promote,
    require_floating,
    upcast,
    where,
    wrap_dim,
)

_sigmoid_backward = torch.ops.aten.sigmoid_backward.default


@implements("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    gate = x.sigmoid()
    return _sigmoid_backward(x, gate).add_(gate).mul_(grad)


@implements("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = upcast(x)
    below = (x * input_scale).expm1().mul_(alpha * scale)
    return torch.where(x > 0, x * scale, below)


@implements("elu_backward")
def elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    x = upcast(x)
    below = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return upcast(grad) * where(x <= 0, below * input_scale, scale)


@implements("mish")
def mish(x: Tensor) -> Tensor:
    """tanh(softplus(x)) as a ratio of exponentials, which keeps its precision where the result is tiny."""
    x = upcast(x)
    e = clamp_max(x, 20).exp()
    n = e.mul_(e + 2)
    return n.div_(n + 2).mul_(x)


@implements("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    positive = x > 0
    return torch.where(positive, grad, grad * weight), where(positive, 0, grad * x)


@implements("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    x = upcast(x)
    buffer = x.abs().neg().exp()
    return buffer.log1p().neg_().add_(clamp_max(x, 0)), buffer


@implements("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return upcast(grad) * upcast(x).neg().sigmoid()


@implements("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, x)
    value, gate = flatten_around(upcast(x), dim).chunk(2, 1)
    gate = gate.sigmoid()
    of_value = flatten_around(upcast(grad), dim) * gate
    return torch.cat([of_value, of_value * one_minus(gate) * value], 1).view(x.shape)


@implements("hardshrink")
def hardshrink(x: Tensor, lambd: float) -> Tensor:
    return shrink_backward(x, x, lambd)


@implements("softshrink")
def softshrink(x: Tensor, lambd: float) -> Tensor:
    if _shrinks_nan_to_zero(x.dtype):
        x = where(x != x, 0, x)
    x = upcast(x)
    return shrink_backward(x - x.sign() * lambd, x, lambd)


@functools.cache
def _shrinks_nan_to_zero(dtype: torch.dtype) -> bool:
    """Whether the CPU's `softshrink` maps NaN to 0, which depends on the dtype and on the torch release."""
    return torch.ops.aten.softshrink(torch.tensor([torch.nan], dtype=dtype, device="cpu")).item() == 0


@implements("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, lambd: float) -> Tensor:
    grad, x = promote(grad, x)
    return where(x.abs() <= lambd, 0, grad)


@implements("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    require_floating(x)
    x = upcast(x)
    scaled = x if beta == 1 else x * beta
    curve = scaled.exp().log1p_()
    return torch.where(scaled > threshold, x, curve if beta == 1 else curve.div_(beta))


@implements("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = upcast(x) * beta
    return upcast(grad) * where(scaled > threshold, 1, scaled.sigmoid())


@implements("threshold")
def threshold(x: Tensor, threshold: float, value: float) -> Tensor:
    return where(x <= constant(threshold, x), value, x)


@implements("threshold_backward")
def threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return where(x <= constant(threshold, x), 0, grad)


@implements("relu")
def relu(x: Tensor) -> Tensor:
    return clamp_min(x, 0)


@implements("native_dropout_backward")
def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    require_floating(grad)
    grad = upcast(grad)
    return grad * (where(mask, constant(scale, grad), 0) if mask.dtype == torch.bool else mask * scale)


@implements("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, negative_slope: float, self_is_result: bool) -> Tensor:
    if self_is_result and negative_slope < 0:
        raise Unservable("the result does not tell the input's sign")
    return torch.where(x > constant(0, x), grad, grad * negative_slope)


@implements("hardsigmoid_backward")
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return where(x.abs() < constant(3, x), grad * (1 / 6), 0)


@implements("hardswish_backward")
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    grad, x = promote(grad, x)
    is_flat, is_linear = (x < -3, x > 3) if _has_a_slope_at_minus_three() else (x <= -3, x >= 3)
    return where(is_flat, 0, torch.where(is_linear, grad, (x / 3).add_(0.5).mul_(grad)))


@functools.cache
def _has_a_slope_at_minus_three() -> bool:
    """Whether the CPU's `hardswish` has a nonzero gradient at exactly -3, which depends on the torch release."""
    corner = torch.tensor([-3.0], dtype=torch.float32, device="cpu")
    return torch.ops.aten.hardswish_backward(corner, corner).item() != 0
