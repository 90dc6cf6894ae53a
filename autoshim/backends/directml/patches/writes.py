"""Making every write land in its destination, exactly, and reach the destination's aliases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, copying, native
from autoshim.ops import Op

if TYPE_CHECKING:
    from autoshim.installation import Installation


def install(installation: Installation) -> None:
    for name, kernel in _KERNELS.items():
        installation.hook(name, lambda op, inner, kernel=kernel: kernel, needs_inner=False)  # type: ignore[misc]
    for op in installation.table.own:
        if op.written and not op.is_plumbing and op.name not in _KERNELS:
            installation.hook(op, _guard)


def copy_(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if 0 in destination.stride() and aliasing.span(destination.shape, destination.stride()) < destination.numel():
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )
    copying.copy(destination, source)
    return destination


def copy_from_and_resize(source: Tensor, destination: Tensor) -> Tensor:
    if destination.is_cpu:
        destination.resize_(source.shape)
    else:
        aliasing.resize(destination, source.shape)
    return copy_(destination, source)


def fill_(tensor: Tensor, value: Any = 0) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=tensor.dtype, device="cpu")
    elif value.dim():
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    copying.copy(tensor, value)
    return tensor


_KERNELS: dict[str, Kernel] = {
    "aten::copy_": copy_,
    "aten::_copy_from_and_resize": copy_from_and_resize,
    "aten::fill_.Scalar": fill_,
    "aten::fill_.Tensor": fill_,
    "aten::zero_": fill_,
}


def _guard(op: Op, inner: Kernel) -> Kernel:
    """Give a kernel only destinations that it can write, and move its results to where they belong.

    Some kernels ignore their destination's strides, some put their result in a new tensor and return that, and none
    writes a window of 64-bit values exactly.
    """
    positions = {name: position for position, name in enumerate(op.positional)}
    # Where each destination is among the arguments, and where among the results if it is one.
    slots = [
        (positions.get(name, name), op.returned.index(name) if name in op.returned else None) for name in op.written
    ]
    many = len(op.returned) > 1

    def kernel(*args: Any, **kwargs: Any) -> Any:
        pending = []
        for slot, index in slots:
            wanted = given = kwargs[slot] if isinstance(slot, str) else args[slot]
            if not isinstance(wanted, Tensor) or wanted.is_cpu:
                continue
            if not wanted.is_contiguous() or (aliasing.anchors and aliasing.is_window(wanted)):
                if slot in op.outs:
                    given = kwargs[slot] = native.empty(wanted.shape, wanted.dtype, wanted.device)
                else:
                    given = copying.packed(wanted, wanted.dtype)
                    args = (*args[:slot], given, *args[slot + 1 :])
            pending.append((wanted, given, index))

        result = inner(*args, **kwargs)

        for wanted, given, index in pending:
            written = given if index is None else result[index] if many else result
            if written is not wanted:
                with dispatch.no_torch_function():
                    copy_from_and_resize(written, wanted)
                if index is not None:
                    result = (*result[:index], wanted, *result[index + 1 :]) if many else wanted
            elif aliasing.anchors:
                aliasing.announce_write(wanted)
        return result

    return kernel
