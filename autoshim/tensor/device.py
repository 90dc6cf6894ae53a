"""Plans that compute on the device, on the inner tensors of wrapped tensors and stand-ins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.errors import Unservable
from autoshim.ops import validity
from autoshim.ops.call import Call, map_tensors, needs_grad, tensors_in
from autoshim.policy import Rule
from autoshim.policy.model import StandIn
from autoshim.routing.routes import cpu, meta, results
from autoshim.tensor import host, packed_ops, packing, precision, rounding, shim, wrapping
from autoshim.tensor.host import HostCopies
from autoshim.tensor.shim import ShimTensor
from autoshim.tensor.stand_ins import StandIns

#: The dtype of each result as the program must see it. The last one also serves for any results after it.
Dtypes = Sequence[torch.dtype | None]
Convert = Callable[[Any], Any]


def serve_plain(call: Call) -> Any:
    """Run a call that involves no stand-in on the inner tensors. The router records it if the policy reroutes it."""
    result = call.replace(**{name: map_tensors(shim.unwrapped, value) for name, value in call.arguments.items()}).run()
    for tensor in call.tensors(call.op.written):
        shim.sync_metadata(tensor)
    return results.returned(call, result)


def plan(stand_ins: StandIns, call: Call, stand_in: StandIn) -> Kernel:
    """Plan the same op on the stand-ins' inner tensors, with its results rounded and wrapped as stand-ins."""
    call.require_one_device()
    op, dtypes = call.op, _result_dtypes(call)
    if dtypes is None:
        return host.plan(stand_ins, call, stand_in)
    if op.is_in_place and op.functional and _writes_a_new_result(stand_ins, call):
        return results.through_functional(call, op.functional)
    return packed_ops.plan(stand_ins, call, stand_in) or _on_values(stand_ins, call, stand_in, dtypes)


def _on_values(stand_ins: StandIns, call: Call, stand_in: StandIn, dtypes: Dtypes) -> Kernel:
    op = call.op
    on_device = call.converting(_converters(stand_ins, call, dtypes[0]), op)
    finishers = [_finisher(stand_ins, call, dtype) for dtype in dtypes]
    is_simple = op.returned == (None,) and not op.written and op.returns_a_tensor
    # An input can be a view of a host stand-in, in a dtype that the device supports.
    reads_the_host = any(map(shim.is_on_host, call.inputs))
    written = [
        (name, _rounder(stand_ins, call, each.dtype)) for name in call.written for each in call.tensors([name])[:1]
    ]
    route = "cast" if stand_in.store else "host"

    def finish(value: Any, position: int) -> Any:
        return map_tensors(finishers[min(position, len(finishers) - 1)], value)

    def serve(rule: Rule, reroute: Reroute, args: Any, kwargs: Any) -> tuple[str, Any]:
        sent = reroute.bytes_to_host - reroute.bytes_read
        if reads_the_host:
            cpu.require_allowed(Call(stand_ins.backend, op, args, kwargs), rule, reroute)
        result = on_device(*args, **kwargs)
        if is_simple:
            result = finishers[0](result)
        else:
            made = Call(stand_ins.backend, op, args, kwargs)
            for name, rounder in written:
                for tensor in made.tensors([name]):
                    _round_in_place(stand_ins, tensor, rounder)
                    shim.sync_metadata(tensor)
            result = results.returned(made, result, finish)
        if reroute.bytes_to_host - reroute.bytes_read == sent:
            return route, result
        reroute.note = f"The device cannot compute it in the dtype that stores it. See: autoshim explain {op.family}"
        return "cpu", result

    return stand_ins.with_accounting(op, stand_in, serve)


def can_widen(stand_ins: StandIns, call: Call) -> bool:
    """Whether this is a composite over stand-ins of one dtype that the device stores in another."""
    if call.op.family not in precision.FUSED_ELSEWHERE:
        return False
    dtype, *others = {tensor.dtype for tensor in call.inputs[:3]}
    return not others and stand_ins.store(dtype, call.device) not in (None, dtype)


def widened(stand_ins: StandIns, call: Call) -> Kernel:
    """Run a composite in the dtype that stores its operands, and round only its result."""
    op, dtype = call.op, call.inputs[0].dtype
    stand_in, store = stand_ins.stand_in(dtype, call.device), stand_ins.store(dtype, call.device)
    assert stand_in is not None
    is_plain = not any(map(shim.is_on_host, call.inputs)) and not any(map(wrapping.is_wrapped, call.inputs))
    direct = plan(stand_ins, call, stand_in) if is_plain and not torch.is_grad_enabled() else None
    names = [name for name in op.tensor_inputs if getattr(call.arguments[name], "dtype", None) == dtype]
    converted = call.converting(dict.fromkeys(names, lambda tensor: tensor.to(store)), op)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        # The inner tensors have no tangents, which forward-mode autograd follows even under `no_grad`.
        if direct is None or (dispatch.is_transformed() and dispatch.is_above_autograd()):
            return converted(*args, **kwargs).to(dtype)
        return direct(*args, **kwargs)

    return kernel


def _result_dtypes(call: Call) -> Dtypes | None:
    """The dtypes of the results. None sends the call to the CPU, which also raises the errors for mismatched dtypes."""
    op = call.op
    if op.family in precision.BITWISE_IN_FLOATS or validity.looks_invalid(call):
        return None
    operands = call.operands
    if call.arguments.get("dtype") is not None or not operands:
        return (call.arguments.get("dtype"),)
    if len({tensor.dtype for tensor in operands}) == 1 or op.family in precision.FUSED_ELSEWHERE:
        return (operands[0].dtype if operands[0].is_floating_point() else torch.get_default_dtype(),)
    if op.family in precision.ONE_DTYPE:
        return None
    if op.is_pointwise or op.family == "cat":
        return (call.common_dtype,)
    if not any(owner is None for owner in op.returned):
        return (None,)
    try:
        return meta.result_dtypes(call) or None
    except Unservable:
        return None


def _writes_a_new_result(stand_ins: StandIns, call: Call) -> bool:
    """Whether an in-place op is served by its functional form.

    Rounding can run out of memory, so it has to come before the write. Rules may also test `requires_grad`, which
    `_requiring_grad` can only keep for an operand that is not written.
    """
    if call.op.family in precision.MOVING and not (call.op.is_pointwise and needs_grad(call.inputs[:1])):
        return False
    dtype = call.inputs[0].dtype
    is_narrow = rounding.is_needed(dtype, stand_ins.store(dtype, call.device) or dtype)
    return is_narrow and not call.op.is_random and len(call.op.written) == 1


def _converters(stand_ins: StandIns, call: Call, dtype: torch.dtype | None) -> dict[str, Convert]:
    """For each argument that needs it, the function that converts it for the inner call."""
    device = call.device

    def lowered(tensor: Tensor) -> Tensor:
        if shim.is_on_host(tensor):
            reroute, store = this_thread.reroute, stand_ins.store(tensor.dtype, device) or tensor.dtype
            assert reroute is not None
            return reroute.to_device(HostCopies(stand_ins, reroute, device).to_host(tensor).to(store), device)
        if tensor.is_cpu and tensor.dim() == 0:
            return tensor.to(stand_ins.store(tensor.dtype, device) or tensor.dtype)
        return packing.values_of(tensor)

    converters: dict[str, Convert] = {}
    for name, value in call.arguments.items():
        tensors = tensors_in([value])
        if isinstance(value, torch.dtype):
            converters[name] = lambda dtype: stand_ins.store(dtype, device)
        elif name in call.written:
            converters[name] = functools.partial(map_tensors, shim.unwrapped)
        elif any(shim.is_on_host(x) or x.is_cpu or shim.is_packed(x) for x in tensors):
            converters[name] = functools.partial(map_tensors, lowered)
        elif any(isinstance(tensor, ShimTensor) for tensor in tensors):
            converters[name] = shim.unwrapped if tensors[0] is value else functools.partial(map_tensors, shim.unwrapped)
    if "self" in converters and "self" not in call.written and needs_grad(call.inputs[:1]):
        converters["self"] = functools.partial(_requiring_grad, converters["self"])
    if dtype is not None and stand_ins.stand_in(dtype, device):
        converters |= _narrowing(stand_ins, call, converters, dtype)
    return converters


def _requiring_grad(lower: Convert, tensor: Tensor) -> Tensor:
    """Keep `requires_grad` so that rules match. This is below autograd, so no node is added."""
    values = lower(tensor)
    is_safe = isinstance(values, Tensor) and values.is_floating_point() and not dispatch.is_above_autograd()
    return values.detach().requires_grad_() if is_safe else values


def _narrowing(stand_ins: StandIns, call: Call, lowering: dict[str, Convert], dtype: torch.dtype) -> dict[str, Convert]:
    """Converters that round the arguments which PyTorch rounds before it computes, so that `x == 0.1` can hold."""
    store = stand_ins.store(dtype, call.device) or dtype
    narrow = min(dtype, store, key=lambda each: each.itemsize)

    def number(default: float | None, value: float | None) -> float:
        return rounding.number(default if value is None else value, narrow, store)  # type: ignore[arg-type]

    def tensor(lower: Convert, value: Tensor) -> Tensor:
        values = lower(value)
        return (
            values.to(dtype).to(store)
            if values.is_cpu
            else rounding.tensor(values.to(store), dtype, stand_ins.bit_kernels)
        )

    if call.op.family == "nan_to_num":
        defaults = {"nan": 0.0, "posinf": torch.finfo(narrow).max, "neginf": torch.finfo(narrow).min}
        return {name: functools.partial(number, default) for name, default in defaults.items()}
    converters: dict[str, Convert] = {}
    for name in precision.CONVERTED_ARGUMENTS if call.op.family in precision.CONVERTING else ():
        value = None if name in call.op.written else call.arguments.get(name)
        if isinstance(value, int | float):
            converters[name] = functools.partial(number, None)
        elif isinstance(value, Tensor) and value.dtype not in (dtype, torch.bool) and rounding.is_needed(dtype, store):
            converters[name] = functools.partial(tensor, lowering.get(name, shim.unwrapped))
    return converters


def _finisher(stand_ins: StandIns, call: Call, dtype: torch.dtype | None) -> Convert:
    """The function that rounds a result of the inner call, and wraps it as a stand-in."""
    store = None if dtype is None else stand_ins.store(dtype, call.device)
    if dtype is None or store in (None, dtype):
        return lambda values: values
    rounder = _rounder(stand_ins, call, dtype)
    adopt = stand_ins.adopter(dtype, call.device)
    is_packed = dtype.itemsize == 1 and stand_ins.packs(
        dtype, call.device
    )  # float8 results are packed, since that dtype is for storage.

    def finish(values: Tensor) -> Tensor:
        if values.dtype != store:
            return values
        values = values if rounder is None else rounder(values)
        return adopt(packing.bits_of(values, dtype, stand_ins.bit_kernels) if is_packed else values)

    return finish


def _rounder(stand_ins: StandIns, call: Call, dtype: torch.dtype) -> Convert | None:
    """The function that rounds the call's results of a dtype, or None if they need no rounding."""
    family, arguments = call.op.family, call.arguments
    only_moves = family in precision.MOVING and not (arguments.get("accumulate") or arguments.get("reduce"))
    if only_moves and all(tensor.dtype == dtype for tensor in call.operands):
        return None
    if not rounding.is_needed(dtype, stand_ins.store(dtype, call.device) or dtype):
        return None
    rounder = functools.partial(rounding.tensor, dtype=dtype, kernels=stand_ins.bit_kernels)
    if family not in ("uniform", "rand"):
        return rounder
    start, end = arguments.get("from", 0.0), arguments.get("to", 1.0)
    # Rounding can carry a uniform draw up to the end of its range, which is excluded.
    return lambda values: (rounded := rounder(values)).masked_fill(rounded >= end, start)


def _round_in_place(stand_ins: StandIns, tensor: Tensor, rounder: Convert | None) -> None:
    if rounder is not None and isinstance(tensor, ShimTensor):
        inner = shim.unwrapped(tensor)
        stand_ins.backend.write(inner, rounder(inner))
