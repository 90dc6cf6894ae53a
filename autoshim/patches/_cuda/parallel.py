"""DataParallel, DistributedDataParallel and NCCL, as far as one device and gloo can stand in for them."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as dist
from torch import nn

from autoshim.patches._cuda.alias import Alias


def install(alias: Alias) -> None:
    def data_parallel(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        return wrapped(**given | {"device_ids": [alias.device], "output_device": None})

    def distributed(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        return wrapped(**given | {"device_ids": given.get("device_ids") and [alias.device], "output_device": None})

    def new_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        if "nccl" in str(given.get("backend")).lower():
            given |= {"backend": "gloo", "pg_options": None}
        return wrapped(**given)

    alias.patch(nn.DataParallel, "__init__", data_parallel)
    alias.patch(nn.parallel, "data_parallel", data_parallel)
    if dist.is_available():
        alias.patch(nn.parallel.DistributedDataParallel, "__init__", distributed)
        alias.answer(dist, "is_nccl_available", True, False)
        for owner in (dist, dist.distributed_c10d):
            alias.patch(owner, "init_process_group", new_group)
            alias.patch(owner, "new_group", new_group)
