"""`memory_format=torch.channels_last` on a backend that refuses it.

A memory format is a hint about speed that changes no value, so the request gets an ordinary contiguous tensor: the
layout that such a backend's kernels want.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.ops import Op

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def install(installation: Installation) -> None:
    # The other ops that take a memory format, such as `zeros_like`, hand it on to one of these.
    for name in ("_to_copy", "clone", "empty_like", "empty.memory_format"):
        installation.hook(name, _without_the_hint)


def _without_the_hint(op: Op, inner: Kernel) -> Kernel:
    def kernel(like: Any, **options: Any) -> Tensor:
        layout = options.get("memory_format")
        if layout in _RANKS and (options.get("device") or like.device).type != "cpu":
            if len(like.shape if isinstance(like, Tensor) else like) != _RANKS[layout]:
                raise RuntimeError(f"required rank {_RANKS[layout]} tensor to use {layout} format")
            options["memory_format"] = torch.contiguous_format
        return inner(like, **options)

    return kernel
