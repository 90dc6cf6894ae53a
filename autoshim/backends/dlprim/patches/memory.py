"""Allocation, copies and writes into views, which every route depends on.

The backend's elementwise kernels write at the start of the buffer whatever the output's offset, and most others refuse
a strided output. Only its copy honours both, so any other write into a view is made in a new tensor and then copied.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import require_fit, span
from autoshim.dispatch import hooks
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing import splitting
from autoshim.routing.installation import Installation
from autoshim.routing.routes import results

MAX_ELEMENTS = 2**31 - 1  #: The backend's kernels index with `int`. autoshim's own have no such limit.
_MAX_RANK = 8
_SIXTEEN_BIT = {torch.float16, torch.bfloat16}


def install(installation: Installation) -> None:
    for op in installation.table.own:
        if op.written and not op.is_memory_op:
            installation.hook(op, _through_a_copy)
        if not op.is_memory_op:
            installation.hook(op, _within_the_limit)
    installation.hook("_copy_from", _copy)
    installation.hook("empty.memory_format", _with_an_index)
    installation.take_over("empty_strided", _empty_strided)
    installation.take_over("_local_scalar_dense", _item)
    installation.take_over("set_.source_Tensor", _set)
    installation.take_over("unfold", _unfold)
    # Only the program's own calls pass the autograd key. Every view op calls `as_strided` beneath it.
    for op in map(ops.get, ("as_strided", "as_strided_copy", "as_strided_scatter")):
        installation.register_at(op.name, f"Autograd{installation.backend.key}", functools.partial(_in_bounds, op))


def _in_bounds(op: Op, tensor: Tensor, *args: Any) -> Tensor:
    """Check what the backend's `as_strided` does not. Its kernels would read past the buffer."""
    size, stride, *rest = args[op.positional.index("size") - 1 :]
    offset = rest[0] if rest else None
    if type(tensor) in (Tensor, torch.nn.Parameter) and len(size) == len(stride) and 0 not in size:
        end = (tensor.storage_offset() if offset is None else offset) + span(size, stride)
        if end * tensor.itemsize > (nbytes := tensor.untyped_storage().nbytes()):
            raise RuntimeError(f"sizes {size} and strides {stride} are out of bounds for storage of size {nbytes}")
    return hooks.kernel_at(op, dispatch.AUTOGRAD)(tensor, *args)


def _within_the_limit(call: Call, inner: Kernel) -> Kernel:
    """Raise OutOfMemoryError for a call too large for 32-bit indices, so that the router splits it.

    An overflow would lose the device.
    """
    count = splitting.largest(call)
    return inner if count <= MAX_ELEMENTS else lambda *args, **kwargs: require_fit(count, MAX_ELEMENTS, "elements")


def _through_a_copy(like: Call, inner: Kernel) -> Kernel:
    backend, op = like.backend, like.op

    def is_safe(tensor: Tensor) -> bool:
        # The random kernels write four elements at a time, even past the end of a view.
        has_neighbours = op.is_random and tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor.is_contiguous() and not tensor.storage_offset() and not has_neighbours

    def kernel(*args: Any, **kwargs: Any) -> Any:
        call = Call(backend, op, args, kwargs)
        written = ((name, call.arguments[name]) for name in op.written)
        views = {name: tensor for name, tensor in written if tensor is not None and not is_safe(tensor)}
        if not views:
            return inner(*args, **kwargs)
        wholes = {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()}
        result = call.replace(**wholes).apply(inner)
        results.deliver(list(views.values()), list(wholes.values()))
        return results.returned(call, result)

    return kernel


def _copy(call: Call, inner: Kernel) -> Kernel:
    """Wrap the backend's copy to add broadcasting, high ranks, and conversions to bool and with 16-bit floats."""

    def kernel(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
        if destination.dim() > _MAX_RANK:
            for parts in zip(source.expand(destination.shape).unbind(), destination.unbind(), strict=True):
                kernel(*parts)
        elif destination.numel():
            if destination.dtype == torch.bool != source.dtype:
                source = source != 0
            if not (source.is_cpu or destination.is_cpu) and {source.dtype, destination.dtype} & _SIXTEEN_BIT:
                if source.dtype != destination.dtype:
                    return kernel(source.cpu().to(destination.dtype), destination)
                kernel(source.resolve_neg().view(torch.int16), destination.view(torch.int16))
            else:
                inner(source.resolve_neg().expand(destination.shape), destination, non_blocking)
        return destination

    return kernel


def _with_an_index(call: Call, inner: Kernel) -> Kernel:
    """Give plain "ocl" the index 0. The backend would keep -1, which differs from "ocl:0" and has no generator."""

    def kernel(size: Sequence[int], *, device: torch.device, **options: Any) -> Tensor:
        return inner(size, device=torch.device(device.type, device.index or 0), **options)

    return kernel


def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    """`empty_strided` over the full span. The backend's kernel leaves no room for the gaps between elements."""
    return torch.empty(span(size, stride), **options).as_strided_(size, stride)


def _item(tensor: Tensor) -> Any:
    """`item` through a CPU copy, since the backend's returns a bool as an int and refuses 16-bit floats."""
    return tensor.cpu().item()


def _set(tensor: Tensor, source: Tensor) -> Tensor:
    return tensor.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _unfold(tensor: Tensor, dim: int, size: int, step: int) -> Tensor:
    """`unfold` by `as_strided`, since the backend would fall back to the CPU and so return a copy."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta").unfold(dim, size, step)
    return tensor.as_strided(like.shape, like.stride())
