"""The parts of `torch.ocl` that the general `device_module` patch cannot supply, such as its random state."""

from __future__ import annotations

import functools
import random
from typing import Any

import torch

from autoshim import ops
from autoshim._torch import dispatch, door, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends import spares
from autoshim.backends.dlprim import DEVICE_TYPE
from autoshim.backends.dlprim.random_state import state
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    backend, module = installation.backend, getattr(torch, DEVICE_TYPE)
    seed_backend, uniform = module.manual_seed_all, ops.get("uniform_")
    if dispatch.CAN_SAVE_KERNELS:
        draw = dispatch.saved_kernel(uniform.name, backend.key)
    else:
        draw = dispatch.backend_kernel(uniform.overload, backend.key)

    def seed_from_the_backend() -> int:
        """Draw a seed from the backend's generator, so that a seed set before `enable()` still takes effect."""
        with subclass.no_torch_dispatch(), dispatch.no_torch_function():
            numbers = draw(torch.empty(4, dtype=torch.float32, device=backend.device())).tolist()
        return random.Random(str(numbers)).getrandbits(64)

    def seed(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        state.reset(*args, **kwargs)

    def seeded(call: Call, inner: Kernel) -> Kernel:
        """Reseed the backend from autoshim's state before each of its random kernels. Reseeding synchronizes."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            seed_backend(random.Random(str(state.next_stream())).getrandbits(64))
            return inner(*args, **kwargs)

        return door.launch(kernel)

    def empty_cache(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        spares.release()
        wrapped(*args, **kwargs)

    installation.patch(module, "empty_cache", empty_cache)
    state.reset(None)
    installation.replace(state, "first_seed", seed_from_the_backend)
    installation.patch(module, "manual_seed_all", seed)
    for name in ("get_rng_state", "set_rng_state", "initial_seed"):
        installation.replace(module, name, getattr(state, name))
    for op in installation.table.own:
        if op.is_random:
            installation.hook(op, seeded)
    installation.replace(module, "is_bf16_supported", functools.partial(_is_bf16_supported, installation))
    installation.patch(torch, "Generator", _generator)
    installation.hook("_to_copy", _blocking)


def _is_bf16_supported(installation: Installation, including_emulation: bool = True) -> bool:
    return installation.backend.has_trait("half_precision", installation.backend.device())


def _generator(wrapped: Any, _: Any, args: Any, kwargs: Any) -> torch.Generator:
    """Return a CPU generator for `torch.Generator("ocl")`, since an op that is given one runs on the CPU."""
    device = args[0] if args else kwargs.get("device")
    return wrapped() if str(device).partition(":")[0] == DEVICE_TYPE else wrapped(*args, **kwargs)


def _blocking(call: Call, inner: Kernel) -> Kernel:
    """Turn `non_blocking` off, since a non-blocking download would try to pin its result."""
    return lambda tensor, **options: inner(tensor, **options | {"non_blocking": False})
