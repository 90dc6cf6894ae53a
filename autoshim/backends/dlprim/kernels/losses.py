"""The loss of a classifier. A class that is out of range is reported at the next copy to the host."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import mapping
from autoshim.backends.dlprim.kernels.indexing import OUT_OF_RANGE
from autoshim.backends.dlprim.kernels.planning import kernel, require, require_float32
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.reductions import reducer
from autoshim.backends.dlprim.kernels.template import Position, compiled, example

_NONE, _MEAN = 0, 1
_FLOAT = torch.float32


def _classes(scores: Tensor, target: Tensor, weight: Any, ignored: int) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return C code, its operands and its constants.

    The code sets `counts` (the target is valid and not ignored) and `share` (the target's class weight).
    """
    require_float32(scores, weight)
    require(target.dtype == torch.int64 and target.dim() and target.shape == scores.shape[:1] + scores.shape[2:])
    require(scores.dim() > 1 and (weight is None or weight.shape == scores.shape[1:2]))
    code = f"""
        const bool counts = target != ignored && target >= 0 && target < classes;
        if (!counts && target != ignored) FAIL;
        const float share = !counts ? 0 : {"1" if weight is None else "(&weight)[target * weight_step]"};"""
    operands = {"target": target.unsqueeze(1), "weight": None if weight is None else weight[0]}
    constants = {"ignored": ignored, "classes": scores.shape[1], "weight_step": weight is not None and weight.stride(0)}
    return code, operands, constants


def _forward(
    rank: int, queue: Queue, scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int
) -> Kernel:
    require(scores.dim() == rank)
    code, operands, constants = _classes(scores, target, weight, ignored)
    rows, scalar = scores.narrow(1, 0, 1), example((), _FLOAT)
    code += "y = counts ? -share * (&x)[target * step] : 0;"
    operands |= {"x": rows}
    constants |= {"step": scores.stride(1), "half_way": rows.numel()}
    code += "(&y)[half_way] = share;" * (reduction != _NONE)
    operands = {"y": example(rows.shape, _FLOAT), **operands}
    each = compiled(queue, code, rows.shape, operands, constants, error=OUT_OF_RANGE)
    if reduction == _NONE:
        new, zero = queue.allocator(example(target.shape, _FLOAT)), mapping(queue, "y = 0;", scalar, {})

        def unreduced(scores: Tensor, target: Tensor, weight: Any, *_: int) -> tuple[Tensor, Tensor]:
            each(losses := new(), target, weight, scores)
            return losses, zero()

        return unreduced

    # Store the losses in one row and the weights in another, so that one reduction sums both.
    both = example((2, rows.numel()), _FLOAT)
    new, new_scalar, add_up = queue.allocator(both), queue.allocator(scalar), reducer(queue, "x", {"x": both}, [1])
    body = f"total = (&x)[1]; y = x{' / total' * (reduction == _MEAN)};"
    finish = compiled(queue, body, (), dict.fromkeys(("y", "total", "x"), scalar))

    def reduced(scores: Tensor, target: Tensor, weight: Any, *_: int) -> tuple[Tensor, Tensor]:
        each(terms := new(), target, weight, scores)
        finish(*(results := (new_scalar(), new_scalar())), add_up(terms))
        return results

    return reduced


def _backward(
    rank: int,
    queue: Queue,
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Kernel:
    require_float32(grad, total)
    require(scores.dim() == rank and total.dim() == 0 and grad.shape == (target.shape if reduction == _NONE else ()))
    code, operands, constants = _classes(scores, target, weight, ignored)
    code += f"y = counts && place == target ? -share * (grad{' / total' * (reduction == _MEAN)}) : 0;"
    operands |= {"grad": grad.unsqueeze(1) if grad.dim() else grad, "total": total}
    operands |= {"place": Position.on(1, scores.shape)}
    run = mapping(queue, code, example(scores.shape, _FLOAT), operands, constants=constants, error=OUT_OF_RANGE)
    return lambda grad, scores, target, weight, reduction, ignored, total: run(target, weight, grad, total)


for _name, _rank in (("nll_loss", 2), ("nll_loss2d", 4)):
    kernel(f"{_name}_forward")(functools.partial(_forward, _rank))
    kernel(f"{_name}_backward")(functools.partial(_backward, _rank))
