"""Calls on tensors that only the host can hold: the CPU route, with stand-ins on either side of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.reroute import Reroute
from autoshim.ops.call import Call, map_tensors
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.routing.routes import cpu
from autoshim.tensor import shim
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns


class HostCopies(Reroute):
    """A reroute's copies, for tensors that may be stand-ins. The bytes go to the reroute's account."""

    __slots__ = ("_device", "_keeper", "_reroute")

    def __init__(self, keeper: StandIns, reroute: Reroute, device: torch.device) -> None:
        super().__init__(reroute.backend, reroute.strict)
        self.may_leave = reroute.may_leave
        self._keeper, self._reroute, self._device = keeper, reroute, device

    def to_host(self, tensor: Tensor) -> Tensor:
        """The values on the CPU. For a tensor that lives there, that is its inner tensor and no copy."""
        if not isinstance(tensor, ShimTensor):
            return tensor if tensor.is_cpu else self._reroute.to_host(tensor)
        inner, _, storage, _ = shim.content(tensor)
        if storage is not None and storage.mirror is not None:
            storage.mirror.copy.copy_(self.to_host(storage.mirror.original))
        return inner if inner.is_cpu else self._reroute.to_host(inner).to(tensor.dtype)

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        keeper, device = self._keeper, self._device
        if device.type == "cpu":
            return tensor
        stand_in = keeper.stand_in(tensor.dtype, device, tensor.layout != torch.strided)
        if stand_in is None:
            return self._reroute.to_device(tensor, device)
        inner = tensor if stand_in.store is None else self._reroute.to_device(tensor.to(stand_in.store), device)
        return keeper.adopt(inner, tensor.dtype, device)

    def write(self, destination: Tensor, source: Tensor) -> None:
        if not isinstance(destination, ShimTensor):
            return self._reroute.write(destination, source)
        inner = shim.content(destination).inner
        if inner.is_cpu:
            inner.copy_(source)
        else:
            self._reroute.write(inner, source.to(inner.dtype))
        self.settle(destination)

    def settle(self, tensor: ShimTensor) -> None:
        """Follow up a write to a ShimTensor's inner tensor."""
        shim.follow(tensor)
        storage = shim.content(tensor).storage
        if storage is not None and storage.mirror is not None:
            self.write(storage.mirror.original, storage.mirror.copy)


def serve(keeper: StandIns, call: Call, stand_in: StandIn) -> Any:
    call.require_one_device()
    return keeper.account(call, stand_in, lambda rule, reroute: ("host", _run(keeper, call, rule, reroute)))


def _run(keeper: StandIns, call: Call, rule: Rule, reroute: Reroute) -> Any:
    copies = HostCopies(keeper, reroute, call.device)
    cpu.require_leave(call, rule, reroute)

    def lowered(tensor: Tensor) -> Tensor:
        return copies.to_host(tensor) if shim.is_on_host(tensor) else tensor

    on_host = call.replace(**{name: map_tensors(lowered, value) for name, value in call.arguments.items()})
    result = cpu.serve(on_host, rule, copies)
    for tensor in call.tensors(call.op.written):
        if isinstance(tensor, ShimTensor) and shim.is_on_host(tensor):
            copies.settle(tensor)
    return with_own_arguments(call, result)


def with_own_arguments(call: Call, result: Any) -> Any:
    """The results, with the program's own tensors where the op returns an argument that it wrote."""
    owners = call.op.returned
    if len(owners) > 1:
        return tuple(call.arguments[owner] if owner else value for value, owner in zip(result, owners, strict=True))
    return call.arguments[owners[0]] if owners and owners[0] else result
