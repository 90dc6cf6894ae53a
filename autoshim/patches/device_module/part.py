"""The base class of the groups of functions in a device's module."""

from __future__ import annotations

from typing import Any

import torch

from autoshim.backends.base import Backend

Device = torch.device | str | int | None


class Part:
    """Its public methods are functions for the device's module. They call each other through that module, where the
    backend may have a better one of its own.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._module: Any = getattr(torch, backend.device_type)

    @classmethod
    def functions(cls) -> list[str]:
        return [name for name in vars(cls) if not name.startswith("_")]

    def _resolve(self, device: Device) -> torch.device:
        """The device with its index. One that does not exist is refused here, since a backend may crash on it."""
        device_type = self._backend.device_type
        if isinstance(device, str | torch.device):
            if torch.device(device).type != device_type:
                raise ValueError(f"Expected a {device_type} device, but got: {device}")
            device = torch.device(device).index
        index = self._module.current_device() if device is None else device
        if not 0 <= index < (count := self._module.device_count()):
            raise RuntimeError(f"invalid device ordinal {index}: {self._backend} has {count} device(s)")
        return torch.device(device_type, index)
