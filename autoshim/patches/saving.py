"""Pickling, `copy` and `deepcopy` for tensors that have no storage.

PyTorch pickles such a tensor as a NumPy array, which `weights_only` refuses and which loses all sharing. This patch
writes it as a plain CPU tensor, which loads anywhere. Its metadata names the original device, to which the `loading`
patch restores it.
"""

from __future__ import annotations

import contextvars
import copy
import copyreg
from typing import Any

import torch
from torch import Tensor, nn

from autoshim._torch import dispatch, dynamo, framework, identity
from autoshim.ops.call import map_tensors
from autoshim.routing.installation import Installation
from autoshim.tensor import shim
from autoshim.tensor.shim import ShimTensor

#: The prefix of the metadata key that names a pickled tensor's device.
DEVICE_NOTE = "device="


class _Copies:
    """Copies each storage once, so that the copies of aliased tensors alias each other too."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._wholes: dict[tuple[int, int, torch.dtype], tuple[Tensor, Tensor]] = {}

    def of(self, tensor: Tensor) -> Tensor:
        source, device = tensor.detach(), self._device or tensor.device
        if not source.numel() or source.is_conj() or source.is_neg():
            return source.to(device, copy=True)
        storage = source.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes(), source.dtype)
        if key not in self._wholes:
            # A real storage holds a stand-in's inner tensor, whose elements may have another size.
            is_inner = type(storage) is torch.UntypedStorage and not shim.is_paired(source)
            itemsize = (shim.unwrapped(source) if is_inner else source).itemsize
            whole = source.as_strided((storage.nbytes() // itemsize,), (1,), 0)
            # Holding `whole` stops another buffer from reusing its address, which is the key.
            self._wholes[key] = (whole, whole.to(device, copy=True))
        return self._wholes[key][1].as_strided(source.shape, source.stride(), source.storage_offset())


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type
    downloads: contextvars.ContextVar[_Copies | None] = contextvars.ContextVar("downloads", default=None)
    host = torch.device("cpu")

    def save(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        token = downloads.set(_Copies(host))
        try:
            return wrapped(*args, **kwargs)
        finally:
            downloads.reset(token)

    def reduce(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        if tensor.device.type != device_type or not (isinstance(tensor, ShimTensor) or _is_dense(tensor)):
            return wrapped(*args, **kwargs)
        if isinstance(tensor, ShimTensor) and isinstance(tensor, nn.Parameter):
            return framework.reduce_parameter(tensor)
        # A sparse tensor is rebuilt from its indices and values, which are pickled on their own.
        if tensor.layout != torch.strided:
            return map_tensors(lambda part: part.to(tensor.device), wrapped(*args, **kwargs))
        with dispatch.no_torch_function():
            plain = (downloads.get() or _Copies(host)).of(tensor).requires_grad_(tensor.requires_grad)
        reduced = framework.reduce_plain(plain, args[0], {f"{DEVICE_NOTE}{tensor.device}": True})
        if isinstance(tensor, ShimTensor):
            return framework.with_state(reduced, Tensor, identity.attributes(tensor))
        return framework.with_state(reduced, type(tensor), framework.state_of(tensor))

    def deepcopy(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        (memo,) = args
        if tensor.device.type != device_type or not _is_dense(tensor) or id(tensor) in memo:
            return wrapped(memo)
        result = wrapped(memo)
        # Copies of Parameters share nothing on any device. Dynamo's copy of a module has fake tensors.
        if not isinstance(tensor, nn.Parameter) and not dynamo.is_fake(result):
            result.data = memo.setdefault(_Copies, _Copies()).of(tensor)
        return result

    def shallow_copy(tensor: Tensor) -> Tensor:
        # As `copy.copy` does without this method. It goes through `reduce`, which has copied the elements.
        reducer = copyreg.dispatch_table.get(type(tensor))
        reduced = reducer(tensor) if reducer else tensor.__reduce_ex__(4)
        result = copy._reconstruct(tensor, None, *reduced)  # type: ignore[attr-defined]
        if tensor.device.type == device_type and _is_dense(tensor):
            result.data = tensor
        return result

    installation.replace(Tensor, "__copy__", shallow_copy)
    for saver in framework.SAVERS:
        installation.patch(*saver, save)
    for owner in (Tensor, ShimTensor):
        installation.patch(owner, "__reduce_ex__", reduce)
        installation.patch(owner, "__deepcopy__", deepcopy)


def _is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is strided, and is not another library's wrapper subclass, which pickles itself."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and (isinstance(tensor, ShimTensor) or not is_wrapper)
