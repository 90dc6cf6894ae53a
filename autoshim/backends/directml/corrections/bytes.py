"""The integer arithmetic by which quantized weights are unpacked, without widening the operands.

The plugin's `add`, `mul`, `div` and bitwise kernels are exact for integers of up to 32 bits and wrap like PyTorch's, if
both operands are device tensors. So a number becomes such a tensor, and a shift becomes a product or a quotient.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, copying, native
from autoshim.backends.directml.records import is_native, shares_a_buffer
from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.ops.call import Call, broadcast_shape
from autoshim.rewrites.basics import Operand, dtype_and_device, item

_add, _mul, _div, _and, _or, _xor = (
    dispatch.backend_kernel(ops.get(name).overload, "PrivateUse1")
    for name in ("add.out", "mul.out", "div.out", *(f"bitwise_{each}.Tensor_out" for each in ("and", "or", "xor")))
)

_BYTES = (torch.uint8, torch.int8)


def _computes_in(call: Call, *dtypes: torch.dtype) -> bool:
    if not call.operands or call.arguments.get("alpha", 1) != 1 or call.rank > native.MAX_RANK:
        return False
    return call.common_dtype in dtypes and all(out.dtype == call.common_dtype for out in call.tensors(call.op.outs))


def _is_on_bytes(call: Call) -> bool:
    """uint8 and int8."""
    return _computes_in(call, *_BYTES)


def _is_on_small_integers(call: Call) -> bool:
    """Integers of up to 32 bits."""
    return _computes_in(call, *_BYTES, torch.int16, torch.int32)


def _masks_words(call: Call) -> bool:
    """int16 or int32, and a number."""
    return _computes_in(call, torch.int16, torch.int32) and sum(map(_is_on_the_device, call.operands)) == 1


def _scales_a_narrower_tensor(call: Call) -> bool:
    """Two tensors of different dtypes whose product is float16 or float32, as of quantized values and their scales."""
    dtypes = {each.dtype for each in call.operands if each.dim() and not each.is_cpu}
    return len(dtypes) == 2 and _computes_in(call, torch.float16, torch.float32)


def _on_the_device(*operands: Operand) -> list[Tensor]:
    dtype, device = dtype_and_device(operands)
    tensors = [
        each.to(dtype) if _is_on_the_device(each) else native.constant(_wrapped(int(item(each)), dtype), dtype, device)  # type: ignore[union-attr]
        for each in operands
    ]
    if not all(map(is_native, tensors)):
        raise Unservable("an operand is a wrapper")
    return tensors


def _is_on_the_device(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and not operand.is_cpu


def _wrapped(value: int, dtype: torch.dtype) -> int:
    limits = torch.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


def _apply(kernel: Kernel, first: Operand, second: Operand, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """Run a binary kernel. Returns `out` if the kernel can write to it directly, and otherwise a new tensor."""
    first, second = operands = _on_the_device(first, second)
    shape = broadcast_shape(operands) if second.dim() else first.shape
    if shape is None:
        raise Unservable("the operands do not broadcast")
    if out is None or (out.shape, out.dtype) != (shape, first.dtype) or not _is_writable(out, operands):
        return kernel(first, second, out=native.empty(shape, first.dtype, first.device))
    kernel(first, second, out=out)
    aliasing.announce_write(out)
    return out


def _is_writable(out: Tensor, operands: list[Tensor]) -> bool:
    return is_native(out) and out.is_contiguous() and not any(shares_a_buffer(out, each) for each in operands)


@implements("sub.Tensor", "sub.out", when=_is_on_bytes, backend="directml")
def subtract(minuend: Operand, subtrahend: Operand, alpha: float, out: Tensor | None = None) -> Tensor:
    if not _is_on_the_device(subtrahend):
        return _apply(_add, minuend, -int(item(subtrahend)), out=out)
    minuend, subtrahend = _on_the_device(minuend, subtrahend)
    return _apply(_add, minuend, _apply(_mul, subtrahend, -1), out=out)


implements("add.Tensor", "add.out", when=_is_on_bytes, backend="directml")(functools.partial(_apply, _add))
for _when in (_is_on_bytes, _scales_a_narrower_tensor):
    implements("mul.Tensor", "mul.out", when=_when, backend="directml")(functools.partial(_apply, _mul))
for _name, _kernel in {"bitwise_and": _and, "bitwise_or": _or, "bitwise_xor": _xor}.items():
    for _when, _reason in {_is_on_bytes: "", _masks_words: "Avoids the 20 kernels that a number takes."}.items():
        _register = implements(f"{_name}.Tensor", f"{_name}.Tensor_out", when=_when, backend="directml", reason=_reason)
        _register(functools.partial(_apply, _kernel))


def _steps(is_left: bool, dtype: torch.dtype, places: int) -> list[tuple[Kernel, int]]:
    """The kernels, each with its second operand, that together shift by `places` (from 0 to the dtype's bit width)."""
    limits = torch.iinfo(dtype)
    if is_left:
        return [(_mul, 2**places)]
    # `div` truncates, so clear the dropped bits first. A signed value keeps its sign bit, so that a full shift of a
    # negative value divides the dtype's minimum by its maximum, which gives -1.
    kept = -(2 ** min(places, limits.bits - dtype.is_signed))
    return [(_and, kept), (_div, min(2**places, limits.max))]


def _shift(is_left: bool, tensor: Operand, places: Operand) -> Tensor:
    """Shift by a number or a tensor of counts. A negative or too large count shifts every bit out."""
    result, counts = _on_the_device(tensor, places)
    dtype, bits = result.dtype, torch.iinfo(result.dtype).bits
    if _is_on_the_device(places):
        # DirectML counts a negative index from the table's end, so every int8 is a valid index.
        index = native.view(copying.packed(counts.to(torch.int8) if bits == 8 else counts, torch.int32), (-1,))
        index = index if bits == 8 else index.clamp(-1, bits)
        for step, (kernel, _) in enumerate(_steps(is_left, dtype, 0)):
            table = _table(is_left, step, dtype, result.device)
            operands = native.gather_into(native.empty(index.shape, dtype, table.device), table, index)
            result = _apply(kernel, result, native.view(operands, counts.shape))
        return result
    count = _wrapped(int(item(places)), dtype)
    steps = _steps(is_left, dtype, count if 0 <= count < bits else bits)
    is_truncation_right = not dtype.is_signed and count < bits
    for kernel, operand in steps[-1:] if is_truncation_right else steps:
        result = _apply(kernel, result, operand)
    return result


@functools.cache
@door.constant
def _table(is_left: bool, step: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The second operand of one of a shift's kernels, for the counts from 0 to 255."""
    operands = [_steps(is_left, dtype, min(places, torch.iinfo(dtype).bits))[step][1] for places in range(256)]
    with memory.inference_mode(False):
        return copying.upload(torch.tensor(operands, device="cpu").to(dtype), device)


for _side, _operator in {"left": "__lshift__", "right": "__rshift__"}.items():
    _names = f"bitwise_{_side}_shift.Tensor", f"{_operator}.Tensor", f"{_operator}.Scalar"
    implements(*_names, when=_is_on_small_integers, backend="directml")(functools.partial(_shift, _side == "left"))
