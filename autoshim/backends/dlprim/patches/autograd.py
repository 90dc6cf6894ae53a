"""The three ops that the backend implements above autograd.

There they come before tensor subclasses, whose memory they then read as their own, and their gradients cannot be
differentiated again. PyTorch's own definitions reach kernels that the backend has, other than for pooling.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.call import Call
from autoshim.ops import Op

if TYPE_CHECKING:
    from autoshim.installation import Installation


def install(installation: Installation) -> None:
    installation.hook("linear", lambda op, inner: _composite(op), needs_inner=False)
    installation.hook("relu", lambda op, inner: lambda tensor: tensor.clone().relu_(), needs_inner=False)
    installation.hook("max_pool2d", _pool)


def _composite(op: Op) -> Kernel:
    return dispatch.kernel_at(op.overload, dispatch.IMPLICIT)


def _pool(op: Op, inner: Kernel) -> Kernel:
    composite = _composite(op)

    def kernel(images: Tensor, *args: Any) -> Tensor:
        options = Call(None, op, (images, *args), {}).arguments  # type: ignore[arg-type]
        is_ordinary = type(images) is Tensor and images.dtype == torch.float32 and images.dim() == 4 and images.numel()
        has_both_axes = all(len(options[name]) != 1 for name in ("kernel_size", "stride", "padding", "dilation"))
        is_supported = is_ordinary and has_both_axes and max(options["dilation"]) == 1 and not options["ceil_mode"]
        return (inner if is_supported else composite)(images, *args)

    return kernel
