"""The layers that catch a tensor which the device cannot hold before the backend tries to make it.

Every dense tensor starts in `empty` or `empty_strided`. Once those return a ShimTensor, the ops that go on to fill it
reach `__torch_dispatch__`, so factories, conversions and promotion need no hook of their own. The other layers are for
kernels that allocate by themselves.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.errors import Unservable
from autoshim.ops import Op, families
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.routing.plan import Level
from autoshim.routing.routes import meta
from autoshim.tensor import device, host, packing, pairs, precision, selection
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns

#: The ops that create a sparse tensor on a device from no sparse input there, by the prefix of their dispatch key.
_SPARSE_FACTORIES = {
    "Sparse": "_to_copy zeros _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors",
    "SparseCsr": "_to_copy sparse_compressed_tensor.comp_plain_value sparse_compressed_tensor.comp_plain_value_size",
}


def add_layers(stand_ins: StandIns) -> None:
    installation = stand_ins.installation
    layers: dict[Op, Any] = {}
    if stand_ins.dtypes:
        candidates = installation.hooked | set(filter(_may_need_a_stand_in, installation.table.own))
        layers |= dict.fromkeys((op for op in candidates if not op.is_view and not op.is_memory_op), _results)
        layers |= dict.fromkeys((op for op in candidates if op.is_memory_op and _may_need_a_stand_in(op)), _results)
        layers |= dict.fromkeys(map(ops.get, ("view.dtype", "view_as_complex", "complex", "polar")), _results)
        layers |= dict.fromkeys(map(ops.get, ("empty.memory_format", "empty_strided")), _allocation)
        layers[ops.get("scaled_dot_product_attention")] = _composite
        layers[ops.get("copy_")] = _copy
        layers[ops.get("_efficientzerotensor")] = _zero_tensor
        if stand_ins.backend.key == "PrivateUse1" and not dispatch.CAN_SAVE_KERNELS:
            # A hook would hide the backend's own kernel, which gives plain zeros.
            installation.take_over("_efficientzerotensor", ops.get("zeros"))
    if any(entry.sparse for entry in installation.policy.stand_ins):
        layers |= {op: _results for family in precision.MAKING_SPARSE for op in ops.family(family) if not op.outs}
        # Sparse tensors have dispatch keys of their own, for which a backend that lacks them has no kernels.
        for prefix, names in _SPARSE_FACTORIES.items():
            for op in map(ops.get, names.split()):
                kernel = functools.partial(_make_sparse, stand_ins, op)
                installation.register_at(op.name, prefix + stand_ins.backend.key, kernel)
    for op, layer in layers.items():
        installation.hook(op, functools.partial(layer, stand_ins), Level.STAND_IN)


def _may_need_a_stand_in(op: Op) -> bool:
    if op.family in families.MAKING_COMPLEX or ("dtype" in op.defaults and not op.is_view):
        return True
    takes_scalars = sum("Tensor" in p.type or "number" in p.type for p in op.parameters if not p.is_out) > 1
    if takes_scalars and op.family in ("index_put", "_index_put_impl", "index_fill"):
        return True
    return (takes_scalars or op.functional is op) and op.is_pointwise


def _make_sparse(stand_ins: StandIns, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(stand_ins.backend, op, args, kwargs)
    stand_in = selection.of_the_result(stand_ins, call)
    if stand_in is None:
        raise NotImplementedError(f"{call}: {call.backend} has no such tensors, and the policy no stand-in for them")
    return _fully_dispatched(host.plan(stand_ins, call, stand_in))(*args, **kwargs)


def _fully_dispatched(plan: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with subclass.full_dispatch(), dispatch.no_torch_function():
            return plan(*args, **kwargs)

    return kernel


def _allocation(stand_ins: StandIns, call: Call, inner: Kernel) -> Kernel:
    op, place, dtype = call.op, call.device, call.arguments["dtype"] or torch.get_default_dtype()
    stand_in = stand_ins.stand_in(dtype, place) if dtype in stand_ins.dtypes else None
    if stand_in is None:
        return inner
    adopt = stand_ins.adopter(dtype, place)
    if stand_in.is_paired:
        like = call.replace(device=torch.device("meta"), pin_memory=None).run()
        size, stride = pairs.real_geometry(like.shape, like.stride())
        return lambda *args, **options: adopt(torch.empty_strided(size, stride, dtype=stand_in.store, device=place))
    store = packing.container(dtype) if stand_in.is_packed else stand_in.store
    changes = {"dtype": store} if store else {"dtype": dtype, "device": torch.device("cpu")}
    return lambda *args, **options: adopt(op(*args, **options | changes))


def _zero_tensor(stand_ins: StandIns, call: Call, inner: Kernel) -> Kernel:
    """Make a stand-in's missing tangent for forward-mode AD. It must be a ZeroTensor, or inf times it would be NaN."""
    place, dtype = call.device, call.arguments["dtype"] or torch.get_default_dtype()
    if stand_ins.stand_in(dtype, place) is None:
        return inner
    return _fully_dispatched(lambda size, **_: subclass.as_zero_tensor(torch.zeros(size, dtype=dtype, device=place)))


def _copy(stand_ins: StandIns, call: Call, inner: Kernel) -> Kernel:
    overload, destination, source = call.op.overload, call.arguments["self"], call.arguments["src"]
    # `torch.tensor(data, device=...)` copies with subclasses off, so a ShimTensor can get this far.
    if isinstance(destination, ShimTensor) or isinstance(source, ShimTensor):
        return _fully_dispatched(lambda *args: stand_ins.dispatcher.dispatch(overload, args[:2], {}))
    if isinstance(source, Tensor) and source.dtype in stand_ins.dtypes and source.is_cpu:
        return call.converting({"src": functools.partial(Tensor.to, dtype=destination.dtype)}, inner)
    return inner


def _composite(stand_ins: StandIns, call: Call, inner: Kernel) -> Kernel:
    is_widened = isinstance(call.inputs[0], ShimTensor) and device.can_widen(stand_ins, call)
    return device.widened(stand_ins, call) if is_widened else inner


def _results(stand_ins: StandIns, call: Call, inner: Kernel) -> Kernel:
    """Take the calls whose result, or whose scalar operand on the CPU, is of a dtype that needs a stand-in."""
    op, values, default = call.op, call.arguments.values(), torch.get_default_dtype()
    dtypes = {default, call.arguments.get("dtype"), *(tensor.dtype for tensor in tensors_in(values))}
    makes_one = op.family in families.MAKING_COMPLEX | precision.MAKING_SPARSE or complex in map(type, values)
    if (not makes_one and stand_ins.dtypes.isdisjoint(dtypes)) or any(isinstance(x, ShimTensor) for x in call.inputs):
        return inner
    if stand_ins.stand_in(default, call.device) and _makes_floats_of_integers(call):  # As `sin` does.
        convert = functools.partial(map_tensors, functools.partial(Tensor.to, dtype=default))
        return call.converting(dict.fromkeys(call.operand_names, convert), op)
    if not makes_one and not op.is_view and not _may_need_a_stand_in(op):
        return inner
    if selection.needs_stand_in(stand_ins, call):
        plan, replayer = _fully_dispatched(selection.plan(stand_ins, call)), stand_ins.installation.replayer
        # Only memory ops need replay added here. The hooks add it for other ops.
        return replayer.replayed(call, plan) if replayer and op.is_memory_op else plan
    # Every kernel takes a float64 scalar, since that is what a Python number is.
    foreign = stand_ins.dtypes - {torch.float64}
    names = [name for name, x in call.arguments.items() if isinstance(x, Tensor) and x.is_cpu and x.dtype in foreign]
    if not names or op.is_memory_op:
        return inner
    dtype = call.common_dtype
    # The OpenCL kernels hold 16-bit floats without a stand-in. Converting a scalar to its own dtype would loop.
    if all(call.arguments[name].dtype == dtype for name in names):
        return inner
    return call.converting(dict.fromkeys(names, lambda x: x.to(dtype)), op)


def _makes_floats_of_integers(call: Call) -> bool:
    if not call.op.is_pointwise or call.op.functional is not call.op or not call.operands:
        return False
    if any(tensor.is_floating_point() or tensor.is_complex() for tensor in call.operands):
        return False
    try:
        return any(dtype is not None and dtype.is_floating_point for dtype in meta.result_dtypes(call))
    except Unservable:
        return False
