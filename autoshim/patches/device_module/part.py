"""The base class of the groups of functions in a device's module."""

from __future__ import annotations

from typing import Any

import torch

from autoshim.backends.base import Backend

Device = torch.device | str | int | None


class Part:
    """A group of functions for the device module, one for each public method.

    The methods call each other through that module, so that the backend's own version is used if it has one.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._module: Any = getattr(torch, backend.device_type)

    @classmethod
    def functions(cls) -> list[str]:
        return [name for name in vars(cls) if not name.startswith("_")]

    def _resolve(self, device: Device) -> torch.device:
        """Return the device with an explicit index. Raises for an invalid index, on which a backend may crash."""
        device_type = self._backend.device_type
        if isinstance(device, str | torch.device):
            if torch.device(device).type != device_type:
                raise ValueError(f"Expected a {device_type} device, but got: {device}")
            device = torch.device(device).index
        index = self._module.current_device() if device is None else device
        if not 0 <= index < (count := self._module.device_count()):
            raise RuntimeError(f"invalid device ordinal {index}: {self._backend} has {count} device(s)")
        return torch.device(device_type, index)
