"""3-D and transposed convolutions, built from the 2-D convolution and its backward, which every backend has."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import conv2d, pad

from autoshim import ops
from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import chunks, constant, joined, padded, upcast
from autoshim.rewrites.taps import Taps, unrolled, window_count


class _Plain(NamedTuple):
    """A convolution that is not transposed.

    A 3-D one runs in 2-D, with the kernel's depth folded into the channels and the image's depth into the batch.
    """

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def output_size(self, image: Tensor, weight: Tensor) -> list[int]:
        return [window_count(*axis) for axis in zip(image.shape[2:], weight.shape[2:], *self[:3], strict=True)]

    def forward(self, image: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if image.dim() == 4:
            return conv2d(image, weight, bias, *self)
        slabs = []
        for _, inputs, depth in self._slabs(image, weight):
            planes = self._planar.forward(_stacked(image[:, :, inputs], depth, weight), weight.flatten(1, 2), bias)
            slabs.append(planes.unflatten(0, (len(image), -1)).transpose(1, 2))
        return joined(slabs, 2).contiguous()

    def backward(self, grad: Tensor, image: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor | None]:
        """The gradients of the image and the weight."""
        if not any(wanted):
            return [None, None]
        if image.dim() == 4:
            geometry = (*self[:3], False, [0, 0], self.groups)
            grads = ops.get("convolution_backward")(grad.contiguous(), image, weight, None, *geometry, [*wanted, False])
            return [each if want else None for each, want in zip(grads, wanted, strict=False)]
        parts: list[tuple[int, Tensor]] = []
        of_weight = None
        for outputs, inputs, depth in self._slabs(image, weight):
            planes, slab = grad[:, :, outputs].transpose(1, 2).flatten(0, 1), image[:, :, inputs]
            of_stack, share = self._planar.backward(planes, _stacked(slab, depth, weight), weight.flatten(1, 2), wanted)
            if of_stack is not None:
                taps = of_stack.reshape(len(image), -1, image.shape[1], of_stack[0].numel() // image.shape[1])
                taps = taps.transpose(1, 2).reshape(*image.shape[:2], -1, math.prod(image.shape[3:]))
                _overlap_add(parts, inputs.start, depth.transposed.apply(taps, 2, image.dtype).view(slab.shape))
            if share is not None:
                of_weight = upcast(share) if of_weight is None else of_weight + upcast(share)
        of_image = _laid_out(parts, image.shape[2]) if parts else None
        return [of_image, None if of_weight is None else of_weight.reshape(weight.shape).to(weight.dtype)]

    @property
    def _planar(self) -> _Plain:
        return _Plain(self.stride[1:], self.padding[1:], self.dilation[1:], self.groups)

    def _slabs(self, image: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice, Taps]]:
        """Split the output along its depth.

        Yields each output slice, the input slice that it reads, and the depth taps within that input slice.
        """
        size, kernel, (stride, padding, dilation) = image.shape[2], weight.shape[2], (each[0] for each in self[:3])
        sizes = self.output_size(image, weight)
        held = image.nbytes + len(image) * len(weight) * math.prod(sizes) * image.itemsize
        for outputs in chunks(sizes[0], 3 * image.nbytes * kernel * sizes[0] // size, 2 * held):
            first, count = outputs.start * stride - padding, outputs.stop - outputs.start
            start = min(max(first, 0), size - 1)
            stop = min(max(first + (count - 1) * stride + (kernel - 1) * dilation + 1, start + 1), size)
            yield outputs, slice(start, stop), unrolled(stop - start, kernel, stride, start - first, dilation, count)


def _stacked(image: Tensor, depth: Taps, weight: Tensor) -> Tensor:
    batch, channels, _, height, width = image.shape
    taps = depth.apply(image, 2).view(batch, channels, -1, weight.shape[2] * height * width)
    return taps.transpose(1, 2).reshape(-1, channels * weight.shape[2], height, width)


def _overlap_add(parts: list[tuple[int, Tensor]], start: int, planes: Tensor) -> None:
    """Append `(start, planes)` to `parts`, after adding in the planes of the last part that overlap them.

    The overlap is cut from the last part, so the parts stay disjoint. Accumulating into slices of one tensor would cost
    DirectML a second copy of that tensor.
    """
    if parts and (kept := start - parts[-1][0]) < parts[-1][1].shape[2]:
        first, last = parts.pop()
        planes = planes + padded(last[:, :, kept:], 2, 0, planes.shape[2] + kept - last.shape[2])
        if kept:
            parts.append((first, last[:, :, :kept].clone()))
    parts.append((start, planes))


def _laid_out(parts: list[tuple[int, Tensor]], depth: int) -> Tensor:
    """Concatenate the parts along the depth axis, with zeros in the gaps."""
    ends = [start for start, _ in parts[1:]] + [depth]
    pieces = [padded(part, 2, 0, end - start - part.shape[2]) for (start, part), end in zip(parts, ends, strict=True)]
    return joined(pieces, 2).contiguous()


def _plain(image: Tensor, transposed: bool, *geometry: list[int], groups: int) -> _Plain:
    if image.dim() != 5 and not (transposed and image.dim() == 4):
        raise Unservable("a plain 2-D convolution is what the others are made of")
    stride, padding, dilation = geometry
    return _Plain(stride, padding, dilation, groups)


def _fitted(tensor: Tensor, sizes: list[int]) -> Tensor:
    """Pad or crop the last axes to `sizes`. A large `output_padding` can add windows, which get zeros."""
    widths = [width for size, have in zip(sizes[::-1], tensor.shape[::-1], strict=False) for width in (0, size - have)]
    return pad(tensor, widths) if any(widths) else tensor


@implements("convolution_overrideable")
def convolution(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    if image.dim() == 4 and not transposed and any(padding):
        bordered = pad(image, [padding[1], padding[1], padding[0], padding[0]])
        return conv2d(bordered, weight, bias, stride, 0, dilation, groups)
    plain = _plain(image, transposed, stride, padding, dilation, groups=groups)
    if not transposed:
        return plain.forward(image, weight, bias)
    # A transposed convolution is the gradient of a plain one with respect to its input.
    axes = list(zip(image.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding, strict=True))
    sizes = [(size - 1) * s - 2 * p + d * (kernel - 1) + extra + 1 for size, kernel, s, p, d, extra in axes]
    if min(sizes) < 1 or any(extra >= max(s, d) for _, _, s, _, d, extra in axes):
        raise Unservable("the padding does not fit")
    blank = constant(0, image).expand(len(image), weight.shape[1] * groups, *sizes)  # Only its shape is read.
    result, _ = plain.backward(_fitted(image, plain.output_size(blank, weight)), blank, weight, [True, False])
    assert result is not None
    return result if bias is None else result.add_(bias.view(-1, *[1] * len(sizes)))


@implements("convolution_backward_overrideable")
def convolution_backward(
    grad: Tensor,
    image: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    plain = _plain(image, transposed, stride, padding, dilation, groups=groups)
    if transposed:
        of_image = _fitted(plain.forward(grad, weight), list(image.shape[2:])) if output_mask[0] else None
        fitted = _fitted(image, plain.output_size(grad, weight))
        _, of_weight = plain.backward(fitted, grad.contiguous(), weight, [False, output_mask[1]])
    else:
        of_image, of_weight = plain.backward(grad, image, weight, output_mask[:2])
    of_bias = upcast(grad).flatten(2).sum((0, 2)).to(grad.dtype) if output_mask[2] else None
    return of_image, of_weight, of_bias
