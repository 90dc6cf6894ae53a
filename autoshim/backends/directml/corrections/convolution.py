"""float16 convolutions whose sums DirectML may split. No argument prevents that, as a factor does for a product."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from autoshim import ops
from autoshim.backends.directml.corrections.products import SPLITS, may_split
from autoshim.dispatch.implementations import implements
from autoshim.ops.call import Call
from autoshim.rewrites.basics import constant, per_axis
from autoshim.rewrites.taps import window_count


def _is_plain_float16(call: Call) -> bool:
    is_planar = call.arguments["input"].dim() == call.arguments["weight"].dim() == 4
    is_half = {each.dtype for each in call.inputs} == {torch.float16}
    return is_planar and is_half and not call.arguments["transposed"] and not call.has_empty_operand


def _output_size(image: Tensor, weight: Tensor, *geometry: list[int]) -> list[int]:
    axes = zip(image.shape[2:], weight.shape[2:], *(per_axis(each, 2) for each in geometry), strict=True)
    return [window_count(*axis) for axis in axes]


def _has_long_sums(call: Call) -> bool:
    """A 2-D float16 convolution, with sums that are long for the size of the result."""
    if not _is_plain_float16(call):
        return False
    image, weight, *geometry = (call.arguments[name] for name in ("input", "weight", "stride", "padding", "dilation"))
    pixels = len(image) * math.prod(_output_size(image, weight, *geometry))
    return may_split(math.prod(weight.shape[1:]), pixels * len(weight))


def _patches(image: Tensor, kernel: torch.Size, stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    """What each output pixel reads, as (image, channel and tap, pixel)."""
    if any(padding):
        image = pad(image, [padding[1], padding[1], padding[0], padding[0]])
    for dim, size, step, spacing in zip((2, 3), kernel, stride, dilation, strict=True):
        image = image.unfold(dim, (size - 1) * spacing + 1, step)
    windows = image[..., :: dilation[0], :: dilation[1]].permute(0, 1, 4, 5, 2, 3)
    return windows.reshape(len(image), -1, math.prod(windows.shape[4:]))


@implements("convolution_overrideable", when=_has_long_sums, backend="directml", reason=SPLITS)
def convolution(image: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Multiply the weight by the image's patches. If those would take much more memory, convolve in float32."""
    stride, padding, dilation = (per_axis(each, 2) for each in settings[:3])
    groups, sizes = settings[-1], _output_size(image, weight, stride, padding, dilation)
    copied = len(image) * math.prod(sizes) * math.prod(weight.shape[1:])
    if groups > 1 or copied > 4 * (weight.numel() + image.numel()):
        bias = bias if bias is None else bias.float()
        return conv2d(image.float(), weight.float(), bias, stride, padding, dilation, groups).half()
    addend = constant(0, image) if bias is None else bias.view(-1, 1)
    filters = weight.reshape(1, len(weight), -1).expand(len(image), -1, -1)
    result = torch.baddbmm(addend, filters, _patches(image, weight.shape[2:], stride, padding, dilation))
    return result.view(len(image), -1, *sizes)


def _has_long_gradients(call: Call) -> bool:
    """A 2-D float16 convolution, with sums that are long for the size of the image's or the weight's gradient."""
    if not _is_plain_float16(call):
        return False
    grad, image, weight, wanted = (call.arguments[name] for name in ("grad_output", "input", "weight", "output_mask"))
    of_image = may_split(weight.numel() // image.shape[1], image.numel())
    return (wanted[0] and of_image) or (wanted[1] and may_split(grad.numel() // len(weight), weight.numel()))


@implements("convolution_backward_overrideable", when=_has_long_gradients, backend="directml", reason=SPLITS)
def convolution_backward(grad: Tensor, image: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor | None, ...]:
    widened = (each.float() for each in (grad, image, weight))
    grads = ops.get("convolution_backward")(*widened, [len(weight)], *settings)
    return tuple(each.half() if is_wanted else None for each, is_wanted in zip(grads, settings[-1], strict=True))
