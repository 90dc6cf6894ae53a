"""Activation functions and their gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.rewrites.basics import (
    clamp_min,
    constant,
    flatten_around,
    one_minus,
    promote,
    upcast,
    where,
    with_size,
    wrap_dim,
)
from autoshim.rewrites.registry import rewrite

_sigmoid_backward = torch.ops.aten.sigmoid_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default


@rewrite("silu")
def silu(x: Tensor) -> Tensor:
    x = upcast(x)
    return x * x.sigmoid()


@rewrite("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    gate = x.sigmoid()
    return _sigmoid_backward(x, gate).add_(gate).mul_(grad)


@rewrite("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = upcast(x)
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@rewrite("elu_backward")
def elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    x = upcast(x)
    below = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return upcast(grad) * where(x <= 0, below * input_scale, scale)


def _tanh_of_softplus(x: Tensor) -> Tensor:
    """As a ratio of exponentials, which keeps its precision where the result is tiny."""
    e = where(x > 20, 20, x).exp()
    n = e * (e + 2)
    return n / (n + 2)


@rewrite("mish")
def mish(x: Tensor) -> Tensor:
    x = upcast(x)
    return x * _tanh_of_softplus(x)


@rewrite("mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    gate = _tanh_of_softplus(x)
    return upcast(grad) * (gate + _tanh_backward(x * x.sigmoid(), gate))


@rewrite("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    x = upcast(x)
    square = x * x
    if approximate == "tanh":
        beta, kappa = math.sqrt(2 / math.pi), 0.044715
        gate = (x * (square * (beta * kappa) + beta)).tanh()
        twice = gate + 1 + _tanh_backward(x * (square * (3 * beta * kappa) + beta), gate)
    else:
        twice = (x * math.sqrt(0.5)).erf() + 1 + x * (square * -0.5).exp() * math.sqrt(2 / math.pi)
    return upcast(grad) * twice * 0.5


@rewrite("_prelu_kernel")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * weight)


@rewrite("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    positive = x > 0
    return torch.where(positive, grad, grad * weight), where(positive, 0, grad * x)


@rewrite("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    x = upcast(x)
    buffer = x.abs().neg().exp()
    return where(x > 0, 0, x) - buffer.log1p(), buffer


@rewrite("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return upcast(grad) * upcast(x).neg().sigmoid()


@rewrite("glu")
def glu(x: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, x)
    value, gate = flatten_around(upcast(x), dim).chunk(2, 1)
    return (value * gate.sigmoid()).view(with_size(x.shape, dim, x.shape[dim] // 2))


@rewrite("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, x)
    value, gate = flatten_around(upcast(x), dim).chunk(2, 1)
    gate = gate.sigmoid()
    of_value = flatten_around(upcast(grad), dim) * gate
    return torch.cat([of_value, of_value * value * one_minus(gate)], 1).view(x.shape)


@rewrite("hardshrink")
def hardshrink(x: Tensor, lambd: float) -> Tensor:
    return shrink_backward(x, x, lambd)


@rewrite("softshrink")
def softshrink(x: Tensor, lambd: float) -> Tensor:
    x = upcast(x)
    return shrink_backward(x.sub(x.sign(), alpha=lambd), x, lambd)


@rewrite("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, lambd: float) -> Tensor:
    grad, x = promote(grad, x)
    return where(x.abs() <= lambd, 0, grad)


@rewrite("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    x = upcast(x)
    scaled = x * beta
    return torch.where(scaled > threshold, x, scaled.exp().log1p() / beta)


@rewrite("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = upcast(x) * beta
    return upcast(grad) * where(scaled > threshold, 1, scaled.sigmoid())


@rewrite("threshold")
def threshold(x: Tensor, threshold: float, value: float) -> Tensor:
    return where(x <= constant(threshold, x), value, x)


@rewrite("relu")
def relu(x: Tensor) -> Tensor:
    return clamp_min(x, 0)


@rewrite("native_dropout_backward")
def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    grad = upcast(grad)
    return grad * (where(mask, constant(scale, grad), 0) if mask.dtype == torch.bool else mask * scale)
