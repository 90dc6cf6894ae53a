"""The CPU route: copy the inputs to the host, make the very same call there, and copy back what it made or wrote."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim import ops, rewrites
from autoshim.dispatch.reroute import Reroute
from autoshim.errors import StrictError, Unservable
from autoshim.ops import families
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.policy import Rule

# They replace all of `self`, so its old values need not cross.
_OVERWRITING = ("fill", "zero", "copy", "uniform", "normal", "random", "exponential", "cauchy", "log_normal")


def serve(call: Call, rule: Rule, reroute: Reroute) -> Any:
    op, device = call.op, call.device
    require_leave(call, rule, reroute)
    if op.is_view:
        raise NotImplementedError(f"{call} returns a view, which a copy on the CPU cannot replace")

    unread = (*op.outs, "self") if op.is_in_place and op.family in _OVERWRITING else op.outs
    copies: dict[int, Tensor] = {}  # By identity, so that a tensor passed twice is one tensor on the host too.
    for tensor in call.tensors(name for name in op.tensor_inputs if name not in unread):
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor if tensor.is_cpu else reroute.to_host(tensor)
    for tensor in call.tensors(unread):
        if id(tensor) not in copies:
            copies[id(tensor)] = (
                tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            )

    on_host = {name: map_tensors(lambda tensor: copies[id(tensor)], value) for name, value in call.arguments.items()}
    if "device" in on_host:
        on_host["device"] = torch.device("cpu")
    if on_host.get("generator") is not None:
        on_host["generator"] = call.backend.host_generator(on_host["generator"])
    result = run_on_host(call.replace(**on_host))

    for tensor in {id(tensor): tensor for tensor in call.tensors(written(call))}.values():
        if not tensor.is_cpu:
            reroute.write(tensor, copies[id(tensor)])

    def returned(value: Any, owner: str | None) -> Any:
        return call.arguments[owner] if owner else map_tensors(lambda tensor: reroute.to_device(tensor, device), value)

    if len(op.returned) > 1:
        return tuple(map(returned, result, op.returned))
    return returned(result, op.returned[0]) if op.returned else None


def require_leave(call: Call, rule: Rule, reroute: Reroute) -> None:
    """Raise unless the call may leave the device."""
    if not reroute.may_leave:
        raise Unservable(f"it needs {call.op.label}, which runs on the CPU")
    if reroute.strict:
        raise StrictError(f"{call} would run on the CPU, which strict forbids. {rule.reason}")


def written(call: Call) -> frozenset[str]:
    if call.arguments.get("training") is False and "running_mean" in call.arguments:
        return frozenset(call.op.outs)
    return call.op.written


def run_on_host(call: Call) -> Any:
    """Make a call whose tensors are on the CPU, also of an op that PyTorch never calls there."""
    name, arguments = call.op.name, call.arguments
    if name == "aten::convolution_overrideable":
        return call.apply(ops.get("convolution"))
    if name == "aten::convolution_backward_overrideable":
        grad_output, source, weight, *rest = arguments.values()
        return ops.get("convolution_backward")(grad_output, source, weight, [grad_output.shape[1]], *rest)
    return call.apply(rewrites.find(call)[-1]) if name in families.DEVICE_ONLY else call.run()


def book_fallback(call: Call, result: Any, reroute: Reroute) -> None:
    """Count what the backend's own fallback moved: every tensor argument one way, and every result the other."""
    arguments = tensors_in(call.arguments.values())
    results = {id(tensor): tensor for tensor in call.tensors(written(call)) + tensors_in([result])}
    reroute.bytes_to_host += sum(tensor.nbytes for tensor in arguments if not tensor.is_cpu)
    reroute.bytes_to_device += sum(tensor.nbytes for tensor in results.values() if not tensor.is_cpu)
