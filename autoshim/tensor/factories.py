"""The layers that catch a tensor which the device cannot hold before the backend tries to make it.

Every dense tensor starts in `empty` or `empty_strided`. Once those return a ShimTensor, the ops that go on to fill it
reach `__torch_dispatch__`, so factories, conversions and promotion need no hook of their own. The other layers are for
kernels that allocate by themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.hooks import Level
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.routing.installation import Installation
from autoshim.routing.routes.outline import outline
from autoshim.tensor import device, host, precision, selection
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns

#: What makes a sparse tensor on a device from none there, by the family of keys that it is dispatched on.
_SPARSE_FACTORIES = {
    "Sparse": "_to_copy zeros _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors",
    "SparseCsr": "_to_copy sparse_compressed_tensor.comp_plain_value sparse_compressed_tensor.comp_plain_value_size",
}


def add_layers(installation: Installation, keeper: StandIns) -> None:
    def hook(op: Op | str, layer: Callable[[StandIns, Op, Kernel], Kernel], **traits: Any) -> None:
        installation.hook(op, functools.partial(layer, keeper), Level.STAND_IN, **traits)

    table = installation.table
    if keeper.dtypes:
        # Which layers an op needs is slow to work out. For one that has a hook anyway, that waits for its first call.
        for op in [*installation.hooks.layers, *filter(_layers_of, table.own - installation.hooks.layers.keys())]:
            if not op.is_view:
                hook(op, _with_layers, passes=functools.partial(_is_ordinary, keeper))
        for name in ("view.dtype", "view_as_complex"):
            hook(name, _screen)
        hook("empty.memory_format", _allocate)
        hook("empty_strided", _allocate)
        hook("copy_", _copy)
        hook(precision.ATTENTION, _attend)
    if any(entry.sparse for entry in installation.policy.stand_ins):
        for family in precision.MAKING_SPARSE:
            for op in ops.family(family):
                if not op.outs:
                    hook(op, _screen)


def register_sparse(installation: Installation, keeper: StandIns) -> None:
    """Sparse tensors have dispatch keys of their own, for which a backend that lacks them has no kernels."""
    if not any(entry.sparse for entry in installation.policy.stand_ins):
        return
    library = installation.undo.enter_context(dispatch.library("aten"))
    with dispatch.overriding_quietly():
        for prefix, names in _SPARSE_FACTORIES.items():
            for op in map(ops.get, names.split()):
                library.impl(op.name, functools.partial(_make_sparse, keeper, op), prefix + keeper.backend.key)


def _make_sparse(keeper: StandIns, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(keeper.backend, op, args, kwargs)
    stand_in = selection.born(keeper, call)
    if stand_in is None:
        raise NotImplementedError(f"{call}: {keeper.backend} has no such tensors, and the policy no stand-in for them")
    with subclass.full_dispatch():
        return host.serve(keeper, call, stand_in)


def _layers_of(op: Op) -> Sequence[Callable[[StandIns, Op, Kernel], Kernel]]:
    screened = op.family not in ("empty", "empty_strided") and _may_need_a_stand_in(op)
    return [_screen] * screened + [_promote] * (op.is_pointwise and op.functional is op)


def _with_layers(keeper: StandIns, op: Op, inner: Kernel) -> Kernel:
    for layer in _layers_of(op):
        inner = layer(keeper, op, inner)
    return inner


def _is_ordinary(keeper: StandIns, call: Call) -> bool:
    """Whether nothing about a call points to a stand-in."""
    values = call.arguments.values()
    dtypes = {torch.get_default_dtype(), call.arguments.get("dtype"), *(tensor.dtype for tensor in tensors_in(values))}
    makes_one = call.op.family in precision.MAKING_COMPLEX | precision.MAKING_SPARSE or complex in map(type, values)
    return not makes_one and keeper.dtypes.isdisjoint(dtypes)


def _may_need_a_stand_in(op: Op) -> bool:
    if op.family in precision.MAKING_COMPLEX or ("dtype" in op.defaults and not op.is_view):
        return True
    takes_scalars = sum("Tensor" in p.type or "number" in p.type for p in op.parameters if not p.is_out) > 1
    return takes_scalars and (op.is_pointwise or op.family in ("index_put", "_index_put_impl", "index_fill"))


def _allocate(keeper: StandIns, op: Op, inner: Kernel) -> Kernel:
    suspects, default_dtype = keeper.dtypes, torch.get_default_dtype

    def kernel(*args: Any, **options: Any) -> Tensor:
        dtype = options.get("dtype") or default_dtype()
        if dtype not in suspects or (stand_in := keeper.stand_in(dtype, options["device"])) is None:
            return inner(*args, **options)
        if stand_in.store is None:
            values = op(*args, **options | {"dtype": dtype, "device": torch.device("cpu")})
        else:
            values = inner(*args, **options | {"dtype": stand_in.store})
        return keeper.adopt(values, dtype, options["device"])

    return kernel


def _copy(keeper: StandIns, op: Op, inner: Kernel) -> Kernel:
    suspects = keeper.dtypes

    def kernel(destination: Tensor, source: Tensor, *rest: Any) -> Tensor:
        # `torch.tensor(data, device=...)` copies with subclasses off, so a ShimTensor can get this far.
        if isinstance(destination, ShimTensor) or isinstance(source, ShimTensor):
            with subclass.full_dispatch(), dispatch.no_torch_function():
                return keeper.server.serve(op.overload, (destination, source), {})
        if isinstance(source, Tensor) and source.dtype in suspects and source.is_cpu:
            source = source.to(destination.dtype)
        return inner(destination, source, *rest)

    return kernel


def _attend(keeper: StandIns, op: Op, inner: Kernel) -> Kernel:
    def kernel(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(query, ShimTensor):
            call = Call(keeper.backend, op, (query, *args), kwargs)
            if device.can_widen(keeper, call):
                return device.widened(keeper, call)
        return inner(query, *args, **kwargs)

    return kernel


def _promote(keeper: StandIns, op: Op, inner: Kernel) -> Kernel:
    """`sin` and the like make integers into the default dtype. If that needs a stand-in, convert them beforehand."""
    suspects, default_dtype = keeper.dtypes, torch.get_default_dtype

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = default_dtype()
        if dtype in suspects:
            call = Call(keeper.backend, op, args, kwargs)
            if keeper.stand_in(dtype, call.device) and _makes_floats_of_integers(call):
                converted = {
                    name: map_tensors(lambda x: x.to(dtype), call.arguments[name]) for name in call.operand_names
                }
                return call.replace(**converted).run()
        return inner(*args, **kwargs)

    return kernel


def _makes_floats_of_integers(call: Call) -> bool:
    if not call.operands or any(tensor.is_floating_point() or tensor.is_complex() for tensor in call.operands):
        return False
    try:
        return any(dtype is not None and dtype.is_floating_point for dtype in outline(call))
    except Unservable:
        return False


def _screen(keeper: StandIns, op: Op, inner: Kernel) -> Kernel:
    """Take the calls whose result, or whose scalar operand on the CPU, is of a dtype that needs a stand-in."""
    suspects, default_dtype = keeper.dtypes, torch.get_default_dtype
    always = op.family in precision.MAKING_COMPLEX | precision.MAKING_SPARSE or op.is_view
    is_factory = "dtype" in op.defaults and not op.tensor_inputs

    def is_suspect(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        for value in args:
            if type(value) is complex or (type(value) is Tensor and value.dtype in suspects):
                return True
        return (kwargs.get("dtype") or (is_factory and default_dtype())) in suspects

    def is_foreign_scalar(value: Any) -> bool:
        # Every kernel takes a float64 scalar, since that is what a Python number is.
        return type(value) is Tensor and value.is_cpu and value.dtype in suspects and value.dtype != torch.float64

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if always or is_suspect(args, kwargs):
            call = Call(keeper.backend, op, args, kwargs)
            if selection.needs_stand_in(keeper, call):
                with subclass.full_dispatch(), dispatch.no_torch_function():
                    return selection.serve(keeper, call)
            args = tuple(value.to(call.common_dtype) if is_foreign_scalar(value) else value for value in args)
        return inner(*args, **kwargs)

    return kernel
