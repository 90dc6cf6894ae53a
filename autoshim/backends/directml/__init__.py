"""Microsoft's torch-directml."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.backends.directml import (
    aliasing,
    allocation,
    bits,
    copying,
    corrections,
    inner_views,
    memory,
    mirrors,
    native,
    outputs,
    queue,
    records,
    resizing,
)
from autoshim.dispatch import implementations
from autoshim.ops.call import Call

_ALWAYS_HELD = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32}
)


class DirectML(Backend):
    folder = "directml"
    max_tensor_size = native.MAX_BYTES
    pooled_bytes = 1 << 16
    bit_kernels = bits
    reserved = outputs.SELECTING.union(native.reserved)
    uncallable = outputs.UNCALLABLE | outputs.CALLED_BY_THE_CPU

    @staticmethod
    def load_corrections() -> None:
        implementations.load(corrections)

    def device(self) -> torch.device:
        return sys.modules[self.name].device()

    def has_trait(self, trait: str, device: torch.device) -> bool:
        return trait != "float64" or native.has_float64(device)

    def adapters(self) -> list[str]:
        plugin = sys.modules[self.name]
        return [plugin.device_name(index).rstrip("\0") for index in range(plugin.device_count())]

    def memory_in_use(self, device: torch.device) -> tuple[int, int] | None:
        allocated, reserved = memory.in_use(device.index)
        return (allocated, reserved) if reserved else None

    def free_memory(self, device: torch.device, reserved: int) -> int | None:
        return memory.free(device.index, reserved)

    def total_memory(self, device: torch.device) -> int | None:
        return memory.total(device.index)

    def release_memory(self, device: torch.device) -> None:
        queue.release(device)

    def original_kernels(self) -> Mapping[str, Kernel]:
        return {
            "aten::empty.memory_format": native.allocate,
            "aten::empty_strided": native.empty_strided,
            "aten::copy_": copying.copy_,
            # With these, the ops can be hooked on the backend's key. A hook above it would also slow CPU tensors, in
            # most training steps.
            "aten::ones_like": native.ones_like,
            "aten::mse_loss_backward": native.mse_loss_backward,
            "aten::relu": native.relu,
        }

    def adapt(self, call: Call, kernel: Kernel) -> Kernel:
        kernel = inner_views.unhooked(call, kernel)
        return outputs.guard(call, kernel) if call.written and not call.op.is_memory_op else kernel

    def buffer_of(self, tensor: Tensor) -> int:
        return records.locate(tensor).buffer

    def offset_of(self, tensor: Tensor) -> int | None:
        if tensor.is_neg() or (mirrors.by_buffer and mirrors.is_mirrored(tensor)):
            return None
        return records.locate(tensor).offset if records.is_window(tensor) else 0

    def offsets_of(self, tensors: Sequence[Tensor]) -> tuple[int | None, ...]:
        if aliasing.has_windows() or any(map(Tensor.is_neg, tensors)):
            return tuple(map(self.offset_of, tensors))
        return (0,) * len(tensors)

    def is_written_alone(self, tensor: Tensor) -> bool:
        return not aliasing.has_windows() or not aliasing.is_anchored(records.locate(tensor).buffer)

    def allocator(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Kernel:
        return allocation.allocator(size, stride, dtype, device)

    def viewer(
        self, base_offset: int, size: Sequence[int], stride: Sequence[int], offset: int
    ) -> tuple[Kernel, tuple[Any, ...]] | None:
        return None if base_offset or offset else (native.alias, (tuple(size), tuple(stride)))

    def to_host(self, tensor: Tensor) -> tuple[Tensor, int]:
        # A rule on a composite op can be given a wrapper subclass. A ShimTensor counts its own bytes.
        if not records.is_native(tensor):
            return tensor.cpu(), 0
        copy = copying.download(tensor)
        return copy, copy.untyped_storage().nbytes()

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.dtype in _ALWAYS_HELD and tensor.layout == torch.strided:
            return copying.upload(tensor, device)
        return super().to_device(tensor, device)  # The dtype or layout may need a stand-in.

    def write(self, destination: Tensor, source: Tensor) -> None:
        if source is destination:  # A formula has written its `out=` itself.
            return
        if not all(tensor.is_cpu or records.is_native(tensor) for tensor in (destination, source)):
            return super().write(destination, source)
        copying.copy(destination, source)

    def resize(self, tensor: Tensor, shape: Sequence[int]) -> None:
        if not records.is_native(tensor):
            return super().resize(tensor, shape)
        resizing.resize(tensor, shape)


BACKEND = DirectML
