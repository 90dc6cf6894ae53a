"""The three ops that the backend implements above autograd.

At the autograd key, `linear`, `relu` and `max_pool2d` run before `__torch_dispatch__`, so they read a subclass's memory
as their own. They have no second derivative, and the pool ignores NaN and minus infinity. This patch builds them from
other ops instead.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from autoshim import ops
from autoshim._torch import dispatch, dynamo
from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call
from autoshim.rewrites.basics import per_axis
from autoshim.routing.installation import Installation

Sizes = list[int] | tuple[int, ...]


def install(installation: Installation) -> None:
    composite = dispatch.kernel_at(ops.get("linear").overload, dispatch.IMPLICIT)
    installation.take_over("linear", lambda *args: composite(*args))
    installation.take_over("relu", lambda tensor: tensor.clone().relu_())
    installation.hook("max_pool2d", _pool)

    def trace_as_on_the_cpu(_: object) -> None:
        """Have Dynamo trace the CPU's autograd kernels for these ops, since their hooks cannot take fake tensors."""
        for overload in (ops.get(name).overload for name in installation.backend.above_autograd):
            key, kernel = f"Autograd{installation.backend.key}", dispatch.kernel_at(overload, "AutogradCPU")
            installation.undo.enter_context(dynamo.tracing_the_composite(overload, key, kernel))

    installation.after_import(dispatch.COMPILER, trace_as_on_the_cpu)


def _pool(call: Call, inner: Kernel) -> Kernel:
    op = call.op

    def kernel(
        images: Tensor,
        size: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
        ceil: bool = False,
    ) -> Tensor:
        settings = [per_axis(each, 2) for each in (size, stride or size, padding, dilation)]
        shape = op(torch.empty(images.shape, device="meta"), *settings, ceil).shape
        for dim in (-1, -2):  # The last axis first, so that the first of equals gets the gradient.
            images = _pool_along(images, dim, shape[dim], *(setting[dim] for setting in settings))
        return images.contiguous()

    return kernel


def _pool_along(images: Tensor, dim: int, count: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
    span = (count - 1) * stride + 1
    after = max(span + (size - 1) * dilation - padding - images.shape[dim], 0)
    lowest = -torch.inf if images.is_floating_point() else torch.iinfo(images.dtype).min
    rows = pad(images.transpose(dim, -1), (padding, after), value=lowest)
    best = rows[..., :span:stride]
    for start in range(dilation, size * dilation, dilation):
        tap = rows[..., start : start + span : stride]
        best = torch.where((tap > best) | (tap != tap), tap, best)
    return best.transpose(dim, -1)
