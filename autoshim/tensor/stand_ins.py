"""A policy's stand-ins for one backend: which tensors need one, and making it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.reroute import Reroute
from autoshim.ops.call import Call, dtype_name
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.routing.installation import Installation
from autoshim.tensor import shim
from autoshim.tensor.scope import Scope
from autoshim.tensor.shim import Content, Server, ShimTensor
from autoshim.tensor.storage import Storage


class StandIns:
    def __init__(self, installation: Installation, server: Server, hooked: bool) -> None:
        self.router = installation.router
        self.backend = installation.backend
        self.server = server
        self.hooked = hooked  #: Whether the installation's layers are registered with the dispatcher.
        self._stand_ins = installation.policy.stand_ins
        #: The dtypes that have a stand-in on some device. Asking a device about itself waits until one turns up.
        self.dtypes = frozenset(dtype for entry in self._stand_ins if not entry.sparse for dtype in entry.dtypes)
        self._scope = Scope(installation)
        self._found: dict[Any, StandIn | None] = {}
        self._rules: dict[StandIn, Rule] = {}

    def scope(self) -> AbstractContextManager[Any]:
        """A context in which the policy applies to plain tensors."""
        return nullcontext() if self.hooked else self._scope.active()

    def stand_in(self, dtype: torch.dtype, device: torch.device, sparse: bool = False) -> StandIn | None:
        """The first entry that covers such a tensor."""
        key = dtype, device, sparse
        if key not in self._found:
            self._found[key] = self._find(*key) if device.type == self.backend.device_type else None
        return self._found[key]

    def _find(self, dtype: torch.dtype, device: torch.device, sparse: bool) -> StandIn | None:
        for entry in self._stand_ins:
            covers = entry.sparse == sparse and (dtype in entry.dtypes or not entry.dtypes)
            if covers and entry.applies(self.backend, device):
                return entry
        return None

    def store(self, dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
        """The dtype in which the device holds values of this one, or None if only the host can."""
        stand_in = self.stand_in(dtype, device)
        return dtype if stand_in is None else stand_in.store

    def stores_alike(self, storage: Storage, device: torch.device) -> bool:
        """Whether this policy agrees with the one that made a stand-in."""
        if storage.keeper is self or storage.mirror is not None:
            return True
        ours = self.stand_in(storage.dtype, device, storage.stand_in.sparse)
        return ours is not None and ours.store == storage.stand_in.store

    def adopt(self, inner: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor of this dtype and device, from one that is already stored as such a tensor should be."""
        stand_in = self.stand_in(dtype, device, inner.layout != torch.strided)
        if stand_in is None or isinstance(inner, ShimTensor):
            return inner
        storage = Storage(self, stand_in, dtype)
        storage.measure(inner)
        return shim.make(Content(inner, self.server, storage), dtype, self.resolve(device))

    def resolve(self, device: torch.device) -> torch.device:
        """The device with its index, as a tensor reports it."""
        return self.backend.device() if device.index is None and device.type != "cpu" else device

    def account(self, call: Call, stand_in: StandIn, serve: Callable[[Rule, Reroute], tuple[str, Any]]) -> Any:
        """Run `serve`, which returns the route's name and the result, and book it under the stand-in."""
        rule = self._rules.get(stand_in) or self._rules.setdefault(stand_in, _rule_for(stand_in))
        return self.router.account(call, rule, lambda _, rule, reroute: serve(rule, reroute))


def _rule_for(stand_in: StandIn) -> Rule:
    store, reason, remedy = stand_in.store, stand_in.reason, ""
    if store is None and stand_in.dtypes == {torch.float64}:
        remedy = 'If the precision of float32 will do, add a [[stand_in]] with dtype = "float64", store = "float32".'
    elif store is not None:
        is_lossy = any(torch.finfo(dtype).eps < torch.finfo(store).eps for dtype in stand_in.dtypes)
        reason += f" Kept and computed in {dtype_name(store)}{', which loses precision' if is_lossy else ''}."
    return Rule("cast" if store else "cpu", reason, remedy=remedy, source=stand_in.source)
