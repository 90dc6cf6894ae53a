"""Seeding a device's random numbers, and saving their state. A backend with no generator draws from the CPU's."""

from __future__ import annotations

import random
from collections.abc import Iterable

import torch
from torch import Tensor

from autoshim.patches.device_module.part import Device, Part


class RandomState(Part):
    def manual_seed_all(self, seed: int) -> None:
        torch.default_generator.manual_seed(int(seed))

    def manual_seed(self, seed: int) -> None:
        self._module.manual_seed_all(int(seed))

    def seed(self) -> None:
        self._module.manual_seed(random.SystemRandom().getrandbits(63))

    def seed_all(self) -> None:
        self._module.manual_seed_all(random.SystemRandom().getrandbits(63))

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device: Device = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: Tensor, device: Device = None) -> None:
        torch.set_rng_state(new_state)

    def get_rng_state_all(self) -> list[Tensor]:
        return [self._module.get_rng_state(index) for index in range(self._module.device_count())]

    def set_rng_state_all(self, new_states: Iterable[Tensor]) -> None:
        for index, state in enumerate(new_states):
            self._module.set_rng_state(state, index)
