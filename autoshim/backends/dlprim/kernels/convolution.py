"""The weight gradient of a convolution with small filters and many pixels.

The backend divides that work by the filter's elements, which leaves most of a large GPU idle. This kernel also divides
the pixels. Each work-group computes a partial sum for one tile of the weight, and a reduction adds the partial sums.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels import depthwise
from autoshim.backends.dlprim.kernels.planning import kernel, require, require_float32
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.reductions import reducer
from autoshim.backends.dlprim.kernels.template import Operand, Position, compiled, example
from autoshim.rewrites.taps import window_count

_TILE = 64  # A tile is this many filters by this many taps. Each of 256 lanes sums 4 by 4 of them.
_FEWEST_PIXELS = 256  # The fewest pixels that one work-group sums.

# A tap is one element of a filter. The lanes stage 16 pixels at a time, each lane one pixel of 4 filters and 4 taps.
_BODY = """
    local float4 grads[16][17], inputs[16][17];
    const int near = lane % 16, far = lane / 16, area = rows_out * columns_out, stop = min((part + 1) * share, pixels);
    int plane[4], down[4], across[4];
    float4 sums[4];
    for (int r = 0; r < 4; r++) {
        const int tap = tile_of_taps * 64 + far + 16 * r;
        plane[r] = tap < taps ? tap / (int)(high * wide) * (int)(rows_in * columns_in) : -1;
        down[r] = tap / (int)wide % (int)high * (int)dilation0 - (int)padding0;
        across[r] = tap % (int)wide * (int)dilation1 - (int)padding1;
        sums[r] = 0;
    }
    for (int start = part * share; start < stop; start += 16) {
        const int pixel = start + near, image = pixel / area, place = pixel % area;
        const int top = place / (int)columns_out * (int)stride0, left = place % (int)columns_out * (int)stride1;
        for (int r = 0; r < 4; r++) {
            const int filter = tile_of_filters * 64 + far + 16 * r, h = top + down[r], w = left + across[r];
            const bool is_inside = plane[r] >= 0 && h >= 0 && h < (int)rows_in && w >= 0 && w < (int)columns_in;
            ((local float *)grads[near])[far + 16 * r] =
                pixel < stop && filter < (int)filters ? (&grad)[(image * (int)filters + filter) * area + place] : 0;
            ((local float *)inputs[near])[far + 16 * r] =
                pixel < stop && is_inside ? (&x)[image * (int)image_size + plane[r] + h * (int)columns_in + w] : 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        #pragma unroll
        for (int k = 0; k < 16; k++) {
            const float4 p = grads[k][far], q = inputs[k][near];
            sums[0] = fma((float4)p.s0, q, sums[0]), sums[1] = fma((float4)p.s1, q, sums[1]);
            sums[2] = fma((float4)p.s2, q, sums[2]), sums[3] = fma((float4)p.s3, q, sums[3]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int r = 0; r < 4; r++) {
        const int filter = tile_of_filters * 64 + 4 * far + r, tap = tile_of_taps * 64 + 4 * near;
        const float four[4] = {sums[r].s0, sums[r].s1, sums[r].s2, sums[r].s3};
        for (int k = 0; k < 4; k++)
            if (filter < filters && tap + k < taps) (&y)[filter * taps + tap + k] = four[k];
    }"""


@kernel("convolution_backward_overrideable")
def convolution_backward(
    queue: Queue,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Kernel:
    if groups > 1:
        settings = stride, padding, dilation, transposed, output_padding, groups
        return depthwise.backward(queue, grad, x, weight, settings, wanted)
    require_float32(grad, x, weight)
    require(wanted[1] and not transposed and groups == 1 and queue.group_size == 256)
    require(all(each.dim() == 4 and each.is_contiguous() and each.numel() < 2**30 for each in (grad, x, weight)))
    require(len(stride) == len(padding) == len(dilation) == 2 and min(*stride, *dilation) > 0 <= min(padding))
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [window_count(*axis) for axis in axes]
    require(grad.shape == (len(x), len(weight), *sizes) and x.shape[1] == weight.shape[1])

    filters, taps, pixels = len(weight), weight[0].numel(), len(x) * math.prod(sizes)
    tiles = -(-filters // _TILE), -(-taps // _TILE)
    is_winograd = (*weight.shape[2:], *stride, *padding, *dilation) == (3, 3, *[1] * 6)  # The backend is fast here.
    require(math.prod(tiles) <= queue.compute_units // (8 if is_winograd else 1) and pixels >= 2 * _FEWEST_PIXELS)
    share = max(pixels * math.prod(tiles) // (4 * queue.compute_units) // 16 * 16 + 16, _FEWEST_PIXELS)
    shares = example((-(-pixels // share), *weight.shape), torch.float32)

    constants = {"filters": filters, "taps": taps, "pixels": pixels, "share": share, "image_size": x[0].numel()}
    names = ["rows_in", "columns_in", "rows_out", "columns_out", "high", "wide"]
    names += [f"{name}{axis}" for name in ("stride", "padding", "dilation") for axis in (0, 1)]
    constants |= zip(names, (*x.shape[2:], *sizes, *weight.shape[2:], *stride, *padding, *dilation), strict=True)
    grid, start = (len(shares), *tiles, 1), example((), torch.float32)
    operands: dict[str, Operand] = {"y": shares[:, :1, :1, :1, 0], "grad": start, "x": start}
    operands |= {name: Position.on(dim, grid) for dim, name in enumerate(("part", "tile_of_filters", "tile_of_taps"))}
    launch = compiled(queue, _BODY, grid, operands, constants, [3], queue.group_size)
    new, add_up = queue.allocator(shares), reducer(queue, "x", {"x": shares}, [0], weight.shape)
    op, others = ops.get("convolution_backward_overrideable"), [wanted[0], False, wanted[2]]

    def run(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        of_x, _, of_bias = op(grad, x, *rest[:-1], others) if any(others) else (None,) * 3
        launch(partial := new(), grad, x)
        return of_x, add_up(partial), of_bias

    return run
