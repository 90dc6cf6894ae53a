"""Choosing the plan for a call that has a ShimTensor among its operands or results."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autoshim._torch import dispatch, libraries, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch import hooks
from autoshim.ops import families
from autoshim.ops.call import Call, tensors_in
from autoshim.policy.model import StandIn
from autoshim.rewrites import layout
from autoshim.routing.routes import results
from autoshim.tensor import copies, device, host, pairs, precision, shim, views
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns


def plan(stand_ins: StandIns, call: Call) -> Kernel:
    op = call.op
    tensors = tensors_in(call.arguments.values())
    is_sparse = _makes_sparse(call) or any(tensor.layout != torch.strided for tensor in tensors)
    composite = stand_ins.router.resolver.table(op).composite(op)
    # A CompositeImplicitAutograd op gets here only if autograd, which decomposes it, is skipped, as in inference mode.
    if composite == dispatch.IMPLICIT:
        if op.is_view and torch.is_inference_mode_enabled() and not dispatch.has_kernel(op.name, "ADInplaceOrView"):
            return functools.partial(subclass.with_view_tracking, hooks.kernel_at(op, composite))
        return device.widened(stand_ins, call) if device.can_widen(stand_ins, call) else hooks.kernel_at(op, composite)
    # Another library's kernel is given the dtypes that the program passed, and the ops that it calls come back here.
    key = libraries.key_for_any_tensor(op.name, stand_ins.backend.key)
    if key is not None and op not in stand_ins.installation.hooked:
        return hooks.kernel_at(op, key)
    if op.name in stand_ins.backend.uncallable:
        return call.kernel(results.into_outs)
    if views.is_view(call):
        return views.plan(stand_ins, call)
    # These two may read any of their operand's storage, so they must not run on a float32 copy of its elements.
    if op.family == "as_strided_copy" and composite:
        return hooks.kernel_at(op, composite)
    if op.family == "as_strided_scatter":
        return hooks.kernel_at(op, composite) if op.outs and composite else op.with_defaults(layout.as_strided_scatter)
    if op.family in precision.ABOUT_MEMORY and not any(shim.is_on_host(x) or shim.is_paired(x) for x in tensors):
        return call.kernel(views.ask_inner)
    if op.family == "set":
        return call.kernel(views.set_)
    reshapes = op.is_in_place and (op.family in ("resize", "resize_as") or torch.Tag.inplace_view in op.overload.tags)
    if reshapes and not is_sparse:
        return call.kernel(views.reshape_in_place)

    if any(map(shim.is_conj_or_neg, tensors)):
        return call.kernel(pairs.with_conj_and_neg_resolved)
    involved = _involved(stand_ins, call, tensors)
    if not involved:
        return call.kernel(device.serve_plain)
    if op.name == "aten::_local_scalar_dense":
        return lambda tensor: copies.read(stand_ins, tensor).item()
    if op.name == "aten::clone" and tensors[0].is_neg() and shim.is_on_host(tensors[0]):
        return lambda tensor, **_: copies.resolve_neg(stand_ins, tensor)
    if op.name == "aten::_lazy_clone":  # PyTorch's kernel would share the wrapper's storage, which holds no values.
        return Tensor.clone
    if not is_sparse:
        if op.name == "aten::copy_":
            return copies.plan(stand_ins, call, involved[0])
        if on_device := pairs.plan(stand_ins, call, involved):
            return on_device
        # Decompose `zeros_like` and the like, which allocate and then write, and foreach ops, whose lists may mix
        # dtypes.
        is_decomposed = "device" in call.arguments or op.family.startswith("_foreach")
        if composite and is_decomposed and not _casts(call, involved):
            kernel = hooks.kernel_at(op, composite)
            # A foreach op leaves it to the ops that it calls to count its writes.
            return functools.partial(subclass.with_view_tracking, kernel) if op.is_in_place else kernel
    if needed := _needing_the_host(stand_ins, call, tensors):
        return host.plan(stand_ins, call, needed)
    if paired := next((stand_in for stand_in in involved if stand_in.is_paired), None):
        is_composed = composite == dispatch.EXPLICIT
        return hooks.kernel_at(op, composite) if is_composed else pairs.by_formulas(stand_ins, call, paired, ())
    return device.plan(stand_ins, call, involved[0])


def needs_stand_in(stand_ins: StandIns, call: Call) -> bool:
    """Whether a call on plain tensors involves a dtype or a layout that needs a stand-in."""
    return bool(_involved(stand_ins, call, tensors_in(call.arguments.values())))


def _casts(call: Call, involved: list[StandIn]) -> bool:
    """Whether the call is a conversion between floating dtypes that stays on the device."""
    if call.op.name != "aten::_to_copy" or involved[0].store is None or shim.is_on_host(source := call.inputs[0]):
        return False
    dtype = call.arguments["dtype"] or source.dtype
    return call.device == source.device and source.is_floating_point() and dtype.is_floating_point


def _makes_sparse(call: Call) -> bool:
    return call.op.family in precision.MAKING_SPARSE or call.arguments.get("layout") not in (None, torch.strided)


def of_the_result(stand_ins: StandIns, call: Call) -> StandIn | None:
    """The stand-in that a result needs because of the op or its arguments, whatever the operands are."""
    place, arguments = call.device, call.arguments
    dtype = arguments.get("dtype")
    if dtype is None:
        tensors = call.operands
        dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
        if call.op.family in families.MAKING_COMPLEX or any(type(value) is complex for value in arguments.values()):
            dtype = precision.complex_dtype(dtype)
        elif tensors and not _makes_sparse(call):
            return None
    return stand_ins.stand_in(dtype, place, _makes_sparse(call))


def _involved(stand_ins: StandIns, call: Call, tensors: list[Tensor]) -> list[StandIn]:
    """The stand-ins that the call's operands have or its results need, those on the host first."""
    storages = [shim.content(tensor).storage for tensor in tensors if isinstance(tensor, ShimTensor)]
    found = [storage.format.stand_in for storage in storages if storage] + _by_dtype(stand_ins, call, tensors)
    return sorted(found, key=lambda stand_in: stand_in.store is not None)


def _by_dtype(stand_ins: StandIns, call: Call, tensors: list[Tensor]) -> list[StandIn]:
    """The stand-ins that the dtypes and layouts of the operands and results need."""
    found = [of_the_result(stand_ins, call)]
    for tensor in tensors:
        place = call.device if tensor.is_cpu else tensor.device
        stand_in = stand_ins.stand_in(tensor.dtype, place, tensor.layout != torch.strided)
        if stand_in is not None and tensor.is_cpu and not stand_in.sparse:
            # A CPU operand is converted before it is uploaded, so it counts only if it decides the result's dtype.
            stand_in = None if call.op.is_memory_op else stand_ins.stand_in(call.common_dtype, place)
        found.append(stand_in)
    return [stand_in for stand_in in found if stand_in is not None]


def _needing_the_host(stand_ins: StandIns, call: Call, tensors: list[Tensor]) -> StandIn | None:
    """A stand-in whose values cannot go to the device for this call."""
    written = [shim.content(tensor) for tensor in call.tensors(call.op.written) if isinstance(tensor, ShimTensor)]
    on_host = [stand_in for stand_in in _by_dtype(stand_ins, call, tensors) if stand_in.store is None]
    on_host += [inside.storage.format.stand_in for inside in written if inside.storage and inside.inner.is_cpu]
    return next(iter(on_host), None)
