"""The state that a stand-in shares with its views."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshim._torch import subclass
from autoshim.policy.model import StandIn


class Format(NamedTuple):
    """How a stand-in's values are kept. Plans depend on it."""

    stand_ins: Any  #: The `StandIns` that made the tensor.
    stand_in: StandIn
    dtype: torch.dtype
    names: tuple[str, str]  #: What the report calls the dtype, and where it is kept.
    is_mirror: bool = False


@dataclass(frozen=True)
class Mirror:
    """A CPU copy of a device tensor, used to view that tensor in a dtype that the device does not support.

    It is read again before each use and written back after each write, so the two behave as aliases.
    """

    original: Tensor
    copy: Tensor


class Storage:
    """Shared by a stand-in and its views. While it lives, the ledger counts the stand-in's extra bytes."""

    __slots__ = ("_held", "format", "mirror")

    def __init__(self, format: Format, inner: Tensor, mirror: Mirror | None = None) -> None:
        self.format, self.mirror, self._held = format, mirror, 0
        self.measure(inner)

    def measure(self, inner: Tensor) -> None:
        """Record the memory behind a tensor that has just been made or resized."""
        if self.format.stand_in.sparse:
            extra = (inner if inner.layout == torch.strided else subclass.sparse_values(inner)).nbytes
        else:
            extra = inner.nbytes - (0 if inner.is_cpu else inner.numel() * self.format.dtype.itemsize)
        if extra > self._held:
            self.format.stand_ins.router.ledger.hold(self.format.names, extra - self._held)
            self._held = extra

    def __del__(self) -> None:
        if self._held:
            self.format.stand_ins.router.ledger.hold(self.format.names, -self._held)
