"""Microsoft's torch-directml."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.backends.base import Backend


class DirectML(Backend):
    def device(self) -> torch.device:
        return sys.modules[self.name].device()

    def has_trait(self, trait: str, device: torch.device) -> bool:
        return sys.modules[self.name].has_float64_support(device.index or 0)

    def to_host(self, tensor: Tensor) -> tuple[Tensor, int]:
        # The plugin reads the whole buffer behind a view, and gives the copy the view's strides.
        copy = tensor.cpu()
        return copy, copy.untyped_storage().nbytes()

    def resize(self, tensor: Tensor, shape: Sequence[int]) -> None:
        # `resize_` cannot grow a tensor.
        tensor.data = tensor.new_empty(tuple(shape))


BACKEND = DirectML
