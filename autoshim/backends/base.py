"""What autoshim needs to know about a device backend. The defaults suit one that behaves as CUDA does."""

from __future__ import annotations

import functools
import importlib.metadata
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from autoshim._torch import memory
from autoshim._torch.dispatch import Kernel

#: The device traits that a policy can test. `half_precision` means that float16 and bfloat16 are stored in two bytes,
#: and `gpu` that the device is not a CPU.
TRAITS = ("float64", "half_precision", "gpu")


class Backend:
    #: The name of the backend's descriptor, and of its folder in this package. Empty if it has none.
    folder = ""
    #: Whether kernels that no rule names are hooked too, so that their errors can be retried and explained.
    watched = True
    #: Op families that are not hooked even if `watched` is set, because a training step calls them too often.
    trusted: frozenset[str] = frozenset()
    #: Ops whose kernel on the backend's key must not be replaced, because the methods below call it.
    reserved: frozenset[str] = frozenset()
    #: `out=` kernels that cannot be called from Python. Their functional variants are hooked instead.
    uncallable: frozenset[str] = frozenset()
    #: The ops whose kernels are at the autograd key, where they read a tensor before a subclass can unwrap it.
    above_autograd: tuple[str, ...] = ()
    #: A module with cheaper forms of the functions in `autoshim.tensor.bits`, if the backend has one.
    bit_kernels: Any = None

    #: The most bytes, and the most elements, that one tensor may have.
    max_tensor_size: float = math.inf
    #: A replayed op keeps its temporaries of up to this many bytes, for a backend whose allocations are slow.
    pooled_bytes = 0
    #: The dtypes whose buffers a replay may reuse. Kernels may rely on new buffers of other dtypes being zeroed, as
    #: DirectML's do for 64-bit values.
    reusable_dtypes: tuple[torch.dtype, ...] = (torch.bool, torch.float16, torch.bfloat16, torch.float32)

    def __init__(self, name: str, device_type: str, key: str) -> None:
        self.name = name  #: The module that loads the backend. For one of PyTorch's own devices, the device type.
        self.device_type = device_type
        self.key = key  #: Its dispatch key.
        #: Called after a read-back has synchronized a device, to raise any errors from queued checks.
        self.after_read: Callable[[torch.device], None] | None = None

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def version(self) -> str:
        if self.key != "PrivateUse1":
            return str(torch.__version__)
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return str(getattr(sys.modules.get(self.name), "__version__", "0"))

    def device(self) -> torch.device:
        """The device that a program gets by default."""
        return torch.device(self.device_type, 0)

    def adapters(self) -> list[str]:
        """The name of each device, by index."""
        name_of = self._own("get_device_name") or self._own("device_name") or str
        count = self._own("device_count")
        return [name_of(index).rstrip("\0") for index in range(count() if count else 1)]

    def memory_in_use(self, device: torch.device) -> tuple[int, int] | None:
        """The allocated and the reserved bytes, for a backend with no `memory_allocated`. None if they are unknown."""
        return None

    def allocation_size(self, size: int) -> int:
        """The bytes that the allocator takes for a storage, if the backend has no `memory_in_use`."""
        return size

    def total_memory(self, device: torch.device) -> int | None:
        """The device's memory in bytes, for a backend with no `mem_get_info`."""
        return None

    def free_memory(self, device: torch.device, reserved: int) -> int | None:
        """The bytes that can still be allocated once `reserved` are held, or None to use the total minus `reserved`."""
        return None

    def capacity(self, device: torch.device) -> int:
        """The device's memory in bytes, or 8 GiB if the backend does not report it."""
        tell = self._own("mem_get_info")
        return (tell(device)[1] if tell else self.total_memory(device)) or 8 << 30

    def _own(self, name: str) -> Any:
        """A function of the device's module, unless it is one that the `device_module` patch has added."""
        function = getattr(getattr(torch, self.device_type, None), name, None)
        return None if (getattr(function, "__module__", None) or "").startswith("autoshim.") else function

    def has_trait(self, trait: str, device: torch.device) -> bool:
        """Whether a device has one of `TRAITS`."""
        return True

    @staticmethod
    def load_corrections() -> None:
        """Import the backend's corrections, which enters them in the table of implementations."""

    def original_kernels(self) -> Mapping[str, Kernel]:
        """By op name, equivalents of kernels that hooks replace. Before 2.9, torch cannot call a replaced kernel."""
        return {}

    def adapt(self, call: Any, kernel: Kernel) -> Kernel:
        """The innermost layer of a plan: wrap one of the backend's own kernels so that a hook can call it safely."""
        return kernel

    def buffer_of(self, tensor: Tensor) -> int:
        """An id of the tensor's buffer. Two live tensors have the same id exactly if they share a buffer."""
        return memory.storage_address(tensor)

    def offset_of(self, tensor: Tensor) -> int | None:
        """A tensor's storage offset, or None if offset, sizes and strides do not describe it, as with a neg bit."""
        return None if tensor.is_neg() or tensor.is_conj() else int(tensor.storage_offset())

    def offsets_of(self, tensors: Sequence[Tensor]) -> tuple[int | None, ...]:
        """`offset_of` for each tensor. Every replay calls this, so a backend may override it for speed."""
        if any(map(Tensor.is_neg, tensors)) or any(map(Tensor.is_conj, tensors)):
            return tuple(map(self.offset_of, tensors))
        return tuple(map(Tensor.storage_offset, tensors))  # type: ignore[arg-type]

    def is_written_alone(self, tensor: Tensor) -> bool:
        """Whether a write to the tensor needs no follow-up. It does need one if some of its views are copies."""
        return True

    def allocator(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Kernel:
        """Return a fast function that allocates an uninitialized tensor with this layout."""
        return functools.partial(torch.empty_strided, size, stride, dtype=dtype, device=device)

    @property
    def slices_are_copies(self) -> bool:
        """Whether a view at an offset is a copy that follows its base, so that C++ sees no storage offset."""
        return self.viewer(0, (1,), (1,), offset=1) is None

    def viewer(
        self, base_offset: int, size: Sequence[int], stride: Sequence[int], offset: int
    ) -> tuple[Kernel, tuple[Any, ...]] | None:
        """A function that makes this view, and its arguments after the base. None if one call cannot make the view."""
        return Tensor.as_strided, (size, stride, offset)

    def fuse(self, graph: GraphModule) -> None:
        """Replace nodes of a graph from `torch.compile` with calls of the backend's fused kernels."""

    def combine(self, steps: list[Any]) -> Iterable[Any]:
        """Rewrite the steps of a compiled graph's recording, so that launches which are independent share a kernel."""
        return steps

    def synchronize(self, device: torch.device) -> bool:
        """Wait for the device's queued work, or return False if the backend has no way to."""
        wait = self._own("synchronize")
        if wait is not None:
            wait(device)
        return wait is not None

    def release_memory(self, device: torch.device) -> None:
        """Wait for queued work, so that the temporaries which it holds are freed."""
        self.synchronize(device)

    def host_generator(self, generator: torch.Generator | None) -> torch.Generator | None:
        """A CPU generator seeded by a draw from a device generator. A CPU generator or None is returned unchanged."""
        if generator is None or generator.device.type == "cpu":
            return generator
        seed = torch.randint(2**31 - 1, (), generator=generator, device=generator.device, dtype=torch.int32)
        return torch.Generator().manual_seed(int(seed))

    def to_host(self, tensor: Tensor) -> tuple[Tensor, int]:
        """Return an exact copy on the CPU, and the number of bytes transferred."""
        return tensor.cpu(), tensor.nbytes

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return an exact copy of a CPU tensor on the device."""
        return tensor.contiguous().to(device)

    def write(self, destination: Tensor, source: Tensor) -> None:
        """Copy into a device tensor and its aliases. `source` has the same shape and dtype, and may be on the CPU."""
        destination.copy_(source)

    def resize(self, tensor: Tensor, shape: Sequence[int]) -> None:
        """Give an `out=` tensor a new shape. Its values need not survive."""
        tensor.resize_(tuple(shape))


def require_fit(size: int, limit: float, unit: str) -> None:
    """Raise CUDA's OutOfMemoryError for a tensor past a backend's limit. Applications catch it and use tiles."""
    if size > limit:
        raise torch.cuda.OutOfMemoryError(
            f"A tensor of {size:,} {unit} is past the backend's limit of {limit:,} {unit} for one tensor."
        )


def span(size: Sequence[int], stride: Sequence[int]) -> int:
    """The number of storage elements from a view's first element to its last, gaps included."""
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def is_expanded(size: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether a view repeats its elements along an axis, as the result of `expand` does."""
    return any(length > 1 and not step for length, step in zip(size, stride, strict=True))


def merged_axes(axes: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """Merge adjacent axes where every tensor's strides allow it. Each axis is (size, stride of each tensor, ...)."""
    merged: list[tuple[int, ...]] = []
    for size, *strides in axes:
        if merged and all(outer == step * size for outer, step in zip(merged[-1][1:], strides, strict=True)):
            merged[-1] = (merged[-1][0] * size, *strides)
        elif size != 1:
            merged.append((size, *strides))
    return merged
