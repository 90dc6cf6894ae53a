"""Products and attention for which the backend's tiles are mostly empty, as when a model generates one token."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.planning import kernel, require, require_float32
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import TYPES, Number, Operand, Position, compiled, example
from autoshim.ops.call import broadcast_shape

_FEW_ROWS = 4
_SMALL = 2**20  # Multiplications that take less time than the call itself.
_LONGEST = 2**16  # One work-group takes a whole sum.


def _product(queue: Queue, rank: int, first: Tensor, second: Tensor, finish: str = "total", **others: Any) -> Kernel:
    require(first.dim() == second.dim() == rank and first.dtype == second.dtype != torch.bool)
    require(first.shape[:-2] == second.shape[:-2] and first.shape[-1] == second.shape[-2] <= _LONGEST)
    result, kind = example((*first.shape[:-1], second.shape[-1]), first.dtype), TYPES[first.dtype]
    shape = (*result.shape, first.shape[-1])
    require(min(result.shape[-2:]) <= _FEW_ROWS or math.prod(shape) <= _SMALL or not first.is_floating_point())
    body = f"{kind} total = 0; EACH total += p * q; REDUCE({kind}, total, SUM); if (leads) y = {finish};"
    factors = first.unsqueeze(-2), second.mT.unsqueeze(-3)
    order = -1 if second.numel() >= first.numel() else 1  # The larger is the one to read in the order of its memory.
    operands = dict(zip("pq", factors[::order], strict=True)) | {"y": result.unsqueeze(-1)} | others
    new, launch = queue.allocator(result), compiled(queue, body, shape, operands, along=[rank])

    def run(first: Tensor, second: Tensor, *others: Any) -> Tensor:
        launch(*(first, second)[::order], result := new(), *others)
        return result

    return run


@kernel("mm")
def mm(queue: Queue, first: Tensor, second: Tensor) -> Kernel:
    return _product(queue, 2, first, second)


@kernel("bmm")
def bmm(queue: Queue, first: Tensor, second: Tensor) -> Kernel:
    return _product(queue, 3, first, second)


@kernel("addmm")
def addmm(queue: Queue, bias: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Kernel:
    require(bias.dtype == first.dtype == torch.float32 and complex not in (type(beta), type(alpha)))
    finish = "alpha == 0 ? 0 : alpha * total"  # A factor of 0 leaves out a NaN too.
    finish = f"({finish}) + (beta == 0 ? 0 : beta * bias)"
    number = Number(torch.float32)
    run = _product(queue, 2, first, second, finish, bias=bias.unsqueeze(-1), beta=number, alpha=number)
    return lambda bias, first, second, beta, alpha: run(first, second, bias, beta, alpha)


@kernel("linear")
def linear(queue: Queue, x: Tensor, weight: Tensor, bias: Any) -> Kernel:
    """PyTorch's own way to `mm` passes a second hook and three views, which cost as much as the launch."""
    require_float32(x, weight, bias)
    require(x.dim() and weight.dim() == 2 and x.shape[-1] == weight.shape[1] <= _LONGEST)
    require(math.prod(x.shape[:-1]) <= _FEW_ROWS and (bias is None or bias.shape == weight.shape[:1]))
    result = example((*x.shape[:-1], len(weight)), torch.float32)
    body = "float total = 0; EACH total += weight * x; REDUCE(float, total, SUM);"
    body += f"if (leads) y = total{' + bias' * (bias is not None)};"
    operands = {"weight": weight, "x": x.unsqueeze(-2), "bias": None if bias is None else bias[:, None]}
    operands |= {"y": result.unsqueeze(-1)}
    new = queue.allocator(result)
    launch = compiled(queue, body, (*result.shape, x.shape[-1]), operands, along=[x.dim()])

    def run(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        launch(weight, x, bias, result := new())
        return result

    return run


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
    """Of a few queries, in two launches, and with no copy of the heads that several queries share."""
    require_float32(query, key, value)
    require(query.dim() == key.dim() == value.dim() == 4 and not dropout)
    (batch, heads, count, width), (_, shared, length, _) = query.shape, key.shape
    require(count <= _FEW_ROWS and key.shape[::3] == (batch, width) and key.shape[:3] == value.shape[:3])
    require(heads == shared or (shares_heads and heads % shared == 0))
    scores, result = (example((batch, heads, count, size), torch.float32) for size in (length, value.shape[3]))
    if mask is not None:
        require(not is_causal and mask.dtype in (torch.bool, torch.float32) and 2 <= mask.dim() <= 4)
        require(broadcast_shape([mask, scores]) == scores.shape)

    def by_group(tensor: Tensor, gap: int) -> Tensor:
        """As (batch, shared head, head within it, query) and two more axes, one of which it lacks."""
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
    score = compiled(queue, body, (*grid, length, width), operands, {"scale": factor}, [5])

    body = """
        float top = -INFINITY, weights = 0, total = 0;
        EACH top = MAX(top, score);
        REDUCE(float, top, MAX);
        EACH { const float weight = exp(score - top); weights += weight, total += weight * v; }
        REDUCE(float, weights, SUM);
        REDUCE(float, total, SUM);
        if (leads) y = top == -INFINITY ? 0 : total / weights;"""
    operands = {"v": value.mT[:, :, None, None], "score": by_group(scores, -2), "y": by_group(result, -1)}
    lanes = queue.lanes(min(length // 4, 32))
    mix = compiled(queue, body, (*grid, value.shape[3], length), operands, along=[5], lanes=lanes)
    new_scores, new = queue.allocator(scores), queue.allocator(result)

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Any, *_: Any) -> Tensor:
        score(key, query, scores := new_scores(), mask)
        mix(value, scores, result := new())
        return result

    return run
