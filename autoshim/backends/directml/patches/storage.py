"""Functions that access a tensor's memory: the plugin's fused functions, `data_ptr` and `untyped_storage`.

Libraries call the last two to find shared weights and their sizes. The results here support only that.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import framework, memory, proxies
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, existing_views, mirrors, native, records
from autoshim.ops.call import map_tensors
from autoshim.routing.installation import Installation
from autoshim.tensor.packing import values_of
from autoshim.tensor.shim import ShimTensor, is_on_host, is_paired, shims_in, unwrapped

# A buffer's fake addresses start at its id times this. So two buffers never overlap, and native code that is given such
# an address refuses it as too large instead of reading from it.
_ADDRESSES_PER_BUFFER = 1 << 40

_FUSED_FUNCTIONS = ("apply_rotary_position_emb", "mlp_llama", "mlp_phi2", "mlp_phi3", "multi_head_attention", "rmsnorm")


@dataclass(frozen=True)
class Storage:
    """The size and identity of a buffer. Unlike a `torch.UntypedStorage`, it gives no access to the bytes."""

    device: torch.device
    address: int
    elements: int
    itemsize: int
    unit: int = 1  #: The bytes per element of `size`: 1 for an untyped storage.

    @property
    def _cdata(self) -> int:
        """The buffer's identity, by which `torch.library.opcheck` finds the inputs that an op has replaced."""
        return self.address

    def data_ptr(self) -> int:
        return self.address if self.elements else 0

    def nbytes(self) -> int:
        return self.elements * self.itemsize

    def size(self) -> int:
        return self.nbytes() // self.unit

    def element_size(self) -> int:
        return self.unit

    def __len__(self) -> int:
        return self.size()


#: One object for each buffer, as in PyTorch: `custom_op` finds results that alias its inputs by their storages' `id`.
_storage = functools.lru_cache(maxsize=4096)(Storage)


def _elements(tensor: Tensor) -> int:
    """The length of a tensor's buffer, without the padding that brings it to a multiple of 4 bytes."""
    capacity, base = aliasing.whole(tensor).numel(), memory.base_of(tensor)
    root = tensor if base is None or mirrors.is_mirrored(tensor) else base
    used = records.locate(root).offset + span(root.shape, native.strides(root))
    return used if 0 < (capacity - used) * tensor.itemsize < 4 else capacity


def install(installation: Installation) -> None:
    for owner in (Tensor, ShimTensor):
        installation.patch(owner, "untyped_storage", _untyped_storage)
        installation.patch(owner, "data_ptr", _data_ptr)
    installation.patch(*framework.TYPED_STORAGE, _typed_storage)
    installation.patch(Tensor, "is_shared", _is_shared)
    for name in _FUSED_FUNCTIONS:
        installation.patch(sys.modules["torch_directml_native"], name, _on_plain_tensors)
    # Forward-mode autograd lays a tangent out in its buffer as the primal lies in its own.
    installation.take_over("_has_same_storage_numel", _has_same_storage_numel)
    installation.take_over("_new_zeros_with_same_feature_meta", _zeros_laid_out_as)
    reason = "Avoids an abort: PyTorch's own kernel needs a storage, which the plugin's tensors lack."
    installation.take_over("copy", _copy, reason)
    installation.take_over("_foreach_copy", _foreach_copy, reason)
    installation.take_over("_lazy_clone", Tensor.clone, reason)
    installation.after_import(
        proxies.MODULE,
        functools.partial(proxies.trace_shallow_copies, _place, existing_views.live_tensors, installation.patch),
    )


def _copy(tensor: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return torch.empty_like(tensor).copy_(source, non_blocking)


def _foreach_copy(tensors: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> list[Tensor]:
    return [_copy(tensor, source, non_blocking) for tensor, source in zip(tensors, sources, strict=True)]


def _place(tensor: Tensor) -> Hashable:
    if not records.is_native(tensor):
        return None
    location = records.locate(tensor)
    return location.buffer, location.offset, tensor.shape, native.strides(tensor), tensor.dtype


def _on_plain_tensors(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Call one of the plugin's C++ functions with stand-ins unwrapped. It would read a stand-in as a real tensor."""
    stand_ins = shims_in(args, kwargs)
    if not stand_ins:
        return wrapped(*args, **kwargs)
    if refused := [tensor.dtype for tensor in stand_ins if is_on_host(tensor) or is_paired(tensor)]:
        raise RuntimeError(f"torch_directml.{wrapped.__name__} takes no {refused[0]}")
    result = wrapped(*map_tensors(values_of, args), **{name: map_tensors(values_of, x) for name, x in kwargs.items()})
    return map_tensors(lambda tensor: tensor.to(stand_ins[0].dtype), result)


def _has_same_storage_numel(first: Tensor, second: Tensor) -> bool:
    return _elements(first) == _elements(second)


def _zeros_laid_out_as(tangent: Tensor, primal: Tensor, *, self_num_batch_dims: int = 0) -> Tensor:
    buffers = primal.new_zeros((*tangent.shape[:self_num_batch_dims], _elements(primal)))
    size, stride = (*buffers.shape[:-1], *primal.shape), (*buffers.stride()[:-1], *native.strides(primal))
    return buffers.as_strided(size, stride, records.locate(primal).offset)


def _itemsize(tensor: Tensor) -> int:
    """The size of a buffer's element as the program sees it. For a stand-in it may differ from the inner tensor's."""
    return tensor.itemsize // 2 if is_paired(tensor) else tensor.itemsize


def _untyped_storage(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
    held = unwrapped(tensor)
    if not records.is_native(held):
        return wrapped(*args, **kwargs)
    root, base = mirrors.origin(held)[0], memory.base_of(held)
    if base is not None and root is not held and records.locate(base).buffer == records.locate(root).buffer:
        root = base  # Measure the base, since the size of the plugin's buffer includes padding.
    elements = _elements(root) * root.itemsize // held.itemsize
    return _storage(held.device, records.locate(root).buffer * _ADDRESSES_PER_BUFFER, elements, _itemsize(tensor))


def _data_ptr(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> int:
    held = unwrapped(tensor)
    if not records.is_native(held):
        return wrapped(*args, **kwargs)
    root, region = mirrors.origin(held)
    address = records.locate(root).buffer * _ADDRESSES_PER_BUFFER + region.offset * _itemsize(tensor)
    return address if held.numel() else 0


def _typed_storage(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
    if not records.is_native(unwrapped(tensor)):
        return wrapped(*args, **kwargs)
    storage: Any = tensor.untyped_storage()
    return replace(storage, unit=tensor.itemsize)


def _is_shared(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> bool:
    return not records.is_native(unwrapped(tensor)) and wrapped(*args, **kwargs)
