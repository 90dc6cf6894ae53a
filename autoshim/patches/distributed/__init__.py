"""`torch.distributed`, DistributedDataParallel and DataParallel on device tensors. Gloo does the work, on the host."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autoshim._torch import devices
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    _use_one_device(installation)
    # Skip a backend that has its own collectives.
    if dist.is_available() and installation.backend.device_type not in dist.Backend.default_device_backend_map:
        from autoshim.patches.distributed import batch_norm, collectives, reducer  # They import `torch.distributed`.

        _serve_with_gloo(installation)
        collectives.install(installation)
        reducer.install(installation)
        batch_norm.install(installation)


def _serve_with_gloo(installation: Installation) -> None:
    device_type = installation.backend.device_type

    def new_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        if not torch.cuda.is_available():
            given.pop("device_id", None)  # Only NCCL uses `device_id`.
            if not given.get("backend") and not dist.is_initialized():
                given["backend"] = "gloo"
        return wrapped(**given)

    for owner in (dist, dist.distributed_c10d):
        installation.patch(owner, "init_process_group", new_group)
        installation.patch(owner, "new_group", new_group)
    served = dist.Backend.backend_capability["gloo"]
    served.append(device_type)
    installation.undo.callback(served.remove, device_type)


def _use_one_device(installation: Installation) -> None:
    """Limit DataParallel to one device, since its copies between devices are implemented only for CUDA."""
    device_type = installation.backend.device_type

    def initialize(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        if devices.available_device_type() == device_type:
            given["device_ids"] = (given.get("device_ids") or [installation.backend.device()])[:1]
        wrapped(**given)

    def scatter(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        targets, _, _, tensor = args
        if len(targets) > 1 or devices.available_device_type() != device_type:
            return wrapped(*args, **kwargs)
        (target,) = targets
        return (tensor.to(torch.device(device_type, target) if isinstance(target, int) else target),)

    installation.patch(nn.DataParallel, "__init__", initialize)
    installation.patch(*devices.SCATTER, scatter)
