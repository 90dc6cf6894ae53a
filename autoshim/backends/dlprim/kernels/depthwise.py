"""Depthwise convolutions at any strides. The backend's kernels need a contiguous copy of a channels-last image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import cloner, dense, mapping
from autoshim.backends.dlprim.kernels.planning import kernel, require, require_floats
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.reductions import lanes_and_parts, reducer
from autoshim.backends.dlprim.kernels.template import Operand, Position, compiled, example
from autoshim.rewrites.taps import window_count

_MOST_TAPS = 121

# `h` and `w` are a tap's place in `x`, which may be outside of it.
_WINDOW = """
    float total = {start};
    _Pragma("unroll") for (int u = 0; u < {high}; u++) {{
        const int h = {row};
        _Pragma("unroll") for (int v = 0; v < {wide}; v++) {{
            const int w = {column};
            const float tap = AT(taps, (u * {wide} + v) * (I)tap_step);
            if ((uint)h < (uint)x_rows && (uint)w < (uint)x_columns)
                total = fma(AT(x, h * (I)row_step + w * (I)column_step), tap, total);
        }}
    }}
    SET(y, total);"""

# The lanes share the pixels of one channel, and each sums one row of the filter.
_FILTER = """
    float sums[{wide}];
    #define TAPS _Pragma("unroll") for (int v = 0; v < {wide}; v++)
    TAPS sums[v] = 0;
    EACH_OF_PART {{
        const int h = {row};
        if ((uint)h >= (uint)x_rows) continue;
        const float factor = grad;
        TAPS {{
            const int w = {column};
            if ((uint)w < (uint)x_columns) sums[v] = fma(AT(x, h * (I)row_step + w * (I)column_step), factor, sums[v]);
        }}
    }}
    TAPS {{ float total = sums[v]; REDUCE(float, total, SUM); if (leads) (&y)[v] = total; }}"""


class Geometry:
    """The settings of a depthwise convolution. Stride, padding and dilation each have two values."""

    def __init__(self, x: Tensor, weight: Tensor, *settings: Any) -> None:
        self.stride, self.padding, self.dilation, transposed, _, groups = settings
        require_floats(x, weight)
        require(x.dim() == weight.dim() == 4 and not transposed and weight.shape[:2] == (groups, 1))
        require(x.shape[1] == groups > 1 and weight[0].numel() <= _MOST_TAPS and max(x.shape) < 2**24)
        require(len(self.stride) == len(self.padding) == len(self.dilation) == 2)
        require(min(*self.stride, *self.dilation) > 0 <= min(self.padding))
        self.high, self.wide = weight.shape[2:]
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        self.shape = (*x.shape[:2], *(window_count(*axis) for axis in axes))
        require(min(self.shape) > 0)

    def places(self, is_backward: bool = False) -> dict[str, Any]:
        """The C expressions for a tap's row and column. In backward they index the output's gradient, or give -1."""
        found: dict[str, Any] = {"high": self.high, "wide": self.wide}
        axes = zip(("row", "column"), ("down", "across"), "uv", self.stride, self.padding, self.dilation, strict=True)
        for field, pixel, tap, stride, padding, dilation in axes:
            found[field] = f"{pixel} * {stride} - {padding} + {tap} * {dilation}"
            if is_backward:
                shifted = f"({pixel} + {padding} - {tap} * {dilation})"
                found[field] = f"{shifted} % {stride} ? -1 : {shifted} / {stride}"
        return found


def _like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As on the CPU, a channels-last image gives a channels-last result."""
    is_last = not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
    return dense(shape, x.dtype, (3, 0, 2, 1)) if is_last else example(shape, x.dtype)


def _image(x: Tensor) -> dict[str, int]:
    return dict(zip(("x_rows", "x_columns", "row_step", "column_step"), x.shape[2:] + x.stride()[2:], strict=True))


def _windows(queue: Queue, result: Tensor, x: Tensor, weight: Tensor, bias: Any, places: dict[str, Any]) -> Kernel:
    """Return a kernel `(image, weight, bias)` for the window sums. It first copies the weight to channels-last."""
    taps = dense(weight.shape, weight.dtype, (0, 3, 2, 1))
    operands: dict[str, Operand] = {"x": x[:, :, :1, :1], "taps": taps[:, 0, :1, :1]}
    operands |= {"bias": None if bias is None else bias[:, None, None]}
    operands |= {"down": Position([1, 0]), "across": Position([1])}
    body = _WINDOW.format(start="0" if bias is None else "bias", **places)
    run = mapping(queue, body, result, operands, constants=_image(x) | {"tap_step": len(weight)})
    transpose = cloner(queue, taps, weight)
    return lambda x, weight, bias=None, *_: run(x, transpose(weight), bias)


@kernel("convolution_overrideable")
def forward(queue: Queue, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Kernel:
    geometry = Geometry(x, weight, *settings)
    require(bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype))
    return _windows(queue, _like(x, geometry.shape), x, weight, bias, geometry.places())


def backward(queue: Queue, grad: Tensor, x: Tensor, weight: Tensor, settings: Any, wanted: list[bool]) -> Kernel:
    geometry = Geometry(x, weight, *settings)
    require(grad.shape == geometry.shape and grad.dtype == x.dtype)
    steps: Any = (
        wanted[0] and _windows(queue, _like(x, x.shape), grad, weight, None, geometry.places(is_backward=True)),
        wanted[1] and _of_the_filters(queue, grad, x, weight, geometry),
        wanted[2] and reducer(queue, "x", {"x": grad}, [0, 2, 3], weight.shape[:1], dtype=x.dtype),
    )

    def run(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        given = (grad, weight), (grad, x), (grad,)
        return tuple(step(*values) if step else None for step, values in zip(steps, given, strict=True))

    return run


def _of_the_filters(queue: Queue, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Kernel:
    rows = grad.expand(geometry.high, *grad.shape)
    lanes, parts = lanes_and_parts(queue, rows, [1, 3, 4])
    whole, shares = (parts, *rows.shape), example((parts, *weight.shape), torch.float32)
    operands: dict[str, Operand] = {"layout": Position((grad.numel() * 2, grad.numel(), *grad.stride()))}
    operands |= {"grad": grad, "x": x[:, :, :1, :1], "y": shares[..., :1, None].permute(0, 3, 2, 1, 4, 5)}
    operands |= {name: Position.on(dim, whole) for name, dim in (("part", 0), ("u", 1), ("down", 4), ("across", 5))}
    body = _FILTER.format(**geometry.places())
    launch = compiled(queue, body, whole, operands, _image(x) | {"parts": parts}, [2, 4, 5], lanes)
    new, add_up = queue.allocator(shares), reducer(queue, "x", {"x": shares}, [0], weight.shape, dtype=weight.dtype)

    def run(grad: Tensor, x: Tensor) -> Tensor:
        launch(grad, x, partial := new())
        return add_up(partial)

    return run
