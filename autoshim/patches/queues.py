"""Sending device tensors to another process. The device's memory cannot be shared, so each travels as a copy."""

from __future__ import annotations

import importlib
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor

from autoshim.errors import AutoshimError
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    backend = installation.backend

    def reduce(tensor: Tensor) -> Any:
        if tensor.device.type != backend.device_type:
            return reduce_tensor(tensor)
        if tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError("Autograd does not cross processes: call detach() on the tensor before sending it.")
        # Pickle the values, since a tensor in shared memory can be received only while its sender is alive.
        values = pickle.dumps(tensor.detach().cpu().clone())
        return _rebuild, (
            backend.name,
            values,
            str(tensor.device),
            tensor.requires_grad,
            isinstance(tensor, nn.Parameter),
        )

    def share_memory(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Tensor:
        if tensor.device.type == backend.device_type:
            raise AutoshimError(
                f"{backend} cannot share memory between processes, so none would see the others' updates. "
                "To send each a copy, leave share_memory() out."
            )
        return wrapped(*args, **kwargs)

    for kind in (Tensor, nn.Parameter):  # Other subclasses use ordinary pickling.
        ForkingPickler.register(kind, reduce)
        installation.undo.callback(ForkingPickler.register, kind, reduce_tensor)
    installation.patch(Tensor, "share_memory_", share_memory)


def _rebuild(backend: str, values: bytes, device: str, requires_grad: bool, is_parameter: bool) -> Tensor:
    importlib.import_module(backend)
    tensor = pickle.loads(values).to(device)
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
