"""Making every write land in its destination, exactly, and reach the destination's aliases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, copying, native, outputs
from autoshim.backends.directml.records import is_window

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    for name, kernel in _KERNELS.items():
        installation.take_over(name, kernel)


def fill_(tensor: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=tensor.dtype, device="cpu")
    elif value.dim():
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    copying.copy(tensor, value)
    return tensor


def zero_(tensor: Tensor) -> Tensor:
    is_plain = tensor.numel() and tensor.is_contiguous() and tensor.dim() <= native.MAX_RANK
    if not is_plain or is_window(tensor) or not copying.is_movable(tensor):
        return fill_(tensor, 0)
    native.clear(tensor)
    aliasing.announce_write(tensor)
    return tensor


_KERNELS: dict[str, Kernel] = {
    "aten::copy_": copying.copy_,
    "aten::_copy_from_and_resize": lambda source, destination: outputs.store(destination, source),
    "aten::fill_.Scalar": fill_,
    "aten::fill_.Tensor": fill_,
    "aten::zero_": zero_,
}
