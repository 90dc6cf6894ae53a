"""The device's CUDA properties, and the part of CUDA's runtime that programs call directly."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import torch

#: Libraries choose dtypes and kernels by the compute capability. 7.0 is the lowest at which they use float16, and is
#: too low for bfloat16 and flash attention.
CAPABILITY = 7, 0
#: The versions to report if this build of torch has no CUDA. They are those of torch 2.4.1's Linux wheel.
CUDA_VERSION, CUDNN_VERSION = "12.1", 90100


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns.

    Only the name and the memory are the real device's. The other fields have a modest GPU's values, since libraries
    divide by them.
    """

    name: str
    total_memory: int
    gcnArchName: str  # CUDA repeats the name here.
    uuid: UUID
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 96 << 10
    shared_memory_per_multiprocessor: int = 96 << 10
    L2_cache_size: int = 2 << 20
    clock_rate: int = 1_500_000  # In kHz, as is the next.
    memory_clock_rate: int = 7_000_000
    memory_bus_width: int = 128
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


class Runtime:
    """What `torch.cuda.cudart()` returns. `cudaHostRegister` does nothing, since pinning only speeds up uploads."""

    cudaError = enum.IntEnum("cudaError", {"success": 0})

    def _succeed(self, *args: Any) -> int:
        return self.cudaError.success

    cudaHostRegister = cudaHostUnregister = cudaProfilerStart = cudaProfilerStop = _succeed

    def cudaMemGetInfo(self, device: int) -> tuple[int, int]:
        return torch.cuda.mem_get_info(device)
