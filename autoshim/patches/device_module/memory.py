"""The device module's memory statistics, such as `memory_allocated` and `mem_get_info`."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.ops.call import Call
from autoshim.patches.device_module.part import Device, Part
from autoshim.routing import advice
from autoshim.routing.installation import Installation

_ALLOCATING = ("empty", "empty_strided", "copy")
_PEAK_MARGIN = 1.01  # A reading is slow, so none is taken while the peak cannot have risen by more than this.
# The total memory to report if it is unknown. It is low, since programs size their work by it.
_ASSUMED_TOTAL = 4 << 30


class Memory(Part):
    def __init__(self, installation: Installation) -> None:
        super().__init__(installation.backend)
        self._installation = installation
        self._is_following = False
        self._peak_allocated: Counter[torch.device] = Counter()
        #: An upper bound on the allocated bytes: the last reading, plus all allocations since.
        self._bound: Counter[torch.device] = Counter()
        self._peak_reserved: Counter[torch.device] = Counter()

    def _read(self, device: torch.device) -> tuple[int, int]:
        allocated, reserved = self._backend.memory_in_use(device) or _held_by_tensors(device, self._backend)
        self._peak_allocated[device] = max(self._peak_allocated[device], allocated)
        self._bound[device] = allocated
        return allocated, reserved

    def _follow(self, device: torch.device) -> None:
        """Start tracking the peak at each allocation.

        That is slow, so it waits until a program asks for a peak. For the time before, the allocator's reserved bytes
        serve as the peak.
        """
        if self._is_following or (figures := self._backend.memory_in_use(device)) is None:
            return
        self._is_following, self._peak_allocated[device] = True, figures[1]
        for op in self._installation.hooked:
            if op.family in _ALLOCATING:
                self._installation.hook(op, self._with_a_reading)
        self._installation.router.plans.clear()

    def _with_a_reading(self, call: Call, inner: Kernel) -> Kernel:
        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            result = inner(*args, **kwargs)
            if not result.is_cpu:
                device = result.device
                self._bound[device] += result.nbytes
                if self._bound[device] > self._peak_allocated[device] * _PEAK_MARGIN:
                    self._read(device)
            return result

        return kernel

    def memory_allocated(self, device: Device = None) -> int:
        place = self._resolve(device)
        self._read(place)
        self._release(place)
        return self._read(place)[0]

    def _release(self, device: torch.device) -> None:
        """Wait for queued work, which holds the buffers of tensors that are gone."""
        try:
            self._module.synchronize(device)
            self._backend.release_memory(device)
        except RuntimeError as error:  # Waiting takes a few bytes, which a full device may not have.
            if not advice.is_out_of_memory(error, self._backend):
                raise

    def memory_reserved(self, device: Device = None) -> int:
        return self._read(self._resolve(device))[1]

    def max_memory_allocated(self, device: Device = None) -> int:
        place = self._resolve(device)
        self._follow(place)
        return max(self._module.memory_allocated(place), self._peak_allocated[place])

    def max_memory_reserved(self, device: Device = None) -> int:
        place = self._resolve(device)
        readings = self._module.memory_reserved(place), self._module.max_memory_allocated(place)
        self._peak_reserved[place] = max(self._peak_reserved[place], *readings)
        return self._peak_reserved[place]

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        place = self._resolve(device)
        self._follow(place)
        self._peak_allocated[place] = self._module.memory_allocated(place)
        self._peak_reserved[place] = 0

    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        place = self._resolve(device)
        total = self._backend.total_memory(place) or _ASSUMED_TOTAL
        self._release(place)
        reserved = self._module.memory_reserved(place)
        free = self._backend.free_memory(place, reserved)
        # As on CUDA, the allocator's cache is not free: programs add `memory_reserved() - memory_allocated()`.
        return max(total - reserved, 0) if free is None else free, total

    def empty_cache(self) -> None:
        self._release(self._resolve(None))

    def memory_stats(self, device: Device = None) -> dict[str, int]:
        """The totals of `torch.cuda.memory_stats`. Its other keys, about CUDA's own allocator, read as zero."""
        module = self._module
        allocated = module.memory_allocated(device), module.max_memory_allocated(device)
        reserved = module.memory_reserved(device), module.max_memory_reserved(device)
        stats: Counter[str] = Counter()
        for kind, figures in {"allocated": allocated, "active": allocated, "reserved": reserved}.items():
            stats[f"{kind}_bytes.all.current"], stats[f"{kind}_bytes.all.peak"] = figures
        return stats

    def memory_summary(self, device: Device = None, abbreviated: bool = False) -> str:
        return "".join(f"{key}: {size / 2**20:,.1f} MiB\n" for key, size in self._module.memory_stats(device).items())


def _held_by_tensors(device: torch.device, backend: Backend) -> tuple[int, int]:
    """Estimate the allocated and reserved bytes from the live Python tensors, for a backend that keeps no count."""
    sizes: dict[int, int] = {}
    for each in memory.live_tensors(device.type):
        if each.device == device:
            with contextlib.suppress(RuntimeError):  # Sparse, fake and wrapper tensors have no memory of their own.
                storage = each.untyped_storage()
                if storage.device == device:
                    sizes[storage.data_ptr()] = max(storage.nbytes(), sizes.get(storage.data_ptr(), 0))
    return sum(sizes.values()), sum(map(backend.allocation_size, sizes.values()))
