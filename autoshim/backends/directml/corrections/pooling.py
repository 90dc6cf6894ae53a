"""The plain max pool of most convolutional nets, which is worth the speed of the plugin's own kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim.backends.directml.corrections.ordering import sort_keys
from autoshim.dispatch.reroute import natively
from autoshim.ops.call import Call
from autoshim.policy.conditions import requires_grad
from autoshim.rewrites.basics import arange, constant, upcast
from autoshim.rewrites.registry import rewrite


def _suits_the_kernel(call: Call) -> bool:
    image, dilation, ceil_mode = (call.arguments[name] for name in ("self", "dilation", "ceil_mode"))
    return image.dim() == 4 and image.is_floating_point() and not ceil_mode and set(dilation) == {1}


def _within_the_plane(places: Tensor, image: Tensor) -> Tensor:
    """The kernel counts places from the start of the whole tensor. This needs no division, which may be inexact."""
    batch, channels, height, width = image.shape
    shifted = places + arange(batch * channels, places).view(batch, channels, 1, 1) * constant(-height * width, places)
    return torch.where(natively("lt.Tensor", shifted, constant(0, places)), places, shifted)


@rewrite(
    "max_pool2d_with_indices", when=lambda call: _suits_the_kernel(call) and requires_grad(call), backend="directml"
)
def max_pool_that_keeps_nan(image: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    places = _within_the_plane(natively("max_pool2d_with_indices", sort_keys(image), *settings)[1], image)
    return image.flatten(2).gather(2, places.flatten(2)).view(places.shape), places


@rewrite("max_pool2d_with_indices", when=_suits_the_kernel, backend="directml")
def max_pool(image: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The kernel returns the least float32 for minus infinity. Doubled, that alone overflows."""
    is_halved = image.dtype == torch.float32
    maxima, places = natively("max_pool2d_with_indices", image * 0.5 if is_halved else image, *settings)
    return maxima * 2 if is_halved else maxima, _within_the_plane(places, image)


@rewrite("max_pool2d_with_indices_backward", when=_suits_the_kernel, backend="directml")
def max_pool_backward(grad: Tensor, image: Tensor, *settings: Any) -> Tensor:
    """The kernel ignores the indices, and finds the maxima again."""
    return natively("max_pool2d_with_indices_backward", upcast(grad), sort_keys(image), *settings)


@rewrite("adaptive_avg_pool2d", when=requires_grad, backend="directml")
def adaptive_avg_pool(image: Tensor, output_size: list[int]) -> Tensor:
    """This form is served above autograd, which would differentiate each step of the general formula."""
    return torch.ops.aten._adaptive_avg_pool2d(image, output_size)
