"""`pin_memory()` for a backend that has no pinned memory. Pinning only speeds an upload, so a plain copy serves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

_MARK = "_passes_for_pinned"


def install(installation: Installation) -> None:
    def is_ours(tensor: Tensor, device: Any = None) -> bool:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return False
        if device is None:
            return not torch.cuda.is_available()
        return torch.device(device).type == installation.backend.device_type

    def pin_memory(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Tensor:
        if not is_ours(tensor, *args, **kwargs):
            return wrapped(*args, **kwargs)
        return tensor if _is_marked(tensor) else marked(tensor.clone())

    def is_pinned(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> bool:
        return _is_marked(tensor) if is_ours(tensor, *args, **kwargs) else wrapped(*args, **kwargs)

    installation.patch(Tensor, "pin_memory", pin_memory)
    installation.patch(Tensor, "is_pinned", is_pinned)


def marked(tensor: Tensor) -> Tensor:
    """Have a CPU tensor and its views say that they are pinned."""
    setattr(tensor.untyped_storage(), _MARK, True)
    return tensor


def _is_marked(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _MARK)
