"""`torch.load` onto a device that has no storage objects.

Each storage stays on the CPU and is marked with its destination. The tensors that PyTorch then builds on it become
views of one upload.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoshim._torch import framework
from autoshim._torch.identity import become
from autoshim.patches.saving import DEVICE_NOTE
from autoshim.routing.installation import Installation


class _Load:
    """One call of `torch.load`."""

    def __init__(self, map_location: Any, reads_data_last: bool = False) -> None:
        #: Applies `map_location`: takes a storage and the device that it was saved from, and returns the mapped
        #: storage.
        self._restore: Callable[[UntypedStorage, str], UntypedStorage] = framework.location_restorer(map_location)
        self.destinations: dict[UntypedStorage, torch.device] = {}
        self.reads_data_last = reads_data_last
        self._wholes: dict[tuple[UntypedStorage, torch.dtype], tuple[Tensor, Tensor]] = {}

    def place(self, tensor: Tensor) -> None:
        """Move a CPU tensor if its storage has a destination."""
        storage = tensor.untyped_storage()
        if storage not in self.destinations:
            return
        key, device = (storage, tensor.dtype), self.destinations[storage]
        if key not in self._wholes:
            source = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            whole = torch.empty_like(source, device=device) if self.reads_data_last else source.to(device)
            self._wholes[key] = (source, whole)
        become(tensor, self._wholes[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))

    def send_back(self, tensor: Tensor, device: str) -> None:
        """Map a CPU tensor as if it had been saved from `device`, following `map_location`."""
        elsewhere = self._restore(tensor.untyped_storage(), device)
        if elsewhere.device.type == "cpu":
            self.place(tensor)
        else:
            moved = torch.empty(0, dtype=tensor.dtype, device=elsewhere.device)
            become(tensor, moved.set_(elsewhere, tensor.storage_offset(), tensor.shape, tensor.stride()))

    def fill(self) -> None:
        """Upload the values at the end of the load, since the format before torch 1.6 stores them after the tensors."""
        for source, whole in self._wholes.values():
            whole.copy_(source)


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type
    current: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("load", default=None)

    @contextlib.contextmanager
    def during(load: _Load) -> Iterator[_Load]:
        token = current.set(load)
        try:
            yield load
        finally:
            current.reset(token)

    def load_zip(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with during(_Load(args[1])):
            return wrapped(*args, **kwargs)

    def load_legacy(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with during(_Load(args[1], reads_data_last=True)) as load:
            result = wrapped(*args, **kwargs)
        load.fill()
        return result

    def storage_to(wrapped: Any, storage: UntypedStorage, args: Any, kwargs: Any) -> Any:
        """Replaces `Storage.to`, which `torch.load` calls for every kind of `map_location`."""
        load, device = current.get(), kwargs.get("device")
        if load is None or device is None or torch.device(device).type != device_type:
            return wrapped(*args, **kwargs)
        load.destinations[storage] = torch.device(device)
        return storage

    def set_(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        result, load = wrapped(*args, **kwargs), current.get()
        if load is not None and tensor.is_cpu:
            load.place(tensor)
        return result

    def set_metadata(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        tensor, metadata = args
        notes = [key for key in metadata if key.startswith(DEVICE_NOTE + device_type)]
        if len(notes) < len(metadata):
            wrapped(tensor, metadata)
        if notes and tensor.is_cpu:
            with during(current.get() or _Load(None)) as load:  # Plain `pickle` has no `torch.load` around it.
                load.send_back(tensor, notes[0].removeprefix(DEVICE_NOTE))

    def validate_sparse(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        load, unchecked = current.get(), framework.unchecked_sparse_tensors()
        if load and load.reads_data_last and any(tensor.device.type == device_type for tensor in unchecked):
            unchecked.clear()
            raise RuntimeError(
                f"A sparse tensor in the file format from before PyTorch 1.6 cannot be loaded onto {device_type}. "
                'Load it with map_location="cpu", then move it.'
            )
        unchecked[:] = [tensor.cpu() if tensor.device.type == device_type else tensor for tensor in unchecked]
        return wrapped(*args, **kwargs)

    installation.patch(*framework.SPARSE_VALIDATOR, validate_sparse)
    installation.patch(*framework.ZIP_LOADER, load_zip)
    installation.patch(*framework.LEGACY_LOADER, load_legacy)
    installation.patch(*framework.METADATA_SETTER, set_metadata)
    installation.patch(UntypedStorage, "to", storage_to)
    installation.patch(Tensor, "set_", set_)
