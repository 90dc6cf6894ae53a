"""Seeding a device's random numbers and saving their state, for a backend that draws from the CPU's generator.

After `torch.manual_seed` the device and the CPU share that generator, so a seeded program gets the CPU's numbers.
Seeding only the device, or setting its state, gives the device its own generator and leaves the CPU's unchanged.
"""

from __future__ import annotations

import os
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import devices, dispatch, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.ops.call import Call
from autoshim.patcher import Patcher
from autoshim.patches.device_module.part import Device, Part
from autoshim.routing.installation import Installation, patch
from autoshim.routing.plan import Level

#: The seed that marks a generator as the device's default one. Identity cannot mark it, since a kernel receives a new
#: Python object for the same generator.
DEFAULT_GENERATOR_MARK = 0x6175746F7368696D

_CHECKPOINTING = "torch.utils.checkpoint"
_seed_of = type(torch.default_generator).initial_seed  # Bypasses a subclass's override.
# How many random numbers each distributed rank discards after seeding. It must not be a multiple of a common tensor
# size.
_RANKS_SKIP = 1009

# By device type: the device's own generator while the shim is off, and the patch by which `torch.manual_seed` drops it.
_kept: dict[str, tuple[torch.Generator, Patcher]] = {}


class RandomState(Part):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._own: torch.Generator | None = None

    def _generator(self, given: torch.Generator | None = None) -> torch.Generator | None:
        """The generator that an op draws from, or None for the CPU's.

        The device's own generator is dropped if its state equals that of the CPU's.
        """
        if given is not None and _seed_of(given) != DEFAULT_GENERATOR_MARK:
            return given
        if self._own is not None and _is_the_cpus(self._own.get_state()):
            self._own = None
        return self._own

    def manual_seed(self, seed: int) -> None:
        self._module.manual_seed_all(int(seed))

    def manual_seed_all(self, seed: int) -> None:
        self._own = torch.Generator().manual_seed(int(seed))
        if _is_one_of_several_ranks():
            # Advance the generator so that it differs from the CPU's on every rank. With `seed + rank`, rank 0 alone
            # would otherwise share the CPU's generator, and then shuffle its data differently.
            torch.rand(_RANKS_SKIP, generator=self._own, dtype=torch.float32, device="cpu")
        self._generator()

    def seed(self) -> None:
        self._module.manual_seed(random.SystemRandom().getrandbits(63))

    def seed_all(self) -> None:
        self._module.manual_seed_all(random.SystemRandom().getrandbits(63))

    def initial_seed(self) -> int:
        return (self._own or torch.default_generator).initial_seed()

    def get_rng_state(self, device: Device = None) -> Tensor:
        return (self._own or torch.default_generator).get_state()

    def set_rng_state(self, new_state: Tensor, device: Device = None) -> None:
        self._own = torch.Generator().set_state(new_state)
        self._generator()

    def get_rng_state_all(self) -> list[Tensor]:
        return [self._module.get_rng_state(index) for index in range(self._module.device_count())]

    def set_rng_state_all(self, new_states: Iterable[Tensor]) -> None:
        for index, state in enumerate(new_states):
            self._module.set_rng_state(state, index)


def _is_the_cpus(state: Tensor) -> bool:
    with subclass.no_torch_dispatch(), dispatch.no_torch_function():  # A program may seed under FakeTensorMode.
        return torch.equal(state, torch.get_rng_state())


def _is_one_of_several_ranks() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def _keep(device_type: str, state: RandomState) -> None:
    """Keep the device's own generator for the next `enable()`."""

    def seed_everything(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        _take_back(device_type)

    if (generator := state._generator()) is not None:
        _kept[device_type] = generator, (patcher := Patcher())
        patch(*devices.DEVICE_SEEDER, seed_everything, patcher)


def _take_back(device_type: str) -> torch.Generator | None:
    if device_type not in _kept:
        return None
    generator, patcher = _kept.pop(device_type)
    patcher.undo.close()
    return generator


def separate_from_the_cpu(installation: Installation, state: RandomState) -> None:
    """Make the device's seed, its random ops and gradient checkpointing use `state`."""
    device_type = installation.backend.device_type
    module = getattr(torch, device_type)
    state._own = _take_back(device_type)
    installation.undo.callback(_keep, device_type, state)

    def seed_device(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        """Call the backend's seeding function.

        In torch-directml that function seeds the CPU's generator, so the CPU's state is restored afterwards.
        """
        before = torch.get_rng_state()
        torch.default_generator.seed()
        unseeded = torch.get_rng_state()
        try:
            wrapped(*args, **kwargs)
            draws_on_the_cpu = not _is_the_cpus(unseeded)
        finally:
            torch.default_generator.set_state(before)
        if draws_on_the_cpu:
            state.manual_seed_all(*args, **kwargs)

    def seed_everything(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        state._own = None

    def set_the_cpus_state(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        """Share the CPU's generator again if the same state was restored to the device first."""
        wrapped(*args, **kwargs)
        state._generator()

    def with_the_generator(call: Call, inner: Kernel) -> Kernel:
        op, backend = call.op, call.backend

        def kernel(*args: Any, **kwargs: Any) -> Any:
            call = Call(backend, op, args, kwargs)
            given = call.arguments["generator"]
            generator = state._generator(given)
            return inner(*args, **kwargs) if generator is given else call.replace(generator=generator).run()

        return kernel

    def on_the_cpu(wrapped: Any, _: Any, args: Any, kwargs: Any) -> torch.Generator | None:
        generator = state._generator(*args, **kwargs)
        return generator and wrapped(generator)

    def device_states(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Save the device's RNG state for a checkpointed function, even if none of its arguments is on the device."""
        indices, states = wrapped(*args, **kwargs)
        return (
            (indices, states) if indices or state._own is None else ([module.current_device()], [state.get_rng_state()])
        )

    def dropout(call: Call, inner: Kernel) -> Kernel:
        """`native_dropout` takes no generator, so draw its mask as the CPU's kernel does."""

        def seeded(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
            mask = torch.empty_like(tensor).bernoulli_(1 - p)
            return (tensor * mask).mul_(1 / (1 - p)), mask

        draws = call.arguments["train"] is not False and call.arguments["p"] < 1 and call.inputs[0].numel()
        return lambda *args: (seeded if draws and state._generator() else inner)(*args)

    if hasattr(module, "manual_seed_all"):
        installation.patch(module, "manual_seed_all", seed_device)
    installation.patch(*devices.DEVICE_SEEDER, seed_everything)
    for owner in (torch, torch.random):
        installation.patch(owner, "set_rng_state", set_the_cpus_state)
    installation.patch(installation.backend, "host_generator", on_the_cpu)
    installation.after_import(
        _CHECKPOINTING, lambda found: installation.patch(found, "get_device_states", device_states)
    )
    for op in installation.table.own:
        if "Generator" in str(op.schema):
            installation.hook(op, with_the_generator, Level.PROGRAM)
    installation.hook("native_dropout", dropout, Level.PROGRAM)


def save_in_checkpoints(installation: Installation) -> None:
    """Make gradient checkpointing save and restore the device's RNG state."""
    device_type = installation.backend.device_type

    def prefer(checkpoint: Any) -> None:
        """Make this device checkpointing's default device type.

        torch 2.4 restores a saved RNG state to that type, whichever device the state came from.
        """
        default = checkpoint.DefaultDeviceType
        installation.undo.callback(default.set_device_type, default.get_device_type())
        default.set_device_type(device_type)

    installation.replace(getattr(torch, device_type), devices.INITIALIZED_FLAG, True)
    if torch.__version__ < "2.9":
        installation.after_import(_CHECKPOINTING, prefer)
