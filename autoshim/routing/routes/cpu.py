"""The CPU route: copy the inputs to the host, make the very same call there, and copy back what it made or wrote."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim import ops, rewrites
from autoshim.dispatch.reroute import Reroute
from autoshim.errors import StrictError, Unservable
from autoshim.ops import families, validity
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.policy import Rule
from autoshim.routing.routes import meta, results

# Ops that overwrite all of `self`, so its old values need not be copied to the CPU.
_OVERWRITING = ("fill", "zero", "copy", "uniform", "normal", "random", "exponential", "cauchy", "log_normal")

# Under `strict`, a call on inputs up to this size is tried on the CPU, in case it is the program's own mistake.
_TRIED_ELEMENTS = 1 << 24


def serve(call: Call, rule: Rule, reroute: Reroute) -> Any:
    if reroute.strict and reroute.may_use_cpu and _may_be_a_mistake(call):
        _run_on_copies(call, reroute)
    require_allowed(call, rule, reroute)
    result, copies = _run_on_copies(call, reroute)
    for tensor in {id(tensor): tensor for tensor in call.tensors(call.written)}.values():
        if not tensor.is_cpu:
            reroute.write(tensor, copies[id(tensor)])
    device = call.device
    return results.returned(call, result, lambda value, _: map_tensors(lambda x: reroute.to_device(x, device), value))


def _run_on_copies(call: Call, reroute: Reroute) -> tuple[Any, dict[int, Tensor]]:
    """Run the call on CPU copies. Returns the result, and the copies by the `id` of their originals."""
    op = call.op
    if op.is_view:
        raise NotImplementedError(f"{call} returns a view, which a copy on the CPU cannot replace")
    unread = (*op.outs, "self") if op.is_in_place and op.family in _OVERWRITING else op.outs
    copies: dict[int, Tensor] = {}
    for tensor in call.tensors(name for name in op.tensor_inputs if name not in unread):
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor if tensor.is_cpu else reroute.to_host(tensor)
    for tensor in call.tensors(unread):
        if id(tensor) not in copies:
            blank = tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            copies[id(tensor)] = blank

    on_host = {name: map_tensors(lambda tensor: copies[id(tensor)], value) for name, value in call.arguments.items()}
    if "device" in on_host:
        on_host["device"] = torch.device("cpu")
    if "generator" in on_host:
        on_host["generator"] = call.backend.host_generator(on_host["generator"])
    return run_on_host(call.replace(**on_host)), copies


def require_allowed(call: Call, rule: Rule, reroute: Reroute) -> None:
    """Raise unless the call may leave the device."""
    if not reroute.may_use_cpu:
        raise Unservable(f"it needs {call.op.label}, which runs on the CPU")
    if reroute.strict:
        raise StrictError(f"{call} would run on the CPU, which strict forbids. {reroute.note or rule.reason}")
    reroute.used_cpu = True


def _may_be_a_mistake(call: Call) -> bool:
    """Whether to try a call on the CPU under `strict`, so that an invalid call raises PyTorch's own error."""
    if call.op.is_random or any(tensor.is_cpu for tensor in call.tensors(call.op.written)):
        return False
    if sum(tensor.numel() for tensor in call.inputs) <= _TRIED_ELEMENTS:
        return True
    try:
        meta.result_dtypes((call.op.outs and call.as_functional()) or call)
    except Unservable:
        return True
    return False


def run_on_host(call: Call) -> Any:
    """Run a call on CPU tensors, even for an op that has no CPU kernel, such as `convolution_overrideable`."""
    name, arguments = call.op.name, call.arguments
    validity.require_safe_on_the_cpu(call)
    if name == "aten::convolution_overrideable":
        return call.apply(ops.get("convolution"))
    if name == "aten::convolution_backward_overrideable":
        grad_output, source, weight, *rest = arguments.values()
        return ops.get("convolution_backward")(grad_output, source, weight, [grad_output.shape[1]], *rest)
    return call.apply(rewrites.find(call)[-1].kernel) if name in families.DEVICE_ONLY else call.run()


def count_fallback(call: Call, result: Any, reroute: Reroute) -> None:
    """Count what the backend's own fallback moved: every tensor argument one way, and every result the other."""
    arguments = tensors_in(call.arguments.values())
    made = {id(tensor): tensor for tensor in call.tensors(call.written) + tensors_in([result])}
    reroute.bytes_to_host += sum(tensor.nbytes for tensor in arguments if not tensor.is_cpu)
    reroute.bytes_to_device += sum(tensor.nbytes for tensor in made.values() if not tensor.is_cpu)
