"""Counting, describing and selecting devices."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from autoshim.patches.device_module.part import Device, Part


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int


class Queries(Part):
    _current: int | None = None

    def is_available(self) -> bool:
        return self._module.device_count() > 0

    def device_count(self) -> int:
        return len(self._backend.adapters())

    def current_device(self) -> int:
        return self._backend.device().index if self._current is None else self._current

    def set_device(self, device: Device) -> None:
        if not (isinstance(device, int) and device < 0):
            self._current = self._resolve(device).index

    @contextlib.contextmanager
    def device(self, device: Device) -> Iterator[None]:
        earlier = self._module.current_device()
        self._module.set_device(device)
        try:
            yield
        finally:
            self._module.set_device(earlier)

    def get_device_name(self, device: Device = None) -> str:
        return self._backend.adapters()[self._resolve(device).index]

    def get_device_properties(self, device: Device = None) -> DeviceProperties:
        index = self._resolve(device).index
        return DeviceProperties(self._module.get_device_name(index), self._module.mem_get_info(index)[1])

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        """Return False, so that programs choose float16, which is faster than bfloat16 emulated by a stand-in."""
        return False

    def synchronize(self, device: Device = None) -> None:
        """Read one value back, which waits for all queued work."""
        self._backend.to_host(torch.empty(1, dtype=torch.float32, device=self._resolve(device)))
