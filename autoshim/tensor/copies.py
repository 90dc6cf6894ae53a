"""`copy_` to or from a stand-in, on which `to`, `cpu` and `float` are built."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.routing.routes import cpu
from autoshim.tensor import rounding, shim
from autoshim.tensor.host import HostCopies
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns
from autoshim.tensor.storage import Storage


def copy_(keeper: StandIns, call: Call, stand_in: StandIn) -> Tensor:
    destination, source = call.arguments["self"], call.arguments["src"]
    if destination.is_cpu:
        shim.unwrapped(destination).copy_(read(keeper, source))
        return destination

    def run(rule: Rule, reroute: Reroute) -> tuple[str, Any]:
        copies = HostCopies(keeper, reroute, destination.device)
        on_host = shim.is_on_host(destination) or shim.is_on_host(source)
        if on_host:
            cpu.require_leave(call, rule, reroute)
        if shim.is_on_host(destination):
            target, values = copies.to_host(destination), copies.to_host(source)
            # C++ cannot tell that two ShimTensors are aliases, so `matmul(out=)` copies its result onto itself.
            target.copy_(values.clone() if values.data_ptr() == target.data_ptr() else values)
            copies.settle(destination)
        else:
            target = shim.unwrapped(destination)
            if on_host or source.is_cpu:
                values = copies.to_host(source).to(destination.dtype).to(target.dtype)
                values = reroute.to_device(values, destination.device)
            else:
                values = _converted(source, destination.dtype, target.dtype)
            target.copy_(values)
        return "host" if on_host else "cast", destination

    return keeper.account(call, stand_in, run)


def _converted(source: Tensor, dtype: torch.dtype, store: torch.dtype) -> Tensor:
    values = shim.unwrapped(source)
    if dtype in (store, source.dtype) or source.dtype == torch.bool or not rounding.is_needed(dtype):
        return values
    return rounding.tensor(values.to(store), dtype) if values.numel() else values


def resolve_neg(keeper: StandIns, tensor: Tensor) -> Tensor:
    """PyTorch clones such an operand and carries on with the same call, which must still find a ShimTensor in it."""
    inside = shim.content(cast(ShimTensor, tensor))
    storage = inside.storage and Storage(keeper, inside.storage.stand_in, inside.storage.dtype)
    return shim.make(inside._replace(inner=read(keeper, tensor).clone(), storage=storage), tensor.dtype, tensor.device)


def read(keeper: StandIns, tensor: Tensor) -> Tensor:
    """The values on the CPU. The program asked for them, so this is no reroute and is not booked as one."""
    reroute = this_thread.reroute or Reroute(keeper.backend, strict=False)
    return HostCopies(keeper, reroute, tensor.device).to_host(tensor)
