"""From a call that a ShimTensor takes part in, or would come out of, to the module that serves it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim import hooks
from autoshim._torch import dispatch
from autoshim.call import Call, tensors_in
from autoshim.policy.model import StandIn
from autoshim.tensor import copies, device, families, host, shim, views
from autoshim.tensor.keeper import Keeper
from autoshim.tensor.shim import ShimTensor


def serve(keeper: Keeper, call: Call) -> Any:
    op = call.op
    tensors = tensors_in(call.arguments.values())
    is_sparse = _makes_sparse(call) or any(tensor.layout != torch.strided for tensor in tensors)
    composite = keeper.router.rulebook.table(op).composite(op)
    # Autograd takes an implicit op apart before it gets here, but inference mode has no autograd.
    if composite == dispatch.IMPLICIT:
        return _in_parts(call, composite)
    if views.is_view(call):
        return views.view(keeper, call)
    if op.family == "set":
        return views.set_(call)
    if not is_sparse and op.is_in_place and (op.family in ("resize", "resize_as") or _reshapes(call)):
        return views.reshape_in_place(call)

    stand_ins = _stand_ins(keeper, call, tensors)
    if not stand_ins:
        return device.serve_plain(call)
    if op.name == "aten::_local_scalar_dense":
        return copies.read(keeper, tensors[0]).item()
    if op.name == "aten::clone" and tensors[0].is_neg() and shim.is_on_host(tensors[0]):
        return copies.resolve_neg(keeper, tensors[0])
    if not is_sparse:
        if op.name == "aten::copy_":
            return copies.copy_(keeper, call, min(stand_ins, key=lambda each: each.store is not None))
        # `to`, `zeros_like` and the like allocate and then write, and a list may hold tensors of several dtypes.
        if composite and ("device" in call.arguments or op.family.startswith("_foreach")):
            return _in_parts(call, composite)
    if needed := _needing_the_host(keeper, call, tensors):
        return host.serve(keeper, call, needed)
    return device.serve(keeper, call, min(stand_ins, key=lambda each: each.store is not None))


def needs_stand_in(keeper: Keeper, call: Call) -> bool:
    """Whether a call on plain tensors has to be served here."""
    return bool(_stand_ins(keeper, call, tensors_in(call.arguments.values())))


def _reshapes(call: Call) -> bool:
    return torch.Tag.inplace_view in call.op.overload.tags


def _in_parts(call: Call, composite: str) -> Any:
    """Run PyTorch's own kernel that builds the op from others. Each of those comes back here."""
    return call.apply(hooks.raw(call.op, dispatch.kernel_at(call.op.overload, composite)))


def _makes_sparse(call: Call) -> bool:
    return call.op.family in families.MAKING_SPARSE or call.arguments.get("layout") not in (None, torch.strided)


def born(keeper: Keeper, call: Call) -> StandIn | None:
    """The stand-in that a result needs because of the op or its arguments, whatever the operands are."""
    place, arguments = call.device, call.arguments
    dtype = arguments.get("dtype")
    if dtype is None:
        tensors = call.operands
        dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
        if call.op.family in families.MAKING_COMPLEX or any(type(value) is complex for value in arguments.values()):
            dtype = families.complex_dtype(dtype)
        elif tensors and not _makes_sparse(call):
            return None
    return keeper.stand_in(dtype, place, _makes_sparse(call))


def _stand_ins(keeper: Keeper, call: Call, tensors: list[Tensor]) -> list[StandIn]:
    """Each one that has a part in the call."""
    place = call.device
    found = [born(keeper, call)]
    for tensor in tensors:
        if isinstance(tensor, ShimTensor) and (storage := shim.content(tensor).storage):
            found.append(storage.stand_in)
        elif tensor.is_cpu:
            found.append(keeper.stand_in(tensor.dtype, place, tensor.layout != torch.strided))
    return [stand_in for stand_in in found if stand_in is not None]


def _needing_the_host(keeper: Keeper, call: Call, tensors: list[Tensor]) -> StandIn | None:
    """A stand-in whose values cannot go to the device for this call."""
    found = [born(keeper, call)]
    for tensor in tensors:
        place = call.device if tensor.is_cpu else tensor.device
        found.append(keeper.stand_in(tensor.dtype, place, tensor.layout != torch.strided))
    for stand_in in found:
        if stand_in is not None and stand_in.store is None:
            return stand_in
    for tensor in call.tensors(call.op.written):
        if isinstance(tensor, ShimTensor) and shim.is_on_host(tensor) and (storage := shim.content(tensor).storage):
            return storage.stand_in
    return None
