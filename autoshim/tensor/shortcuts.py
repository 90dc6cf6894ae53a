"""Fast paths that send a call on a ShimTensor straight to its plan, when nothing in PyTorch's dispatcher needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, tracer

_aten = torch.ops.aten

#: Functions that are one functional op when they are given this many tensors and nothing else.
_OPS: dict[tuple[Any, int], dispatch.Overload] = {
    (torch.nn.functional.linear, 2): _aten.linear.default,  # One op instead of the composite's four.
    (torch.nn.functional.linear, 3): _aten.linear.default,
    (Tensor.add, 2): _aten.add.Tensor,
    (Tensor.mul, 2): _aten.mul.Tensor,
    (Tensor.neg, 1): _aten.neg.default,
}


def op_for(function: Any, args: Sequence[Any], shim_class: type[Tensor]) -> dispatch.Overload | None:
    """The ATen op that a positional call of `function` maps to, or None if it must go through PyTorch's dispatcher."""
    op = _OPS.get((function, len(args)))
    if op is None or _is_observed():
        return None
    # The dispatcher is needed to box a number, to call another subclass, and for the conjugate and negative bits.
    for each in args:
        is_ours = type(each) in (Tensor, torch.nn.Parameter) or isinstance(each, shim_class)
        if each is not None and (not is_ours or each.is_conj() or each.is_neg()):
            return None
    return op


def _is_observed() -> bool:
    """Whether anything above `__torch_dispatch__` has to see the next op."""
    return torch.is_grad_enabled() or dispatch.is_autocast_on() or dispatch.is_transformed() or tracer.is_tracing()


def with_explicit_ends(index: Any, shape: Sequence[int]) -> Any:
    """Replace each leading `:` of an index with `0:length`.

    torch 2.4 skips the latter, but makes a view for each `:`.
    """
    if type(index) is not tuple or _is_observed():
        return index
    items, axis = list(index), 0
    for position, item in enumerate(items):
        if item is not None:
            if type(item) not in (slice, int) or axis == len(shape):
                break
            if type(item) is slice and item.start is item.stop is item.step is None:
                items[position] = slice(0, shape[axis])
            axis += 1
    return tuple(items)
