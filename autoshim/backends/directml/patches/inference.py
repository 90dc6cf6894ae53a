"""`x[...]` and other calls of `alias` on a normal tensor under `inference_mode`, which the plugin refuses.

The fix is a Python kernel for `alias`. Its result already has the class `Tensor`, so PyTorch can no longer use `alias`
to make a subclass. `as_subclass` and `Tensor.__new__` are therefore patched too. All three are installed when inference
mode is first entered.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, memory
from autoshim.backends.directml import native, records
from autoshim.routing.installation import Installation

Function = Callable[..., Any]


def install(installation: Installation) -> None:
    first = threading.Lock()

    def patch() -> None:
        if first.acquire(blocking=False):
            installation.patch(Tensor, "as_subclass", _as_subclass)
            installation.patch(Tensor, "__new__", _construct)
            installation.register_at("aten::alias", installation.backend.key, _alias)

    installation.before_inference_mode(patch)


def _alias(tensor: Tensor) -> Tensor:
    # The plugin follows the thread's mode, but a view of an inference tensor must be one too.
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        with memory.inference_mode(True):
            return native.shallow_copy(tensor)
    return native.shallow_copy(tensor)


def _as_subclass(wrapped: Function, tensor: Tensor, args: Any, kwargs: Any) -> Any:
    kind = args[0] if args else kwargs.get("cls")
    return _alias_as(kind, tensor) if _needs_help(kind, tensor) else wrapped(*args, **kwargs)


def _construct(wrapped: Function, _: Any, args: Any, kwargs: Any) -> Any:
    return _alias_as(*args) if len(args) == 2 and not kwargs and _needs_help(*args) else wrapped(*args, **kwargs)


def _needs_help(kind: Any, tensor: Any) -> bool:
    if not (isinstance(kind, type) and issubclass(kind, Tensor) and isinstance(tensor, Tensor)):
        return False
    with dispatch.no_torch_function():
        return records.is_native(tensor)


def _alias_as(kind: type[Tensor], tensor: Tensor) -> Tensor:
    with dispatch.no_torch_function():
        if not tensor.requires_grad:
            return memory.detached_as(kind, tensor)
        result = ops.get("alias")(tensor)
    result.__class__ = kind
    return result
