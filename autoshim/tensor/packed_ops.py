"""Plans for the calls on packed stand-ins that must not simply be given a float32 copy of each operand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call, map_tensors
from autoshim.policy.model import StandIn
from autoshim.routing.routes import results
from autoshim.tensor import packing, precision, shim
from autoshim.tensor.stand_ins import StandIns

#: A product widens at most this many elements of a weight at once. Each takes 8 bytes meanwhile.
MAX_WIDENED = 2**24

#: For each product, the operands that can be split, each with its axis to split and the matching axis of the result.
_PRODUCT_AXES = {
    "linear": {"weight": (0, -1)},
    "mm": {"mat2": (1, -1), "self": (0, -2)},
    "addmm": {"mat2": (1, -1), "mat1": (0, -2)},
    "bmm": {"mat2": (2, -1), "self": (1, -2)},
    "baddbmm": {"batch2": (2, -1), "batch1": (1, -2)},
    "mv": {"self": (0, -1)},
}
_ADDENDS = {"linear": "bias", "addmm": "self", "baddbmm": "self"}


def plan(stand_ins: StandIns, call: Call, stand_in: StandIn) -> Kernel | None:
    """Plan a call on packed stand-ins. None if converting the operands to float32 is good enough."""
    writes_packed = any(map(shim.is_packed, call.tensors(call.written)))
    if not writes_packed and not any(map(shim.is_packed, call.inputs)):
        return None
    kernel = _on_bits(stand_ins, call) or _conversion(stand_ins, call) or _product_in_pieces(call)
    if kernel is None and writes_packed:
        kernel = call.kernel(functools.partial(_through_wide_copies, stand_ins))
    return kernel and stand_ins.with_accounting(
        call.op, stand_in, lambda _, __, args, kwargs: ("cast", kernel(*args, **kwargs))
    )


def bits_of(stand_ins: StandIns, tensor: Tensor) -> Tensor:
    """The bits of a bfloat16 or float8 tensor, whether it is packed, wide or on the CPU."""
    if tensor.is_cpu:
        return tensor.resolve_neg().view(packing.container(tensor.dtype))
    inner = shim.unwrapped(tensor)
    return inner if shim.is_packed(tensor) else packing.bits_of(inner, tensor.dtype, stand_ins.bit_kernels)


def _on_bits(stand_ins: StandIns, call: Call) -> Kernel | None:
    """Plan an op that only copies elements to run on their bits, so that it converts nothing. None for other ops."""
    op, arguments = call.op, call.arguments
    if op.family not in precision.COPYING or op.outs or arguments.get("accumulate"):
        return None
    first, *others = call.operands
    dtype = first.dtype
    if not shim.is_packed(first) or arguments.get("dtype") not in (None, dtype):
        return None
    if any(x.dtype != dtype or shim.is_on_host(x) or not (op.is_in_place or shim.is_packed(x)) for x in others):
        return None

    def code(number: complex) -> Any:
        return bits_of(stand_ins, torch.full((), number, dtype=dtype, device="cpu")).item()

    to_bits = functools.partial(map_tensors, functools.partial(bits_of, stand_ins))
    converters: dict[str, Callable[[Any], Any]] = {
        name: to_bits if name in call.operand_names else functools.partial(map_tensors, shim.unwrapped)
        for name in op.tensor_inputs
    }
    if "value" in arguments and "value" not in converters:
        converters["value"] = code
    if "dtype" in arguments:
        converters["dtype"] = lambda dtype: None
    kernel, adopt = call.converting(converters, op), stand_ins.adopter(dtype, call.device)

    def in_place(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        kernel(tensor, *args, **kwargs)
        return tensor

    return in_place if op.is_in_place else lambda *args, **kwargs: adopt(kernel(*args, **kwargs))


def _conversion(stand_ins: StandIns, call: Call) -> Kernel | None:
    """`to(dtype)` by one lookup. The result is packed if its dtype can be."""
    if call.op.name != "aten::_to_copy":
        return None
    source, dtype = call.inputs[0], call.arguments["dtype"]
    is_packed = stand_ins.packs(dtype, call.device)
    is_held = dtype in (torch.float16, torch.float32) and stand_ins.stand_in(dtype, call.device) is None
    keeps_layout = call.arguments["memory_format"] in (None, torch.preserve_format) and 0 not in source.stride()
    if not (keeps_layout and (is_packed or is_held)):
        return None
    adopt = stand_ins.adopter(dtype, call.device)
    return lambda tensor, **options: adopt(packing.converted(tensor, dtype, as_bits=is_packed))


def _product_in_pieces(call: Call) -> Kernel | None:
    """A product with a large weight, a block of the result's rows or columns at a time."""
    for name, (axis, result_axis) in ({} if call.op.written else _PRODUCT_AXES.get(call.op.family, {})).items():
        weight = call.arguments[name]
        if (
            shim.is_packed(weight)
            and weight.numel() > MAX_WIDENED
            and weight.dim() > max(axis, 1)
            and weight.size(axis) > 1
        ):
            return call.kernel(functools.partial(_in_pieces, name, axis, result_axis))
    return None


def _in_pieces(name: str, axis: int, result_axis: int, call: Call) -> Tensor:
    weight, addend_name = call.arguments[name], _ADDENDS.get(call.op.family, "")
    length, addend = weight.size(axis), call.arguments.get(addend_name)
    has_the_axis = addend is not None and addend.dim() >= -result_axis and addend.size(result_axis) == length
    step = max(MAX_WIDENED * length // weight.numel(), 1)
    pieces = []
    for start in range(0, length, step):
        count = min(step, length - start)
        changes = {name: weight.narrow(axis, start, count)}
        if has_the_axis:
            changes[addend_name] = addend.narrow(result_axis, start, count)  # type: ignore[union-attr]
        pieces.append(call.replace(**changes).run())
    return torch.cat(pieces, result_axis)


def _through_wide_copies(stand_ins: StandIns, call: Call) -> Any:
    """Let the op write to a wide stand-in in place of each packed one, and then copy those back."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def widened(tensor: Tensor) -> Tensor:
        if shim.is_packed(tensor) and id(tensor) not in copies:
            copies[id(tensor)] = tensor, stand_ins.adopter(tensor.dtype, tensor.device)(packing.values_of(tensor))
        return copies[id(tensor)][1] if id(tensor) in copies else tensor

    result = call.replace(**{name: map_tensors(widened, call.arguments[name]) for name in call.written}).run()
    results.deliver([packed for packed, _ in copies.values()], [wide for _, wide in copies.values()])
    return results.returned(call, result)
