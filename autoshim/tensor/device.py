"""Calls that stay on the device: on wrapped tensors as they are, and on stand-ins in the dtype that stores them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.reroute import Reroute
from autoshim.errors import Unservable
from autoshim.ops.call import Call, map_tensors
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.routing.routes import cpu
from autoshim.routing.routes.outline import outline
from autoshim.tensor import host, precision, rounding, shim
from autoshim.tensor.host import HostCopies
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns

#: The dtype of each result as the program must see it. The last one also serves for any results after it.
Dtypes = Sequence[torch.dtype | None]


def serve_plain(call: Call) -> Any:
    """A call in which no stand-in takes part. If the policy reroutes it, the router books that."""
    result = call.replace(**{name: map_tensors(shim.unwrapped, value) for name, value in call.arguments.items()}).run()
    for tensor in call.tensors(call.op.written):
        shim.follow(tensor)
    return host.with_own_arguments(call, result)


def serve(keeper: StandIns, call: Call, stand_in: StandIn) -> Any:
    call.require_one_device()
    dtypes = _result_dtypes(call)
    if dtypes is None:
        return host.serve(keeper, call, stand_in)

    def run(rule: Rule, reroute: Reroute) -> tuple[str, Any]:
        sent = reroute.bytes_to_host
        result = _run(keeper, call, dtypes, rule, reroute)
        if reroute.bytes_to_host == sent:
            return "cast" if stand_in.store else "host", result
        reroute.note = (
            f"The device has no way to compute it in the dtype that stores it. See: autoshim explain {call.op.family}"
        )
        return "cpu", result

    return keeper.account(call, stand_in, run)


def can_widen(keeper: StandIns, call: Call) -> bool:
    """Whether this is attention over stand-ins of one dtype that the device stores in another."""
    if call.op.family != precision.ATTENTION:
        return False
    dtype, *others = {tensor.dtype for tensor in call.tensors(("query", "key", "value"))}
    return not others and keeper.store(dtype, call.device) not in (None, dtype)


def widened(keeper: StandIns, call: Call) -> Tensor:
    """Run a composite in the dtype that stores its operands, and round only its result."""
    dtype = call.inputs[0].dtype
    store = keeper.store(dtype, call.device)

    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(store) if tensor.dtype == dtype else tensor

    changes = {name: map_tensors(wide, call.arguments[name]) for name in call.op.tensor_inputs}
    return call.replace(**changes).run().to(dtype)


def _result_dtypes(call: Call) -> Dtypes | None:
    """None if the CPU must serve the call, which it may do by raising PyTorch's own error for mismatched dtypes."""
    op = call.op
    if op.family in precision.BITWISE_IN_FLOATS:
        return None
    operands = call.operands
    if call.arguments.get("dtype") is not None or not operands:
        return (call.arguments.get("dtype"),)
    if len({tensor.dtype for tensor in operands}) == 1:
        return (operands[0].dtype if operands[0].is_floating_point() else torch.get_default_dtype(),)
    if op.family in precision.ONE_DTYPE:
        return None
    if op.is_pointwise or op.family == "cat":
        return (call.common_dtype,)
    if not any(owner is None for owner in op.returned):
        return (None,)
    try:
        return outline(call) or None
    except Unservable:
        return None


def _run(keeper: StandIns, call: Call, dtypes: Dtypes, rule: Rule, reroute: Reroute) -> Any:
    op, device = call.op, call.device
    copies = HostCopies(keeper, reroute, device)

    def lowered(tensor: Tensor) -> Tensor:
        store = keeper.store(tensor.dtype, device) or tensor.dtype
        if shim.is_on_host(tensor):  # A view, of a dtype that the device can take.
            cpu.require_leave(call, rule, reroute)
            return reroute.to_device(copies.to_host(tensor).to(store), device)
        return tensor.to(store) if tensor.is_cpu and tensor.dim() == 0 else shim.unwrapped(tensor)

    changes = {name: map_tensors(lowered, call.arguments[name]) for name in (*op.tensor_inputs, *op.outs)}
    for name, value in call.arguments.items():
        if isinstance(value, torch.dtype):
            changes[name] = keeper.store(value, device)
    if dtypes[0] is not None and keeper.stand_in(dtypes[0], device):
        changes |= _narrowed(call, changes, dtypes[0], keeper.store(dtypes[0], device) or dtypes[0])
    on_device = call.replace(**changes)
    result = on_device.run()

    def finished(values: Tensor, dtype: torch.dtype) -> Tensor:
        if not rounding.is_needed(dtype) or not values.numel() or _only_moves(call, dtype):
            return values
        return _below_bound(call, rounding.tensor(values, dtype))

    for tensor in call.tensors(op.written):
        if isinstance(tensor, ShimTensor):
            inner = shim.content(tensor).inner
            if inner.dtype != tensor.dtype and (values := finished(inner, tensor.dtype)) is not inner:
                keeper.backend.write(inner, values)
            shim.follow(tensor)

    def returned(value: Any, position: int) -> Any:
        dtype = dtypes[min(position, len(dtypes) - 1)]

        def adopted(values: Tensor) -> Tensor:
            if dtype is None or dtype == values.dtype or keeper.store(dtype, device) != values.dtype:
                return values
            return keeper.adopt(finished(values, dtype), dtype, device)

        return value if op.returned[position] else map_tensors(adopted, value)

    if len(op.returned) > 1:
        result = tuple(returned(value, position) for position, value in enumerate(result))
    elif op.returned:
        result = returned(result, 0)
    return host.with_own_arguments(call, result)


def _narrowed(call: Call, lowered: dict[str, Any], dtype: torch.dtype, store: torch.dtype) -> dict[str, Any]:
    """The arguments that PyTorch would convert to the narrow dtype before it computes, so that `x == 0.1` can hold."""
    narrow = min(dtype, store, key=lambda each: each.itemsize)
    if call.op.family == "nan_to_num":
        limits = torch.finfo(narrow)
        given = {"nan": 0.0, "posinf": limits.max, "neginf": limits.min}
        given |= {name: call.arguments[name] for name in given if call.arguments[name] is not None}
        return {name: rounding.number(value, narrow) for name, value in given.items()}
    if call.op.family not in precision.CONVERTING:
        return {}
    changes: dict[str, Any] = {}
    for name in precision.CONVERTED_ARGUMENTS.intersection(call.arguments).difference(call.op.written):
        value = call.arguments[name]
        if isinstance(value, int | float):
            changes[name] = rounding.number(value, narrow)
        elif isinstance(value, Tensor) and value.dtype not in (dtype, torch.bool) and rounding.is_needed(dtype):
            values = lowered[name]
            changes[name] = values.to(dtype).to(store) if values.is_cpu else rounding.tensor(values.to(store), dtype)
    return changes


def _only_moves(call: Call, dtype: torch.dtype) -> bool:
    """Whether each value of the result is one that the dtype has already."""
    if call.op.family not in precision.MOVING or call.arguments.get("accumulate") or call.arguments.get("reduce"):
        return False
    return all(tensor.dtype == dtype for tensor in call.operands)


def _below_bound(call: Call, values: Tensor) -> Tensor:
    """Rounding can carry a uniform draw up to the end of its range, which is excluded."""
    if call.op.family not in ("uniform", "rand"):
        return values
    return values.masked_fill(values >= call.arguments.get("to", 1.0), call.arguments.get("from", 0.0))
