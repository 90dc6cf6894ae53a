"""Calls on tensors that only the host can hold: the CPU route, with stand-ins on either side of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Reroute
from autoshim.ops.call import Call, map_tensors
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.rewrites.complex.basics import as_complex, as_real
from autoshim.routing.routes import cpu, results
from autoshim.tensor import shim
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns


class HostCopies(Reroute):
    """A reroute whose copies also handle stand-ins. The bytes are counted in the reroute that it wraps."""

    def __init__(self, stand_ins: StandIns, reroute: Reroute, device: torch.device) -> None:
        super().__init__(reroute.backend, reroute.strict)
        self.steps = reroute.steps
        self._stand_ins, self._reroute, self._device = stand_ins, reroute, device

    def to_host(self, tensor: Tensor) -> Tensor:
        """A tensor's values on the CPU. For a stand-in that is kept there, this is its inner tensor and not a copy."""
        if not isinstance(tensor, ShimTensor):
            return tensor if tensor.is_cpu else self._reroute.to_host(tensor)
        inner, storage = shim.content(tensor).inner, shim.content(tensor).storage
        if storage is not None and storage.mirror is not None:
            storage.mirror.copy.copy_(self.to_host(storage.mirror.original))
        if shim.is_paired(tensor):
            return as_complex(self._reroute.to_host(inner))
        if shim.is_packed(tensor):
            return self._reroute.to_host(inner).view(tensor.dtype)
        return inner if inner.is_cpu else self._reroute.to_host(inner).to(tensor.dtype)

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        stand_ins, device = self._stand_ins, self._device
        if device.type == "cpu":
            return tensor
        stand_in = stand_ins.stand_in(tensor.dtype, device, tensor.layout != torch.strided)
        if stand_in is None:
            return self._reroute.to_device(tensor, device)
        inner = tensor if stand_in.store is None else self._reroute.to_device(stored(tensor, stand_in.store), device)
        return stand_ins.adopter(tensor.dtype, device, stand_in.sparse)(inner)

    def write(self, destination: Tensor, source: Tensor) -> None:
        if not isinstance(destination, ShimTensor):
            return self._reroute.write(destination, source)
        inner = shim.content(destination).inner
        if inner.is_cpu:
            inner.copy_(source)
        else:
            self._reroute.write(inner, stored(source.to(destination.dtype), inner.dtype))
        self.settle(destination)

    def settle(self, tensor: ShimTensor) -> None:
        """After a write to the inner tensor, update the wrapper's sizes, and the device tensor that it mirrors."""
        shim.sync_metadata(tensor)
        storage = shim.content(tensor).storage
        if storage is not None and storage.mirror is not None:
            self.write(storage.mirror.original, storage.mirror.copy)


def stored(values: Tensor, store: torch.dtype) -> Tensor:
    """CPU values as the device keeps them. An integer `store` holds their bits."""
    if not store.is_floating_point and values.is_floating_point():
        return values.resolve_neg().view(store)
    return as_real(values).contiguous() if values.is_complex() and not store.is_complex else values.to(store)


def plan(stand_ins: StandIns, call: Call, stand_in: StandIn) -> Kernel:
    call.require_one_device()
    op = call.op

    def serve(rule: Rule, reroute: Reroute, args: Any, kwargs: Any) -> tuple[str, Any]:
        return "host", run(stand_ins, Call(stand_ins.backend, op, args, kwargs), rule, reroute)

    return stand_ins.with_accounting(op, stand_in, serve)


def run(stand_ins: StandIns, call: Call, rule: Rule, reroute: Reroute) -> Any:
    copies = HostCopies(stand_ins, reroute, call.device)
    cpu.require_allowed(call, rule, reroute)

    def lowered(tensor: Tensor) -> Tensor:
        return copies.to_host(tensor) if shim.is_on_host(tensor) else tensor

    on_host = call.replace(**{name: map_tensors(lowered, value) for name, value in call.arguments.items()})
    result = cpu.serve(on_host, rule, copies)
    for tensor in call.tensors(call.op.written):
        if isinstance(tensor, ShimTensor) and shim.is_on_host(tensor):
            copies.settle(tensor)
    return results.returned(call, result)
