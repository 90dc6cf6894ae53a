"""Adding `torch.cuda`'s functions to `torch.get_device_module(device)`, except those that the backend defines."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim._torch import devices
from autoshim.patches.device_module import random_state
from autoshim.patches.device_module.memory import Memory
from autoshim.patches.device_module.queries import Queries
from autoshim.patches.device_module.streams import Stream, Streams
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    backend = installation.backend
    module = getattr(torch, backend.device_type, None)
    if module is None:
        return
    state = random_state.RandomState(backend)
    if not hasattr(module, "get_rng_state"):
        random_state.separate_from_the_cpu(installation, state)
    if not hasattr(module, devices.INITIALIZED_FLAG):
        random_state.save_in_checkpoints(installation)
    for part in (Queries(backend), Memory(installation), state, Streams(backend)):
        for name in part.functions():
            if not hasattr(module, name):
                installation.replace(module, name, getattr(part, name))

    def device(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Make `module.device(d)` a context manager if `d` is a string or a `torch.device`.

        Other calls go to the original, which in torch-directml makes a device from an index.
        """
        is_named = args and isinstance(args[0], str | torch.device)
        return Queries(backend).device(args[0]) if is_named else wrapped(*args, **kwargs)

    def record_stream(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> None:
        if tensor.device.type != backend.device_type:
            wrapped(*args, **kwargs)

    installation.patch(module, "device", device)
    if issubclass(module.Stream, Stream):
        installation.patch(Tensor, "record_stream", record_stream)
