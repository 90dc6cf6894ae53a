"""Allocation, copies and writes into views, on which every route stands.

The backend's elementwise kernels write at the start of the buffer whatever the output's offset, and most others refuse
a strided output. Only its copy honours both, so any other write into a view is made in a new tensor and then copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.call import Call
from autoshim.ops import Op

if TYPE_CHECKING:
    from autoshim.installation import Installation


def install(installation: Installation) -> None:
    for op in installation.table.own:
        if op.written and not op.is_plumbing:
            installation.hook(op, _through_a_copy)
    installation.hook("_copy_from", _copy)
    installation.hook("empty_strided", _allocate)
    installation.hook("_local_scalar_dense", lambda op, inner: lambda tensor: tensor.cpu().item(), needs_inner=False)
    installation.hook("set_.source_Tensor", lambda op, inner: _set, needs_inner=False)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.storage_offset()


def _through_a_copy(op: Op, inner: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        call = Call(None, op, args, kwargs)  # type: ignore[arg-type]
        written = ((name, call.arguments[name]) for name in op.written)
        views = {name: tensor for name, tensor in written if tensor is not None and not _is_whole(tensor)}
        if not views:
            return inner(*args, **kwargs)
        wholes = {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()}
        result = call.replace(**wholes).apply(inner)
        for name, view in views.items():
            view.resize_(wholes[name].shape) if view.shape != wholes[name].shape else None
            view.copy_(wholes[name])
        results = result if len(op.returned) > 1 else (result,)
        returned = tuple(views.get(owner, value) for owner, value in zip(op.returned, results, strict=True))
        return returned if len(returned) > 1 else returned[0]

    return kernel


def _copy(op: Op, inner: Kernel) -> Kernel:
    """The backend's copy neither broadcasts nor knows that a bool is 0 or 1."""

    def kernel(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
        if destination.numel():
            if destination.dtype == torch.bool != source.dtype:
                source = source != 0
            inner(source.resolve_neg().expand(destination.shape), destination, non_blocking)
        return destination

    return kernel


def _allocate(op: Op, inner: Kernel) -> Kernel:
    """The backend leaves no room for the gaps between strided elements."""

    def kernel(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
        outline = torch.empty_strided(size, stride, dtype=torch.uint8, device="meta")
        return inner((outline.untyped_storage().nbytes(),), (1,), **options).as_strided_(size, stride)

    return kernel


def _set(tensor: Tensor, source: Tensor) -> Tensor:
    return tensor.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())
