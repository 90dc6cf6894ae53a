"""Calls on a tensor with no elements, as when no token picks an expert. The other inputs stay on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import needs_differentiable_copy
from autoshim.errors import Unservable
from autoshim.ops import families
from autoshim.ops.call import Call, map_tensors, tensors_in

# Ops whose result is all zeros if an input is empty.
_SUMS = families.names("sum mm bmm mv dot embedding_dense_backward")

# Ops whose result equals their input if the index is empty.
_UPDATES = families.names("index_add index_copy index_fill _index_put_impl scatter scatter_add")


def plan(call: Call) -> Kernel:
    """Plan a functional call whose result depends on no data. The CPU validates it, on expanded zeros."""
    op, device = call.op, call.device
    if op.written or (op.has_tag(torch.Tag.dynamic_output_shape) and _may_count(call)):
        raise Unservable("values decide its result")
    if any(map(needs_differentiable_copy, call.inputs)):
        raise Unservable("a new tensor would have no gradient")
    try:
        blank = call.replace(**{name: map_tensors(_zeros, call.arguments[name]) for name in op.tensor_inputs}).run()
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unservable(f"the call looks invalid: {error}") from error
    indices = call.tensors(families.SELECTORS.intersection(op.tensor_inputs))
    if op.family in _UPDATES and not all(index.numel() for index in indices):
        return lambda tensor, *args, **kwargs: tensor.clone()
    tensors = tensors_in([blank])
    if not tensors or (op.family not in _SUMS and any(tensor.numel() for tensor in tensors)):
        raise Unservable("an input is empty, but the result is not")
    shapes = map_tensors(_zeros, blank)

    def result(like: Tensor) -> Tensor:
        return (torch.zeros if like.numel() else torch.empty)(like.shape, dtype=like.dtype, device=device)

    return lambda *args, **kwargs: map_tensors(result, shapes)


def _may_count(call: Call) -> bool:
    if call.op.family == "index":
        return any(index.numel() and index.dtype in (torch.bool, torch.uint8) for index in call.tensors(["indices"]))
    return any(tensor.numel() and not tensor.is_floating_point() for tensor in call.inputs)


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(() if like.numel() else like.shape, dtype=like.dtype, device="cpu").expand(like.shape)
