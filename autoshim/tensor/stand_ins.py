"""A policy's stand-ins for one backend: which tensors need one, and making it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim._torch.dispatch import Kernel
from autoshim.ops import Op
from autoshim.ops.call import dtype_name
from autoshim.policy import Rule, to_toml
from autoshim.policy.model import StandIn
from autoshim.routing.installation import Installation
from autoshim.tensor import bits, shim
from autoshim.tensor.scope import Scope
from autoshim.tensor.shim import Content, Dispatcher, ShimTensor
from autoshim.tensor.storage import Format, Storage


class StandIns:
    def __init__(self, installation: Installation, dispatcher: Dispatcher) -> None:
        self.installation = installation
        self.router = installation.router
        self.backend = installation.backend
        self.dispatcher = dispatcher
        self.bit_kernels = self.backend.bit_kernels or bits
        self._entries = installation.policy.stand_ins
        #: The dtypes that have a stand-in on some device. The device's traits are queried only once a tensor has one of
        #: them.
        self.dtypes = frozenset(dtype for entry in self._entries if not entry.sparse for dtype in entry.dtypes)
        self._scope = Scope(installation)
        self.rule_for = functools.cache(_rule_for)

    def scope(self) -> AbstractContextManager[Any]:
        """A context in which the policy applies to plain tensors."""
        return nullcontext() if self.installation.is_registered else self._scope.active()

    def stand_in(self, dtype: torch.dtype, device: torch.device, sparse: bool = False) -> StandIn | None:
        """The policy's first stand-in for this dtype, device and layout, or None."""
        for entry in self._entries if device.type == self.backend.device_type else ():
            covers = entry.sparse == sparse and (dtype in entry.dtypes or not entry.dtypes)
            if covers and entry.applies(self.backend, device):
                return entry
        return None

    def store(self, dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
        """The dtype in which the device stores this dtype. None if it is kept on the CPU or as complex pairs."""
        stand_in = self.stand_in(dtype, device)
        return dtype if stand_in is None else None if stand_in.is_paired else stand_in.store

    def packs(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether loaded or allocated tensors of this dtype are packed: stored as their own bits."""
        stand_in = self.stand_in(dtype, device)
        return stand_in is not None and stand_in.is_packed

    def keeps_pairs(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether the device holds this complex dtype as pairs of real numbers."""
        stand_in = self.stand_in(dtype, device)
        return stand_in is not None and stand_in.is_paired

    def stores_alike(self, format: Format, device: torch.device) -> bool:
        """Whether this policy agrees with the one that made a stand-in."""
        if format.stand_ins is self or format.is_mirror:
            return True
        ours = self.stand_in(format.dtype, device, format.stand_in.sparse)
        return ours is not None and ours.store == format.stand_in.store

    def format(self, stand_in: StandIn, dtype: torch.dtype, is_mirror: bool = False) -> Format:
        store = "host" if stand_in.store is None or is_mirror else dtype_name(stand_in.store)
        names = "sparse" if stand_in.sparse else dtype_name(dtype), store
        return Format(self, stand_in, dtype, names, is_mirror)

    def adopter(self, dtype: torch.dtype, device: torch.device, sparse: bool = False) -> Callable[[Tensor], Tensor]:
        """The function that wraps an inner tensor as a stand-in of this dtype and device, if those need one."""
        stand_in, dispatcher = self.stand_in(dtype, device, sparse), self.dispatcher
        if stand_in is None:
            return lambda inner: inner
        format = self.format(stand_in, dtype)
        device = self.backend.device() if device.index is None else device  # Add the index, as `tensor.device` has one.

        def adopt(inner: Tensor) -> Tensor:
            if isinstance(inner, ShimTensor):
                return inner
            return shim.make(Content(inner, dispatcher, Storage(format, inner)), dtype, device)

        return door.launch(adopt)

    def with_accounting(self, op: Op, stand_in: StandIn, serve: Callable[..., tuple[str, Any]]) -> Kernel:
        """A kernel that runs `serve(rule, reroute, args, kwargs)`, and records it under the stand-in's rule."""
        rule = self.rule_for(stand_in)
        return self.router.with_accounting(op, rule, functools.partial(serve, rule))


def _rule_for(stand_in: StandIn) -> Rule:
    """The rule under which the report lists a stand-in's calls."""
    store, reason, remedy = stand_in.store, stand_in.reason, ""
    if store is None and stand_in.dtypes == {torch.float64}:
        entry = to_toml({"dtype": "float64", "store": "float32"}, "stand_in")
        remedy = f"If float32 will do, add this to autoshim.toml:\n{entry.rstrip()}"
    elif stand_in.is_paired:
        reason += " Kept as pairs of float32."
    elif stand_in.is_packed:
        reason += " Computed in float32."
    elif store is not None:
        is_lossy = any(torch.finfo(dtype).eps < torch.finfo(store).eps for dtype in stand_in.dtypes)
        reason += f" Kept and computed in {dtype_name(store)}{', which loses precision' if is_lossy else ''}."
    return Rule("cast" if store else "cpu", reason, remedy=remedy, source=stand_in.source)
