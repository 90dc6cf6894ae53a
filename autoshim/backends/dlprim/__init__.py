"""pytorch_dlprim, the OpenCL backend that programs import as `pytorch_ocl`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from autoshim._torch.dispatch import Kernel
from autoshim.backends import spares
from autoshim.backends.base import Backend
from autoshim.backends.dlprim import corrections, loader
from autoshim.dispatch import implementations

if TYPE_CHECKING:
    from autoshim.backends.dlprim.kernels.queue import Queue

DEVICE_TYPE = "ocl"


class Dlprim(Backend):
    folder = "dlprim"
    above_autograd = ("linear", "relu", "max_pool2d")
    reusable_dtypes = (*Backend.reusable_dtypes, torch.int32, torch.int64)

    @staticmethod
    def load_corrections() -> None:
        implementations.load(corrections)

    def queue(self, device: torch.device) -> Queue | None:
        """The command queue for autoshim's OpenCL kernels, or None. The `dlprim.kernels` patch replaces this method."""
        return None

    def allocator(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Kernel:
        if (queue := self.queue(device)) is None:
            return super().allocator(size, stride, dtype, device)
        return queue.allocator(torch.empty_strided(size, stride, dtype=dtype, device="meta"))

    def adapters(self) -> list[str]:
        return [device.name for device in loader.devices()]

    def has_trait(self, trait: str, device: torch.device) -> bool:
        if trait == "half_precision":
            return self.queue(device) is not None
        return trait != "gpu" or not loader.devices()[device.index or 0].is_cpu

    def total_memory(self, device: torch.device) -> int | None:
        return loader.devices()[device.index or 0].total_memory

    def allocation_size(self, size: int) -> int:
        return 1 << (size - 1).bit_length()

    def release_memory(self, device: torch.device) -> None:
        """Empty the backend's cache, in which it keeps every freed buffer even when the device is full."""
        spares.release()
        sys.modules[self.name].impl_empty_cache()


BACKEND = Dlprim
