"""Arithmetic on uint8 and int8 at one byte an element, by which quantized weights are unpacked.

The plugin's `add`, `mul`, `div` and bitwise kernels are exact for these dtypes, and wrap as PyTorch's do, if both
operands are tensors on the device. So a number becomes such a tensor, and a shift becomes a product or a quotient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, memory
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


def _is_on_bytes(call: Call) -> bool:
    is_plain = call.arguments.get("alpha", 1) == 1 and call.rank <= native.MAX_RANK
    dtypes = {call.common_dtype, *(out.dtype for out in call.tensors(call.op.outs))} if call.operands else set()
    return is_plain and dtypes in ({torch.uint8}, {torch.int8})


def _on_the_device(*operands: Operand) -> list[Tensor]:
    dtype, device = dtype_and_device(operands)
    tensors = [
        each.to(dtype) if _is_on_the_device(each) else _constant(int(item(each)), dtype, device)  # type: ignore[union-attr]
        for each in operands
    ]
    if not all(map(is_native, tensors)):
        raise Unservable("an operand is a wrapper")
    return tensors


def _is_on_the_device(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and not operand.is_cpu


def _constant(value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    least = torch.iinfo(dtype).min
    return native.constant((value - least) % 256 + least, dtype, device)


def _apply(kernel: Kernel, first: Operand, second: Operand, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """The result is `out` if the kernel can write it there, and otherwise a new tensor."""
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


def _sub(minuend: Operand, subtrahend: Operand, alpha: float, out: Tensor | None = None) -> Tensor:
    if not _is_on_the_device(subtrahend):
        return _apply(_add, minuend, -int(item(subtrahend)), out=out)
    minuend, subtrahend = _on_the_device(minuend, subtrahend)
    return _apply(_add, minuend, _apply(_mul, subtrahend, -1), out=out)


implements("sub.Tensor", "sub.out", when=_is_on_bytes, backend="directml")(_sub)
for _name, _kernel in {"add": _add, "mul": _mul, "bitwise_and": _and, "bitwise_or": _or, "bitwise_xor": _xor}.items():
    _overloads = f"{_name}.Tensor", f"{_name}.Tensor_out" if "bitwise" in _name else f"{_name}.out"
    implements(*_overloads, when=_is_on_bytes, backend="directml")(functools.partial(_apply, _kernel))


@implements(
    "bitwise_left_shift.Tensor", "__lshift__.Tensor", "__lshift__.Scalar", when=_is_on_bytes, backend="directml"
)
def left_shift(tensor: Operand, places: Operand) -> Tensor:
    return _shift(tensor, places, "left")


@implements(
    "bitwise_right_shift.Tensor", "__rshift__.Tensor", "__rshift__.Scalar", when=_is_on_bytes, backend="directml"
)
def right_shift(tensor: Operand, places: Operand) -> Tensor:
    return _shift(tensor, places, "signed" if dtype_and_device([tensor, places])[0].is_signed else "unsigned")


#: For each kind of shift, its kernels. Each comes with its second operand for a shift by `n` places, where `n` is read
#: as unsigned, and with the operand that would change nothing. `div` truncates, and 128 is no int8.
_STEPS: dict[str, list[tuple[Kernel, Callable[[int], int], int]]] = {
    "left": [(_mul, lambda n: 2**n % 256, 1)],
    "unsigned": [(_and, lambda n: -1 if n < 8 else 0, -1), (_div, lambda n: 2 ** min(n, 7), 1)],
    "signed": [
        (_and, lambda n: -(2 ** min(n, 7)), -1),
        (_div, lambda n: 2 ** min(n, 6), 1),
        (_div, lambda n: 2 if n > 6 else 1, 1),
    ],
}


def _shift(tensor: Operand, places: Operand, kind: str) -> Tensor:
    steps = _STEPS[kind]
    result, on_the_device = _on_the_device(tensor, places)
    if _is_on_the_device(places):
        # DirectML counts a negative index from the end, which is where the count lies if it is read as unsigned.
        index = native.view(copying.packed(on_the_device, torch.int32), (-1,))
        for (kernel, _, _), table in zip(steps, _tables(kind, result.dtype, result.device), strict=True):
            operands = native.gather_into(native.empty(index.shape, table.dtype, table.device), table, index)
            result = _apply(kernel, result, native.view(operands, on_the_device.shape))
        return result
    count = int(item(places)) % 256
    for kernel, operand, _ in [step for step in steps if step[1](count) != step[2]] or steps[:1]:
        result = _apply(kernel, result, operand(count))
    return result


@functools.cache
def _tables(kind: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    with memory.inference_mode(False):
        tables = ([operand(count) % 256 for count in range(256)] for _, operand, _ in _STEPS[kind])
        return [copying.upload(torch.tensor(table, device="cpu").to(dtype), device) for table in tables]
