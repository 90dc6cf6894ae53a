"""Large products, in tiles of local memory.

The backend's product is for float32 alone, and gives each work-group a large tile, so a small result leaves most of a
large GPU idle. This kernel also splits the inner dimension, and a reduction adds the partial sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import span
from autoshim.backends.dlprim.kernels.planning import require
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import NARROW, Operand, Position, compiled, example
from autoshim.ops.call import broadcast_shape

_BACKENDS_TILE = 128
_NVIDIA = 0x10DE
# On NVIDIA, this kernel is used up to this many tiles per compute unit. On an H200 the backend's product is slow on
# thin factors.
_TURNS_ON_NVIDIA = 10
_SHORTEST_SHARE = 256
_BIAS = "AT(bias, at_row * bias_row + at_column * bias_column)"

# Each of 16 by 16 lanes sums FOURS by FOURS blocks of 4 by 4. Both factors are staged DEPTH places at a time, and
# neighbouring lanes load along whichever axis is contiguous.
_BODY = """
    #define FOURS {fours}
    #define TILE (64 * FOURS)
    #define DEPTH 16
    #define UNROLLED(n, count) _Pragma("unroll") for (int n = 0; n < count; n++)
    #define PLACE(is_along_k, n) (is_along_k ? lane % DEPTH : (lane + 256 * n) / TILE)
    #define LINE(is_along_k, n) (is_along_k ? (lane + 256 * n) / DEPTH : lane % TILE)
    #define FETCH(from, values, is_along_k, corner, lines, line_step, k_step) UNROLLED(n, 4 * FOURS) {{ \\
        const int k = start + PLACE(is_along_k, n), line = corner + LINE(is_along_k, n); \\
        values[n] = k < stop && line < lines ? from##_load(from##_ + line * (int)line_step + k * (int)k_step) : 0; \\
    }}
    #define FETCH_BOTH FETCH(p, next_p, {p_along_k}, top, (int)height, p_line, p_k) \\
        FETCH(q, next_q, {q_along_k}, left, (int)width, q_line, q_k)
    local float4 ps[DEPTH][TILE / 4 + 1], qs[DEPTH][TILE / 4 + 1];
    const int near = lane % 16, far = lane / 16, top = down * TILE, left = across * TILE;
    const int stop = min((int)((part + 1) * share), (int)depth);
    float4 sums[4 * FOURS][FOURS];
    float next_p[4 * FOURS], next_q[4 * FOURS];
    UNROLLED(r, 4 * FOURS) UNROLLED(c, FOURS) sums[r][c] = 0;
    int start = part * share;
    FETCH_BOTH
    while (start < stop) {{
        UNROLLED(n, 4 * FOURS) {{
            ((local float *)ps[PLACE({p_along_k}, n)])[LINE({p_along_k}, n)] = next_p[n];
            ((local float *)qs[PLACE({q_along_k}, n)])[LINE({q_along_k}, n)] = next_q[n];
        }}
        barrier(CLK_LOCAL_MEM_FENCE);
        start += DEPTH;
        FETCH_BOTH
        UNROLLED(k, DEPTH) UNROLLED(r, FOURS) UNROLLED(c, FOURS) {{
            const float4 u = ps[k][far + 16 * r], v = qs[k][near + 16 * c];
            sums[4 * r][c] = fma((float4)u.s0, v, sums[4 * r][c]);
            sums[4 * r + 1][c] = fma((float4)u.s1, v, sums[4 * r + 1][c]);
            sums[4 * r + 2][c] = fma((float4)u.s2, v, sums[4 * r + 2][c]);
            sums[4 * r + 3][c] = fma((float4)u.s3, v, sums[4 * r + 3][c]);
        }}
        barrier(CLK_LOCAL_MEM_FENCE);
    }}
    UNROLLED(r, 4 * FOURS) UNROLLED(c, FOURS) {{
        const float four[4] = {{sums[r][c].s0, sums[r][c].s1, sums[r][c].s2, sums[r][c].s3}};
        UNROLLED(n, 4) {{
            const int at_row = top + 64 * (r / 4) + 4 * far + r % 4, at_column = left + 64 * c + 4 * near + n;
            const float total = four[n];
            if (at_row < height && at_column < width) SET_AT(y, at_row * (int)width + at_column, {finish});
        }}
    }}"""


def is_needed(queue: Queue, first: Tensor, second: Tensor) -> bool:
    """Whether the backend's own product cannot take the factors, or would not fill the device."""
    turns = _TURNS_ON_NVIDIA if queue.commands.device.vendor_id == _NVIDIA else 1
    return first.dtype in NARROW or _tiles(first, second, _BACKENDS_TILE) < turns * queue.compute_units


def _tiles(first: Tensor, second: Tensor, size: int) -> int:
    return math.prod(first.shape[:-2]) * -(-first.shape[-2] // size) * -(-second.shape[-1] // size)


def product(queue: Queue, first: Tensor, second: Tensor, shape: Sequence[int], finish: str, **others: Any) -> Kernel:
    """Return a kernel `(first, second, *others)` for a product of this `shape`.

    The C expression `finish` gives each element from `total`, and may use `BIAS`.
    """
    result, depth = example((*first.shape[:-1], second.shape[-1]), first.dtype), first.shape[-1]
    require(queue.group_size == 256 and first.is_floating_point())
    require(all(span(each.shape[-2:], each.stride()[-2:]) < 2**30 for each in (first, second, result)))
    height, width = result.shape[-2:]
    is_large = min(height, width) >= 256 and _tiles(first, second, 128) * depth >= queue.compute_units * 512
    size = 128 if is_large and queue.commands.device.local_mem_size >= 2**15 else 64
    wanted = queue.compute_units * (2 if size == 128 else 4) // _tiles(first, second, size)
    share = max(-(-depth // max(wanted, 1) // 16) * 16, _SHORTEST_SHARE)
    parts = -(-depth // share)

    grid = (parts, *result.shape[:-2], -(-height // size), -(-width // size), 1)
    shares = example((parts, *result.shape), torch.float32 if parts > 1 else result.dtype)
    operands: dict[str, Operand] = {"layout": Position(example(grid, torch.bool).stride())}
    operands |= {name: each[..., :1, :1, None] for name, each in (("p", first), ("q", second), ("y", shares))}
    operands |= {name: Position.on(dim, grid) for name, dim in (("part", 0), ("down", -3), ("across", -2))}
    constants = {"height": height, "width": width, "depth": depth, "share": share}
    constants |= zip(("p_line", "p_k", "q_k", "q_line"), first.stride()[-2:] + second.stride()[-2:], strict=True)
    bias = others.get("bias")
    if bias is not None:
        require(broadcast_shape([bias, result]) == result.shape)
        bias = bias.expand(result.shape)
        constants |= zip(("bias_row", "bias_column"), bias.stride()[-2:], strict=True)
    if parts == 1:
        operands |= others | ({} if bias is None else {"bias": bias[..., :1, :1, None]})
    body = _BODY.format(
        fours=size // 64,
        p_along_k=int(first.stride(-1) == 1),
        q_along_k=int(second.stride(-2) == 1),
        finish="total" if parts > 1 else finish.replace("BIAS", _BIAS),
    )
    launch = compiled(queue, body, grid, operands, constants, [len(grid) - 1], queue.group_size)
    new = queue.allocator(example(shape, result.dtype))
    if parts == 1:

        def whole(first: Tensor, second: Tensor, *others: Any) -> Tensor:
            launch(first, second, result := new(), *others)
            return result

        return whole

    body = "float total = 0; for (int k = 0; k < parts; k++) total += AT(x, k * part_step);"
    body += f"SET(y, {finish.replace('BIAS', 'bias')});"
    operands = {"y": result, "x": shares[0], **others}
    add_up = compiled(queue, body, result.shape, operands, {"parts": parts, "part_step": result.numel()})
    new_shares = queue.allocator(shares)

    def in_shares(first: Tensor, second: Tensor, *others: Any) -> Tensor:
        launch(first, second, partial := new_shares())
        add_up(result := new(), partial, *others)
        return result

    return in_shares
