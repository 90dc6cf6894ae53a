"""Adapting the backend's batch norm kernels to PyTorch's arguments and results.

The backend saves the batch's variance for backward, where PyTorch saves its inverse square root. A rule that rerouted
only the forward or only the backward would train wrongly, so both kernels are wrapped to use PyTorch's form.
"""

from __future__ import annotations

from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    installation.hook("native_batch_norm", _forward)
    installation.hook("native_batch_norm_backward", _backward)


def _per_channel(tensor: Tensor | None, default: float, images: Tensor) -> Tensor:
    return images.new_full(images.shape[1:2], default) if tensor is None else tensor.contiguous()


def _forward(call: Call, inner: Kernel) -> Kernel:
    def kernel(
        images: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        given = zip((weight, bias, running_mean, running_var), (1, 0, 0, 1), strict=True)
        state = [_per_channel(tensor, default, images) for tensor, default in given]
        result, mean, variance = inner(images, *state, training, momentum, eps)
        if not training:
            return result, images.new_empty(0), images.new_empty(0)
        return result, mean, (variance + eps).sqrt().reciprocal()

    return kernel


def _backward(call: Call, inner: Kernel) -> Kernel:
    def kernel(
        grad: Tensor,
        images: Tensor,
        weight: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        training: bool,
        eps: float,
        wanted: list[bool],
    ) -> tuple[Tensor | None, ...]:
        if training:
            statistics = mean.contiguous(), inverse_std.pow(-2) - eps
        else:
            statistics = _per_channel(running_mean, 0, images), _per_channel(running_var, 1, images)
        weight = _per_channel(weight, 1, images)
        return inner(grad.contiguous(), images.contiguous(), weight, *statistics, *statistics, training, eps, wanted)

    return kernel
