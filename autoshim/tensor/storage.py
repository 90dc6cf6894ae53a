"""What a stand-in and its views share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import subclass
from autoshim.ops.call import dtype_name
from autoshim.policy.model import StandIn
from autoshim.reporting.ledger import Ledger


@dataclass(frozen=True)
class Mirror:
    """A host copy of a device tensor, through which that tensor is viewed in a dtype that the device cannot show.

    It is read again before each use and written back after each write, so the two behave as aliases.
    """

    original: Tensor
    copy: Tensor


class Storage:
    """It books the memory that the stand-in takes beyond its dtype's own, until the last view is gone."""

    def __init__(self, keeper: Any, stand_in: StandIn, dtype: torch.dtype, mirror: Mirror | None = None) -> None:
        self.keeper = keeper  #: The `StandIns` that made it.
        self.stand_in = stand_in
        self.dtype = dtype
        self.mirror = mirror
        self._ledger: Ledger = keeper.router.ledger
        store = "host" if stand_in.store is None or mirror else dtype_name(stand_in.store)
        self._names = "sparse" if stand_in.sparse else dtype_name(dtype), store
        self._booked = 0

    def measure(self, inner: Tensor) -> None:
        """Book the memory behind a tensor that has just been made or resized."""
        if inner.layout != torch.strided:
            extra = subclass.sparse_values(inner).nbytes
        else:
            extra = inner.nbytes - (0 if inner.is_cpu else inner.numel() * self.dtype.itemsize)
        if extra > self._booked:
            self._ledger.hold(*self._names, extra - self._booked)
            self._booked = extra

    def __del__(self) -> None:
        if self._booked:
            self._ledger.hold(*self._names, -self._booked)
