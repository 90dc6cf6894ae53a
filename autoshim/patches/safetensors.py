"""Loading safetensors onto a device whose name the library refuses: read on the CPU, then move each tensor."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from autoshim.routing.installation import Installation


def install(installation: Installation, translate: Callable[[Any], Any] = lambda device: device) -> None:
    device_type = installation.backend.device_type

    def safe_open(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        options = dict(zip(("filename", "framework", "device"), args, strict=False), **kwargs)
        device = translate(options.pop("device", None))
        if isinstance(device, int) and not torch.cuda.is_available():  # transformers passes on only the index.
            device = torch.device(device_type, device)
        if len(args) > 3 or str(device).partition(":")[0] != device_type:
            return wrapped(*args, **kwargs)
        return _File(wrapped(**options), torch.device(device))

    def patch_every_copy(library: ModuleType) -> None:
        # Patch `safe_open` in every module that has imported it by name. It is a Rust class, and cannot be changed in
        # place.
        original = _unwrapped(library.safe_open)
        for module in list(sys.modules.values()):
            found = vars(module).get("safe_open") if isinstance(module, ModuleType) else None
            if found is not None and _unwrapped(found) is original:
                installation.patch(module, "safe_open", safe_open)

    installation.after_import("safetensors", patch_every_copy)


def _unwrapped(value: Any) -> Any:
    """Follow `__wrapped__` to the end. From Python 3.11.9, `inspect.unwrap` stops at the proxy of a class."""
    return _unwrapped(value.__wrapped__) if hasattr(value, "__wrapped__") else value


class _Reader(wrapt.ObjectProxy):
    def __init__(self, wrapped: Any, device: torch.device) -> None:
        super().__init__(wrapped)
        self._self_device = device

    def _move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._self_device)


class _Slice(_Reader):
    def __getitem__(self, index: Any) -> Tensor:
        return self._move(self.__wrapped__[index])


class _File(_Reader):
    def __enter__(self) -> _File:
        self.__wrapped__.__enter__()
        return self

    def get_tensor(self, name: str) -> Tensor:
        return self._move(self.__wrapped__.get_tensor(name))

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.__wrapped__.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self.__wrapped__.get_slice(name), self._self_device)
