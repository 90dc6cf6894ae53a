"""DirectML's forms of the kernels in `autoshim.tensor.bits`, which documents them.

They call the plugin's kernels directly, bypassing autoshim's hooks.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door, memory
from autoshim.backends.directml import converting, copying, native

_and, _or, _add, _mul, _gather = (
    dispatch.backend_kernel(ops.get(name).overload, "PrivateUse1")
    for name in ("bitwise_and.Tensor_out", "bitwise_or.Tensor_out", "add.out", "mul.out", "gather.out")
)
_ULP = 2.0**-23


def round_to_bfloat16(values: Tensor) -> Tensor:
    """Multiply the values that round up by 1 + 2**-8, and then clear the low 16 bits of all.

    The plugin's bitwise kernels work on the bits of floats. No step has a result smaller or larger than bfloat16 can
    hold, so this is exact at both ends of the range, where a formula that scales the values is not.
    """
    low_17_bits, one_and_a_half, stretch, back, one_and_bit_15, high_16_bits = _constants(values.device)
    result = native.empty(values.shape, torch.float32, values.device)
    # Make a float near 1.5 whose low bits are the 16 bits to be dropped and the lowest bit to be kept.
    _and(values, low_17_bits, out=result)
    _or(result, one_and_a_half, out=result)
    # Break ties to even. The product adds 96 ulps, or 97 if the lowest kept bit is odd, and the sum subtracts 97.
    _mul(result, stretch, out=result)
    _add(result, back, out=result)
    # Bit 15 now says whether to round up. It may also be set for a value that is already exact, which the factor is too
    # small to change.
    _and(result, one_and_bit_15, out=result)
    _mul(result, values, out=result)
    _and(result, high_16_bits, out=result)
    return result


@functools.cache
@door.constant
def _constants(device: torch.device) -> list[Tensor]:
    """The constants of `round_to_bfloat16`.

    Each is uploaded as two elements, since the plugin uploads a single element as a number, which may change its bits.
    """
    with memory.inference_mode(False):
        masks = torch.tensor([0x0001FFFF, 0x3F808000, 0xFFFF0000], device="cpu").int().view(torch.float32)
        numbers = torch.tensor([1.5, 1 + 64 * _ULP, -97 * _ULP], dtype=torch.float32, device="cpu")
        pairs = (each.repeat(2) for each in (masks[0], *numbers, *masks[1:]))
        return [door.constant(native.alias)(copying.upload(pair, device), (), ()) for pair in pairs]


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """Gather `table[codes]`. DirectML counts a negative index from the end, which is the code's unsigned value."""
    index = native.view(copying.packed(codes, torch.int32), (-1,))
    return native.view(_gather(table, 0, index, out=native.empty(index.shape, table.dtype, table.device)), codes.shape)


def upper_halves(values: Tensor) -> Tensor:
    count, device = len(values), values.device
    halves = native.view(converting.reinterpret(values, torch.int16), (count, 2))
    second = native.alias(native.constant(1, torch.int32, device), (count, 1), (0, 0))
    return native.view(_gather(halves, 1, second, out=native.empty((count, 1), torch.int16, device)), (count,))
