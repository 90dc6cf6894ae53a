"""Calls on a ShimTensor that can skip trips through PyTorch's dispatcher, when nothing there has to see them."""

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
    """The op that a call without keywords comes to. None if it has to take the usual way."""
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
    """An index whose leading `:` are `0:length`. PyTorch skips those, where torch 2.4 makes a view for each `:`."""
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
