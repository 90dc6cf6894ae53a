"""`torch.ocl`'s random state, on which the general `device_module` patch builds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim import DEVICE_TYPE
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    module = getattr(torch, DEVICE_TYPE)
    for function in (get_rng_state, set_rng_state):
        if not hasattr(module, function.__name__):
            installation.replace(module, function.__name__, function)
    installation.patch(torch, "Generator", _generator)
    installation.hook("_to_copy", _blocking)


def get_rng_state(device: int | str | torch.device = DEVICE_TYPE) -> Tensor:
    """The stream cannot be read, only seeded. So it starts afresh here, from a seed that it draws itself."""
    place = torch.device(DEVICE_TYPE, device if isinstance(device, int) else torch.device(device).index or 0)
    state = torch.rand(2, dtype=torch.float32, device=place).cpu().view(torch.uint8)
    set_rng_state(state)
    return state


def set_rng_state(state: Tensor, device: int | str | torch.device = DEVICE_TYPE) -> None:
    getattr(torch, DEVICE_TYPE).manual_seed_all(int.from_bytes(bytes(state.tolist()), "little"))


def _generator(wrapped: Any, _: Any, args: Any, kwargs: Any) -> torch.Generator:
    """A CPU generator serves, since a draw that is given one is made on the CPU."""
    device = args[0] if args else kwargs.get("device")
    return wrapped() if str(device).partition(":")[0] == DEVICE_TYPE else wrapped(*args, **kwargs)


def _blocking(call: Call, inner: Kernel) -> Kernel:
    """A download that does not block would pin its result."""
    return lambda tensor, **options: inner(tensor, **options | {"non_blocking": False})
