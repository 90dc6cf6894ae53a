"""Microsoft's torch-directml."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.backends.base import Backend
from autoshim.backends.directml import aliasing, copying


class DirectML(Backend):
    def device(self) -> torch.device:
        return sys.modules[self.name].device()

    def has_trait(self, trait: str, device: torch.device) -> bool:
        return sys.modules[self.name].has_float64_support(device.index or 0)

    def to_host(self, tensor: Tensor) -> tuple[Tensor, int]:
        copy = copying.download(tensor)
        return copy, copy.untyped_storage().nbytes()

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        return copying.upload(tensor, device)

    def write(self, destination: Tensor, source: Tensor) -> None:
        copying.copy(destination, source)

    def resize(self, tensor: Tensor, shape: Sequence[int]) -> None:
        aliasing.resize(tensor, shape)


BACKEND = DirectML
