"""The cast route: the same op in a dtype for which the device's kernel is right."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from autoshim._torch.dispatch import Kernel
from autoshim.errors import Unservable
from autoshim.ops import families
from autoshim.ops.call import Call, map_tensors
from autoshim.policy import Rule
from autoshim.routing.routes import meta, variants
from autoshim.routing.routes.variants import Variant

# For each dtype, the wider dtypes to try, in order. Each holds all of its values. Nothing is narrowed unless a rule
# says `to`.
_WIDER = {
    torch.bool: (torch.int32, torch.int64, torch.float32),
    torch.uint8: (torch.int32, torch.int64, torch.float32),
    torch.int8: (torch.int32, torch.int64, torch.float32),
    torch.int16: (torch.int32, torch.int64, torch.float32),
    torch.int32: (torch.int64,),
    torch.float16: (torch.float32,),
    torch.bfloat16: (torch.float32,),
}

# Ops whose results depend on how many bits the dtype has.
_WIDTH_MATTERS = ("bitwise_not", "random", "nextafter", "nan_to_num")

# Ops whose integer operands are not cast to float32, which holds a small integer but not a sum or a product of many.
_ACCUMULATING = families.PRODUCTS | families.names("sum prod cumsum cumprod pow mul addcmul convolution_overrideable")


def plan(call: Call, rule: Rule) -> Kernel:
    if rule.to is not None and len(call.tensors(call.written - {*call.op.outs})) > call.op.is_in_place:
        raise Unservable("a write to a converted copy would be lost")
    dtypes = list(_dtypes_to_try(call.as_functional() or call, rule))
    return variants.plan(call, rule, lambda functional: (_in(functional, dtype) for dtype in dtypes))


def _dtypes_to_try(call: Call, rule: Rule) -> Iterator[torch.dtype]:
    # The results are cast back, so their dtype has to be known.
    first = next(filter(None, meta.result_dtypes(call)), None)
    if first is None or not (call.operands or "dtype" in call.arguments):
        return
    if rule.to is not None:
        yield rule.to
        return
    common = call.arguments.get("dtype") or (call.common_dtype if call.operands else first)
    if first.is_floating_point and not common.is_floating_point:
        common = first  # As `sin` and true division do with integers.
    if any(tensor.dtype != common for tensor in call.operands):
        yield common
    if call.op.family not in _WIDTH_MATTERS:
        exact_in_float = call.op.family not in _ACCUMULATING
        for wider in _WIDER.get(common, ()):
            if exact_in_float or wider.is_floating_point == common.is_floating_point:
                yield wider


def _in(call: Call, dtype: torch.dtype) -> Variant:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype == dtype else tensor.to(dtype)

    changes = {name: map_tensors(cast, call.arguments[name]) for name in call.operand_names}
    if call.operands and call.common_dtype == torch.uint8 and not dtype.is_floating_point:
        # PyTorch converts a number to the operands' dtype first, which makes 255 of -1.
        wrapped = ((name, call.arguments.get(name)) for name in ("other", "min", "max", "threshold"))
        changes |= {name: value % 256 for name, value in wrapped if type(value) is int}
    # Convert numbers to tensors of the new dtype. They would otherwise be boxed in the widest dtype, and mix dtypes
    # again.
    if not call.op.takes_numbers:
        numbers = {name: changes[name] for name in call.operand_names if isinstance(changes[name], int | float)}
        changes |= {name: torch.tensor(value, dtype=dtype, device="cpu") for name, value in numbers.items()}
    asked = call.arguments.get("dtype")
    if asked is not None or not call.operands:
        changes["dtype"] = dtype
    if asked is not None and call.operands and asked != dtype:
        # `sum(x, dtype=d)` rounds its input to `d` first.
        changes["self"] = cast(call.arguments["self"].to(asked))

    def write_back(result: Any) -> Any:
        """A functional op may still write an operand, as batch norm does its running statistics."""
        for name in call.written:
            if changes.get(name) is not None and changes[name] is not call.arguments[name]:
                call.arguments[name].copy_(changes[name])
        return result

    return call.replace(**changes), write_back
