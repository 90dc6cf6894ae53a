"""From a call that a ShimTensor takes part in, or would come out of, to the module that serves it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim.dispatch import hooks
from autoshim.ops.call import Call, tensors_in
from autoshim.policy.model import StandIn
from autoshim.tensor import copies, device, host, precision, scope, shim, views
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns


def serve(keeper: StandIns, call: Call) -> Any:
    op = call.op
    tensors = tensors_in(call.arguments.values())
    is_sparse = _makes_sparse(call) or any(tensor.layout != torch.strided for tensor in tensors)
    composite = keeper.router.rule_index.table(op).composite(op)
    # Autograd takes an implicit op apart before it gets here, but inference mode has no autograd.
    if composite == dispatch.IMPLICIT:
        return device.widened(keeper, call) if device.can_widen(keeper, call) else _in_parts(call, composite)
    if op.name in keeper.backend.uncallable:
        return scope.through_new_tensors(call)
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
            return copies.copy_(keeper, call, stand_ins[0])
        # `to`, `zeros_like` and the like allocate and then write, and a list may hold tensors of several dtypes.
        if composite and ("device" in call.arguments or op.family.startswith("_foreach")):
            return _in_parts(call, composite)
    if needed := _needing_the_host(keeper, call, tensors):
        return host.serve(keeper, call, needed)
    return device.serve(keeper, call, stand_ins[0])


def needs_stand_in(keeper: StandIns, call: Call) -> bool:
    """Whether a call on plain tensors has to be served here."""
    return bool(_stand_ins(keeper, call, tensors_in(call.arguments.values())))


def _reshapes(call: Call) -> bool:
    return torch.Tag.inplace_view in call.op.overload.tags


def _in_parts(call: Call, composite: str) -> Any:
    """Run PyTorch's own kernel that builds the op from others. Each of those comes back here."""
    return call.apply(hooks.raw(call.op, dispatch.kernel_at(call.op.overload, composite)))


def _makes_sparse(call: Call) -> bool:
    return call.op.family in precision.MAKING_SPARSE or call.arguments.get("layout") not in (None, torch.strided)


def born(keeper: StandIns, call: Call) -> StandIn | None:
    """The stand-in that a result needs because of the op or its arguments, whatever the operands are."""
    place, arguments = call.device, call.arguments
    dtype = arguments.get("dtype")
    if dtype is None:
        tensors = call.operands
        dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
        if call.op.family in precision.MAKING_COMPLEX or any(type(value) is complex for value in arguments.values()):
            dtype = precision.complex_dtype(dtype)
        elif tensors and not _makes_sparse(call):
            return None
    return keeper.stand_in(dtype, place, _makes_sparse(call))


def _stand_ins(keeper: StandIns, call: Call, tensors: list[Tensor]) -> list[StandIn]:
    """Each one that has a part in the call, those on the host first."""
    storages = [shim.content(tensor).storage for tensor in tensors if isinstance(tensor, ShimTensor)]
    found = [storage.stand_in for storage in storages if storage] + _by_dtype(keeper, call, tensors)
    return sorted(found, key=lambda stand_in: stand_in.store is not None)


def _by_dtype(keeper: StandIns, call: Call, tensors: list[Tensor]) -> list[StandIn]:
    """Those that the dtypes and layouts of the operands and results need."""
    found = [born(keeper, call)]
    for tensor in tensors:
        place = call.device if tensor.is_cpu else tensor.device
        stand_in = keeper.stand_in(tensor.dtype, place, tensor.layout != torch.strided)
        if stand_in is not None and tensor.is_cpu and not stand_in.sparse:
            # It never reaches the device as it is, so it counts only if it decides the dtype of the result.
            stand_in = None if call.op.is_plumbing else keeper.stand_in(call.common_dtype, place)
        found.append(stand_in)
    return [stand_in for stand_in in found if stand_in is not None]


def _needing_the_host(keeper: StandIns, call: Call, tensors: list[Tensor]) -> StandIn | None:
    """A stand-in whose values cannot go to the device for this call."""
    written = [shim.content(tensor) for tensor in call.tensors(call.op.written) if isinstance(tensor, ShimTensor)]
    on_host = [stand_in for stand_in in _by_dtype(keeper, call, tensors) if stand_in.store is None]
    on_host += [inside.storage.stand_in for inside in written if inside.storage and inside.inner.is_cpu]
    return next(iter(on_host), None)
