"""CUDA's generators, and the functions that seed the device and save its random state."""

from __future__ import annotations

import functools
import hashlib
import inspect
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import callers, cuda
from autoshim.patches._cuda.alias import Alias
from autoshim.patches.device_module.random_state import DEFAULT_GENERATOR_MARK


def install(alias: Alias) -> None:
    module = alias.module

    def seed(name: str, *args: Any, **kwargs: Any) -> None:
        """Call the device module's seeding function. In a forked worker this does nothing, as on CUDA."""
        if not cuda.is_in_bad_fork(module):
            getattr(module, name)(*args, **kwargs)

    def get_rng_state(device: Any = None) -> Tensor:
        return module.get_rng_state(alias.checked(device))

    def set_rng_state(new_state: Tensor, device: Any = None) -> None:
        """Restore the device's RNG state.

        A state from a real CUDA device cannot be restored, so its hash is used as a seed.
        """
        if new_state.shape == get_rng_state(device).shape:
            module.set_rng_state(new_state.cpu(), alias.device)
        else:
            module.manual_seed_all(_digest(new_state))

    def set_rng_state_all(new_states: Any) -> None:
        states = list(new_states)  # The machine that saved them may have had more devices, or fewer.
        if states:
            set_rng_state(states[alias.cuda.index % len(states)])

    def fork_rng(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Make `fork_rng` save and restore the device's RNG state too.

        By default `fork_rng` would fork none, since PyTorch sees no CUDA device.
        """
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        if given.get("devices") is None and given.get("device_type") in ("cuda", None):
            given |= {"devices": [alias.cuda.index] if alias.is_visible() else [], "device_type": "cuda"}
        return wrapped(**given)

    for name in ("manual_seed", "manual_seed_all", "seed", "seed_all"):
        alias.implement(torch.cuda, name, functools.partial(seed, name))
    alias.implement(torch.cuda, "initial_seed", module.initial_seed)
    for function in (get_rng_state, set_rng_state, set_rng_state_all):
        alias.implement(torch.cuda, function.__name__, function)
    alias.implement(torch.cuda, "get_rng_state_all", lambda: [get_rng_state() for _ in range(alias.visible_count())])
    alias.patch(torch.random, "fork_rng", fork_rng)
    _replace_generators(alias)


def _digest(state: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(bytes(state.tolist())).digest()[:7], "little")


def _replace_generators(alias: Alias) -> None:
    module, original = alias.module, type(torch.default_generator)

    class Generator(torch.Generator):
        """A generator that reports its device as CUDA.

        `get_offset` saves the current state and returns a hash of it, rather than a count of draws. `set_offset`
        restores the state with that hash.
        """

        @functools.cached_property
        def _states(self) -> dict[tuple[int, int], Tensor]:
            return {}

        @property
        def device(self) -> torch.device:  # type: ignore[override]
            return alias.cuda if callers.is_program() else super().device

        def get_offset(self) -> int:
            seed, state = self.initial_seed(), self.get_state()
            offset = 0 if torch.equal(state, self._fresh(seed)) else 4 * _digest(state)  # CUDA's are multiples of 4.
            self._states[seed, offset] = state
            return offset

        def set_offset(self, offset: int) -> torch.Generator:
            seed = self.initial_seed()
            if offset and (seed, offset) not in self._states:
                raise RuntimeError(f"On {alias.backend}, set_offset takes only 0 or a result of get_offset: {offset}")
            return self.set_state(self._states[seed, offset] if offset else self._fresh(seed))

        def _fresh(self, seed: int) -> Tensor:
            return original(self.device).manual_seed(seed).get_state()

        def __reduce__(self) -> Any:
            return original, *super().__reduce__()[1:]

    class DefaultGenerator(Generator):
        """The device's default generator. Passing it to an op is the same as passing no generator."""

        def __init__(self) -> None:
            super().manual_seed(DEFAULT_GENERATOR_MARK)

        def manual_seed(self, seed: int) -> torch.Generator:
            module.manual_seed(seed)
            return self

        def seed(self) -> int:
            module.seed()
            return self.initial_seed()

        def initial_seed(self) -> int:
            return module.initial_seed()

        def get_state(self) -> Tensor:
            return torch.cuda.get_rng_state()

        def set_state(self, state: Tensor) -> torch.Generator:
            torch.cuda.set_rng_state(state)
            return self

    def make(wrapped: Any, _: Any, args: Any, kwargs: Any) -> torch.Generator:
        device = args[0] if args else kwargs.get("device")
        if alias.index_of(device) is None:
            return wrapped(*args, **kwargs)
        return Generator(wrapped(alias.device).device)  # This is a CPU generator if the backend has none of its own.

    class Generators:
        @functools.cached_property
        def _only(self) -> torch.Generator:
            own = getattr(module, "default_generators", None)
            return own[alias.device.index] if own else DefaultGenerator()

        def __len__(self) -> int:
            return alias.visible_count()

        def __getitem__(self, index: int) -> torch.Generator:
            range(len(self))[index]
            return self._only

    alias.patch(torch, "Generator", make)
    alias.replace(torch.cuda, "default_generators", Generators())
