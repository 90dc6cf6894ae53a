"""`SyncBatchNorm` built from a differentiable all-reduce, since PyTorch has its kernels only for CUDA."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autoshim._torch import devices
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    def apply(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Tensor:
        is_ours = args[0].device.type == installation.backend.device_type
        return (_normalize if is_ours else wrapped)(*args, **kwargs)

    installation.patch(*devices.SYNC_BATCH_NORM, apply)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group, total = group, tensor.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(gradient, context.group), None


def _normalize(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: Any,
    world_size: int,
) -> Tensor:
    values = source.to(torch.promote_types(source.dtype, torch.float32))
    axes, per_channel = [0, *range(2, source.dim())], (-1, *[1] * (source.dim() - 2))
    counted = torch.tensor(source.numel() // source.shape[1], device="cpu")
    dist.all_reduce(counted, group=group)
    count = int(counted)
    mean = _SumOverProcesses.apply(values.sum(axes), group) / count
    centered = values - mean.view(per_channel)
    squares = _SumOverProcesses.apply((centered * centered).sum(axes), group)
    if running_mean is not None and running_var is not None:
        for running, seen in ((running_mean, mean), (running_var, squares / (count - 1))):
            running.detach().lerp_(seen.detach().to(running.dtype), momentum)
    result = centered * torch.rsqrt(squares / count + eps).view(per_channel)
    result = result if weight is None else result * weight.view(per_channel)
    return (result if bias is None else result + bias.view(per_channel)).to(source.dtype)
