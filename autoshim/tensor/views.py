"""Ops that share or rearrange memory. A view of a stand-in is also a stand-in, whatever its dtype."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import memory
from autoshim._torch.dispatch import Kernel
from autoshim.ops import Op
from autoshim.ops.call import Call, map_tensors
from autoshim.ops.families import names
from autoshim.policy.model import StandIn
from autoshim.rewrites import layout
from autoshim.tensor import live_views, packing, pairs, precision, shim
from autoshim.tensor.shim import Content, ShimTensor
from autoshim.tensor.stand_ins import StandIns
from autoshim.tensor.storage import Mirror, Storage

#: The views whose dtype is not their input's.
REINTERPRETING = ("aten::view.dtype", "aten::view_as_complex")


def is_view(call: Call) -> bool:
    op = call.op
    return op.is_view or op.family in precision.UNDECLARED_VIEWS


def plan(stand_ins: StandIns, call: Call) -> Kernel:
    op, source = call.op, call.inputs[0]
    if op.family == "slice_inverse":
        return layout.slice_inverse
    if not shim.unwrapped(source).is_cpu and (view := pairs.view(stand_ins, call)):
        return _as_kernel(op, view)
    if op.name in REINTERPRETING and not shim.unwrapped(source).is_cpu:
        dtype = _dtype_of_view(call)
        stand_in = stand_ins.stand_in(dtype, source.device) or stand_ins.stand_in(source.dtype, source.device)
        if dtype == source.dtype:
            return _as_kernel(op, lambda source, dtype: _view(ops.get("alias"), source))
        if stand_in is not None and op.family == "view" and _can_share_bits(stand_ins, source, dtype):
            return _as_kernel(op, functools.partial(_view_of_bits, stand_ins))
        if stand_in is not None:
            return call.kernel(functools.partial(_through_mirror, stand_ins, stand_in))
    return _as_kernel(op, functools.partial(_view, op))


def _as_kernel(op: Op, view: Kernel) -> Kernel:
    """Wrap a function that makes a view. It runs in its base's inference mode, and `live_views` learns of the view."""
    is_replayed = op.returns_a_tensor and op.family not in ("detach", *precision.UNDECLARED_VIEWS)

    def kernel(source: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        # A view is an inference tensor only if its base is, whatever the thread's mode.
        if source.is_inference() != torch.is_inference_mode_enabled():
            with memory.inference_mode(source.is_inference()):
                return view(source, *args, **kwargs)
        result = view(source, *args, **kwargs)
        if is_replayed and torch.is_grad_enabled():
            live_views.add(result)
        return result

    return kernel


def _view(op: Op, source: ShimTensor, /, *args: Any, **kwargs: Any) -> Any:
    inside = shim.content(source)
    values = inside.inner

    def adopted(inner: Tensor) -> Tensor:
        dtype = source.dtype if inner.dtype == values.dtype else inner.dtype
        # Each ShimTensor needs an inner tensor of its own, which an op in place can reshape.
        return shim.make(inside._replace(inner=inner.detach() if inner is values else inner), dtype, source.device)

    result = op.overload(values, *args, **kwargs)
    return adopted(result) if type(result) is Tensor else map_tensors(adopted, result)


#: The commonest views, by the `id` of their overloads. Their plans depend on no shape, so most calls skip the cache.
PLAIN = {
    id(op.overload): _as_kernel(op, functools.partial(_view, op))
    for op in map(ops.get, names("slice.Tensor select.int view _unsafe_view transpose.int t permute expand unsqueeze"))
}


def _dtype_of_view(call: Call) -> torch.dtype:
    if "dtype" in call.arguments:
        return call.arguments["dtype"]
    return precision.complex_dtype(call.arguments["self"].dtype)


def _can_share_bits(stand_ins: StandIns, source: Tensor, dtype: torch.dtype) -> bool:
    """Whether the device holds the very bits of both a tensor and its view in another dtype."""
    has_bits = shim.is_packed(source) or shim.unwrapped(source).dtype == source.dtype
    return has_bits and (stand_ins.packs(dtype, source.device) or stand_ins.stand_in(dtype, source.device) is None)


def _view_of_bits(stand_ins: StandIns, source: Tensor, dtype: torch.dtype) -> Tensor:
    held = packing.container(dtype) if stand_ins.packs(dtype, source.device) else dtype
    return stand_ins.adopter(dtype, source.device)(shim.unwrapped(source).view(held))


def _through_mirror(stand_ins: StandIns, stand_in: StandIn, call: Call) -> Tensor:
    source = call.arguments["self"]
    # Run the view on a meta tensor, to raise PyTorch's own error for unsuitable strides.
    call.replace(self=torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta")).run()
    mirror = Mirror(source.detach(), torch.empty(source.shape, dtype=source.dtype, device="cpu"))
    inner = call.replace(self=mirror.copy).run()
    storage = Storage(stand_ins.format(stand_in, inner.dtype, is_mirror=True), inner, mirror)
    with memory.inference_mode(source.is_inference()):
        return shim.make(Content(inner, stand_ins.dispatcher, storage), inner.dtype, source.device)


def reshape_in_place(call: Call) -> Tensor:
    """Run an op that changes a ShimTensor's shape or strides in place, such as `t_` or `resize_`."""
    tensor = call.arguments["self"]
    if shim.is_paired(tensor):
        return pairs.reshape_in_place(call)
    call.replace(**{name: map_tensors(shim.unwrapped, value) for name, value in call.arguments.items()}).run()
    shim.sync_metadata(tensor)
    return tensor


def ask_inner(call: Call) -> Any:
    """Serve an op about memory layout from the inner tensors. A tensor result is stored like the last operand."""
    last = call.inputs[-1]
    result = call.replace(**{name: map_tensors(shim.unwrapped, value) for name, value in call.arguments.items()}).run()
    if not isinstance(result, Tensor) or not isinstance(last, ShimTensor):
        return result
    inside = shim.content(last)
    storage = inside.storage and Storage(inside.storage.format._replace(is_mirror=False), result)
    return shim.make(Content(result, inside.dispatcher, storage), last.dtype, last.device)


def set_(call: Call) -> Tensor:
    tensor, source = call.arguments["self"], call.arguments.get("source")
    if not call.op.is_in_place and not call.op.outs:
        tensor = tensor.detach()
    if source is None:
        source = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    elif not isinstance(source, Tensor):  # A storage, which holds the bytes of the dtype itself.
        source = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source).view(tensor.dtype).clone()
    if (source.dtype, source.device) != (tensor.dtype, tensor.device) or not isinstance(tensor, ShimTensor):
        raise RuntimeError(f"Could not set a plain tensor, or one of another dtype or device, to a ShimTensor: {call}")
    if "size" in call.arguments:
        size, stride, offset = (call.arguments[name] for name in ("size", "stride", "storage_offset"))
        source = source.as_strided(size, stride or torch.empty(size, device="meta").stride(), offset)
    tensor.data = source
    return tensor
