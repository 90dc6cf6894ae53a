"""`copy_` to or from a stand-in, on which `to`, `cpu` and `float` are built."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.rewrites.complex.basics import pairs_of
from autoshim.routing.routes import cpu
from autoshim.tensor import packing, rounding, shim
from autoshim.tensor.host import HostCopies, stored
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns
from autoshim.tensor.storage import Storage


def plan(stand_ins: StandIns, call: Call, stand_in: StandIn) -> Kernel:
    op = call.op

    def to_the_cpu(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if not destination.is_meta:
            shim.unwrapped(destination).copy_(read(stand_ins, source))
        return destination

    def serve(rule: Rule, reroute: Reroute, args: Any, kwargs: Any) -> tuple[str, Any]:
        destination, source = args[:2]
        copies = HostCopies(stand_ins, reroute, destination.device)
        on_host = shim.is_on_host(destination) or shim.is_on_host(source)
        if on_host:
            cpu.require_allowed(Call(stand_ins.backend, op, args, kwargs), rule, reroute)
        if shim.is_on_host(destination):
            target, values = copies.to_host(destination), copies.to_host(source)
            # C++ cannot tell that two ShimTensors are aliases, so `matmul(out=)` copies its result onto itself.
            target.copy_(values.clone() if values.data_ptr() == target.data_ptr() else values)
            copies.settle(destination)
        else:
            target = shim.unwrapped(destination)
            if on_host or source.device.type != destination.device.type:
                values = copies.to_host(source).to(destination.dtype)
                is_exact = values.is_complex() or shim.is_packed(destination)
                _upload(reroute, target, (stored if is_exact else rounding.fitted)(values, target.dtype))
            elif shim.is_paired(destination):
                target.copy_(pairs_of(source, target.dtype, target.device))
            else:
                source = _real_part(source, destination.dtype) if shim.is_paired(source) else source
                target.copy_(_converted(stand_ins, source, destination))
        return "host" if on_host else "cast", destination

    # A plan's key does not tell a CPU tensor from a meta tensor.
    return (
        to_the_cpu
        if call.arguments["self"].device.type in ("cpu", "meta")
        else stand_ins.with_accounting(op, stand_in, serve)
    )


def _real_part(source: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return source != 0
    source.new_empty(1, device="cpu").to(dtype)  # Trigger PyTorch's warning that the imaginary part is lost.
    return shim.unwrapped(source).select(-1, 0)


def _upload(reroute: Reroute, target: Tensor, values: Tensor) -> None:
    # Upload directly, with no temporary on the device. Loading weights takes this path.
    if target.shape == values.shape and target.is_contiguous():
        reroute.write(target, values.contiguous())
    else:
        target.copy_(reroute.to_device(values, target.device))


def _converted(stand_ins: StandIns, source: Tensor, destination: Tensor) -> Tensor:
    """The source's values as the destination's inner tensor must hold them: rounded to its dtype, or as packed bits."""
    dtype, is_packed = destination.dtype, shim.is_packed(destination)
    if is_packed and shim.is_packed(source):
        return shim.unwrapped(source) if source.dtype == dtype else packing.converted(source, dtype, as_bits=True)
    values, store = (
        packing.values_of(source).resolve_neg(),
        torch.float32 if is_packed else shim.unwrapped(destination).dtype,
    )
    if source.dtype not in (dtype, torch.bool) and rounding.is_needed(dtype, store):
        values = rounding.tensor(values.to(store), dtype, stand_ins.bit_kernels)
    return packing.bits_of(values.to(store), dtype, stand_ins.bit_kernels) if is_packed else values


def resolve_neg(stand_ins: StandIns, tensor: Tensor) -> Tensor:
    """`clone` of a tensor with the negative bit. It stays a ShimTensor, as PyTorch redispatches the call with it."""
    inside, inner = shim.content(cast(ShimTensor, tensor)), read(stand_ins, tensor).clone()
    storage = inside.storage and Storage(inside.storage.format._replace(is_mirror=False), inner)
    return shim.make(inside._replace(inner=inner, storage=storage), tensor.dtype, tensor.device)


def read(stand_ins: StandIns, tensor: Tensor) -> Tensor:
    """A tensor's values on the CPU. The program asked for them, so the copy is not recorded as a reroute."""
    reroute = this_thread.reroute or Reroute(stand_ins.backend, strict=False)
    return HostCopies(stand_ins, reroute, tensor.device).to_host(tensor)
