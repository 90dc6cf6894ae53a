"""Matrix products and attention. A product with few rows, as in generating a token, is computed without tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import merged_axes
from autoshim.backends.dlprim.kernels import tiles
from autoshim.backends.dlprim.kernels.planning import kernel, require, require_floats
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import TYPES, Number, Operand, Position, compiled, example
from autoshim.ops.call import broadcast_shape

_FEW_QUERIES = 16
_FEW_ROWS = 16
_BLOCK = 8  # How many rows of the smaller factor share one read of the larger factor.
_SMALL = 2**20  # Up to this many multiplications take less time than the call's own overhead.
_LONGEST = 2**16  # The longest inner dimension without tiles, since one work-group computes a whole sum.

# `p` is a row of the larger factor, and `q` the first of a block of rows of the other.
_PRODUCT = """
    const I first = block * {block}, last = MIN({block}, height - first) - 1;
    #define ROWS _Pragma("unroll") for (int r = 0; r < {block}; r++)
    #define ROW(step) ((first + MIN(r, last)) * (I)step)
    {kind} totals[{block}];
    ROWS totals[r] = 0;
    {in_fours} EACH {{ const {kind} factor = p; ROWS totals[r] += factor * AT(q, ROW(q_step)); }}
    ROWS {{
        {kind} total = totals[r];
        REDUCE({kind}, total, SUM);
        if (leads && r <= last) SET_AT(y, ROW(y_step), {finish});
    }}"""
_IN_FOURS = """
    if (IS_ALIGNED(p) && IS_ALIGNED(q))
        for (I j = 4 * lane; j < length; j += 4 * lanes) {
            const float4 factor = FOUR_AT(p, 0);
            ROWS totals[r] += dot(factor, FOUR_AT(q, ROW(q_step)));
        }
    else"""


def _product(
    queue: Queue, first: Tensor, second: Tensor, shape: Sequence[int], finish: str = "total", **others: Any
) -> Kernel:
    """Return a kernel `(first, second, *others)` for a product of this `shape`.

    The C expression `finish` gives each element from `total`, and may use `BIAS`.
    """
    require(first.dtype == second.dtype != torch.bool)
    require(first.shape[:-2] == second.shape[:-2] and first.shape[-1] == second.shape[-2])
    result, length = example((*first.shape[:-1], second.shape[-1]), first.dtype), first.shape[-1]
    is_small = result.numel() * length <= _SMALL
    if length > _LONGEST or not (min(result.shape[-2:]) <= _FEW_ROWS or is_small or not first.is_floating_point()):
        require(tiles.is_needed(queue, first, second))
        return tiles.product(queue, first, second, shape, finish, **others)
    laid = {"y": result}
    if (bias := others.get("bias")) is not None:
        require(broadcast_shape([bias, result]) == result.shape)
        laid["bias"] = bias.expand(result.shape)
    is_swapped = second.numel() < first.numel()
    large, rows = (first, second.mT) if is_swapped else (second.mT, first)
    laid = {name: each if is_swapped else each.mT for name, each in laid.items()}
    height = rows.shape[-2]
    block = min(1 << (height - 1).bit_length(), _BLOCK)
    grid = (*large.shape[:-1], -(-height // block), length)
    operands: dict[str, Operand] = {"p": large.unsqueeze(-2), "q": rows[..., :1, None, :], "y": None, **others}
    operands |= {name: each[..., :1, None] for name, each in laid.items()} | {"block": Position.on(-2, grid)}
    constants = {"height": height, "q_step": rows.stride(-2) * (height > 1)}
    constants |= {f"{name}_step": each.stride(-1) for name, each in laid.items()}
    in_fours = first.is_floating_point() and large.stride(-1) == rows.stride(-1) == 1
    in_fours = in_fours and length % 4 == constants["q_step"] % 4 == 0
    finish = finish.replace("BIAS", "AT(bias, ROW(bias_step))")
    body = _PRODUCT.format(block=block, kind=TYPES[first.dtype], in_fours=_IN_FOURS * in_fours, finish=finish)
    lanes = queue.lanes(max(min(length // 4, 32), length // (32 * block))) if in_fours else None
    launch = compiled(queue, body, grid, operands, constants, [len(grid) - 1], lanes, writes=["y"])
    new = queue.allocator(example(shape, first.dtype))

    def run(first: Tensor, second: Tensor, *others: Any) -> Tensor:
        if is_swapped:
            first, second = second, first
        launch(second, first, result := new(), *others)
        return result

    return run


@kernel("mm")
def mm(queue: Queue, first: Tensor, second: Tensor) -> Kernel:
    require(first.dim() == second.dim() == 2)
    return _product(queue, first, second, (len(first), second.shape[1]))


@kernel("bmm")
def bmm(queue: Queue, first: Tensor, second: Tensor) -> Kernel:
    require(first.dim() == second.dim() == 3)
    return _product(queue, first, second, (*first.shape[:2], second.shape[2]))


@kernel("addmm")
def addmm(queue: Queue, bias: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Kernel:
    require_floats(first, bias)
    require(first.dim() == second.dim() == 2 and complex not in (type(beta), type(alpha)))
    finish = "(alpha == 0 ? 0 : alpha * total) + (beta == 0 ? 0 : beta * BIAS)"  # A factor of 0 leaves out a NaN too.
    number, shape = Number(torch.float32), (len(first), second.shape[1])
    run = _product(queue, first, second, shape, finish, bias=bias, beta=number, alpha=number)
    return lambda bias, first, second, beta, alpha: run(first, second, bias, beta, alpha)


@kernel("linear")
def linear(queue: Queue, x: Tensor, weight: Tensor, bias: Any) -> Kernel:
    """Plan `linear` directly. PyTorch's composite adds a hook and three views, which cost as much as the launch."""
    require_floats(x, weight, bias)
    require(x.dim() and weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]))
    axes = merged_axes(zip(x.shape[:-1], x.stride(), strict=False))
    require(len(axes) <= 1)
    height, step = axes[0] if axes else (1, 0)
    rows, shape = example((height, x.shape[-1]), x.dtype, (step, x.stride(-1))), (*x.shape[:-1], len(weight))
    return _product(queue, rows, weight.T, shape, "total" if bias is None else "total + BIAS", bias=bias)


@kernel("scaled_dot_product_attention")
def attention(
    queue: Queue,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool = False,
) -> Kernel:
    """Attention for a few queries, in two launches. Heads that several queries share are not copied."""
    require_floats(query, key, value)
    require(query.dim() == key.dim() == value.dim() == 4 and not dropout)
    (batch, heads, count, width), (_, shared, length, _) = query.shape, key.shape
    require(count <= _FEW_QUERIES and key.shape[::3] == (batch, width) and key.shape[:3] == value.shape[:3])
    require(heads == shared or (shares_heads and heads % shared == 0))
    scores = example((batch, heads, count, length), torch.float32)
    result = example((batch, heads, count, value.shape[3]), query.dtype)
    if mask is not None:
        require(not is_causal and mask.dtype in (torch.bool, torch.float32, query.dtype) and 2 <= mask.dim() <= 4)
        require(broadcast_shape([mask, scores]) == scores.shape)

    def by_group(tensor: Tensor, gap: int) -> Tensor:
        """View as (batch, key head, query head within it, query, ...), with a new axis of size 1 at `gap`."""
        return tensor.unflatten(1, (shared, -1)).unsqueeze(gap)

    if mask is None:
        finish = "ahead > 0 ? -INFINITY : total" if is_causal else "total"
    else:
        finish = "total + (mask ? 0 : -INFINITY)" if mask.dtype == torch.bool else "total + mask"
    body = f"float total = 0; EACH total += k * q; REDUCE(float, total, SUM); total *= scale; if (leads) y = {finish};"
    operands: dict[str, Operand] = {"k": key[:, :, None, None], "q": by_group(query, -2), "y": by_group(scores, -1)}
    operands["mask"] = None if mask is None else by_group(mask.expand(scores.shape), -1)
    operands |= {"ahead": Position([-1, 1, 0])} if is_causal else {}
    grid, factor = (batch, shared, heads // shared, count), width**-0.5 if scale is None else float(scale)
    score = compiled(queue, body, (*grid, length, width), operands, {"scale": factor}, [5], writes=["y"])

    body = """
        float top = -INFINITY, weights = 0, total = 0;
        EACH top = MAX(top, score);
        REDUCE(float, top, MAX);
        EACH { const float weight = exp(score - top); weights += weight, total += weight * v; }
        REDUCE(float, weights, SUM);
        REDUCE(float, total, SUM);
        if (leads) SET(y, top == -INFINITY ? 0 : total / weights);"""
    operands = {"v": value.mT[:, :, None, None], "score": by_group(scores, -2), "y": by_group(result, -1)}
    lanes = queue.lanes(min(length // 4, 32))
    mix = compiled(queue, body, (*grid, value.shape[3], length), operands, along=[5], lanes=lanes, writes=["y"])
    new_scores, new = queue.allocator(scores), queue.allocator(result)

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Any, *_: Any) -> Tensor:
        score(key, query, scores := new_scores(), mask)
        mix(value, scores, result := new())
        return result

    return run
