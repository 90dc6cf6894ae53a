"""`memory_format=torch.channels_last` on a backend that refuses it.

A memory format is a hint about speed that changes no value, so the request gets an ordinary contiguous tensor: the
layout that such a backend's kernels want.
"""

from __future__ import annotations

import torch

from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def install(installation: Installation) -> None:
    # The other ops that take a memory format, such as `zeros_like`, hand it on to one of these.
    for name in ("_to_copy", "clone", "empty_like", "empty.memory_format"):
        installation.hook(name, _without_the_hint)


def _without_the_hint(call: Call, inner: Kernel) -> Kernel:
    layout, like = call.arguments["memory_format"], call.arguments.get("self")
    if layout not in _RANKS or call.device.type == "cpu":
        return inner
    if len(call.arguments["size"] if like is None else like.shape) != _RANKS[layout]:
        raise RuntimeError(f"required rank {_RANKS[layout]} tensor to use {layout} format")
    return lambda *args, **options: inner(*args, **options | {"memory_format": torch.contiguous_format})
