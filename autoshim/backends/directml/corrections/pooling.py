"""The common 2-D max pool, corrected around the plugin's own kernel, which is faster than the general formula."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim.backends.directml.corrections.ordering import keys_below_nan
from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.ops.call import Call, needs_grad
from autoshim.rewrites.basics import upcast
from autoshim.rewrites.tables import table
from autoshim.rewrites.taps import cpu_arange


def _suits_the_kernel(call: Call) -> bool:
    image, dilation, ceil_mode = (call.arguments[name] for name in ("self", "dilation", "ceil_mode"))
    return image.dim() == 4 and image.is_floating_point() and not ceil_mode and set(dilation) == {1}


def _keys(image: Tensor) -> Tensor:
    """Keys in which the plugin's kernel finds PyTorch's maxima. The kernel ignores NaN and minus infinity.

    The product moves each float32 one step towards zero, which frees the largest finite values to stand for infinities.
    """
    return keys_below_nan(image * (1 - 2**-24) if image.dtype == torch.float32 else upcast(image))


def _plane_offsets(batch: int, channels: int, area: int) -> Tensor:
    return cpu_arange(batch * channels).view(batch, channels, 1, 1) * -area


@implements("max_pool2d_with_indices", when=_suits_the_kernel, backend="directml")
def max_pool(image: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    places = natively("max_pool2d_with_indices", _keys(image), *settings)[1]
    if not places.is_cpu:  # The plugin's indices are relative to the whole tensor, and PyTorch's to each plane.
        places = places + table(places, _plane_offsets, *image.shape[:2], image.shape[2:].numel())
    return image.flatten(2).gather(2, places.flatten(2)).view(places.shape), places


@implements("max_pool2d_with_indices_backward", when=_suits_the_kernel, backend="directml")
def max_pool_backward(grad: Tensor, image: Tensor, *settings: Any) -> Tensor:
    """Pass the keys to the plugin's kernel, since it ignores the indices and finds the maxima again."""
    return natively("max_pool2d_with_indices_backward", upcast(grad), _keys(image), *settings)


@implements("adaptive_avg_pool2d", when=lambda call: needs_grad(call.inputs), backend="directml")
def adaptive_avg_pool(image: Tensor, output_size: list[int]) -> Tensor:
    """Redirect to `_adaptive_avg_pool2d`, so that autograd records one op and not each step of the formula."""
    return torch.ops.aten._adaptive_avg_pool2d(image, output_size)
