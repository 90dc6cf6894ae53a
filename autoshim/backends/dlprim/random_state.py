"""The state of the device's random numbers. The backend's own can be seeded but not read, so autoshim keeps it."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable

import torch
from torch import Tensor


class RandomState:
    """A seed, and the number of ops that have drawn since it was set. Each op has a stream of its own."""

    def __init__(self) -> None:
        #: A function that gives the seed if the program has set none since `enable()`. None while seeding is not
        #: patched.
        self.first_seed: Callable[[], int] | None = None
        self._seed: int | None = None
        self._count = 0
        self._lock = threading.RLock()

    def reset(self, seed: int | None, count: int = 0) -> None:
        with self._lock:
            self._seed, self._count = None if seed is None else (seed + 2**63) % 2**64 - 2**63, count

    def next_stream(self) -> tuple[int, int]:
        """Return the seed and a new stream number for one op. Both fit an int64."""
        with self._lock:
            seed, count = self._read()
            self._count += 1
            return seed, count

    def get_rng_state(self, device: object = None) -> Tensor:
        with self._lock:
            return torch.tensor([*struct.pack("<qq", *self._read())], dtype=torch.uint8, device="cpu")

    def set_rng_state(self, new_state: Tensor, device: object = None) -> None:
        if new_state.dtype != torch.uint8 or new_state.shape not in ((8,), (16,)):
            raise RuntimeError("This random state is not from torch.ocl.get_rng_state(), which gives 16 bytes.")
        self.reset(*struct.unpack("<qq", bytes(new_state.tolist()).ljust(16, b"\0")))

    def initial_seed(self) -> int:
        with self._lock:
            return self._read()[0] % 2**64

    def _read(self) -> tuple[int, int]:
        if self._seed is None and self.first_seed:
            self.reset(self.first_seed())
        return self._seed or 0, self._count


#: One state serves all devices, since the backend seeds them all at once.
state = RandomState()
