"""The three kernels on which bfloat16 and float8 are built, in plain PyTorch.

A backend replaces them with cheaper ones through `Backend.bit_kernels`. All take tensors that have elements.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MAX = torch.finfo(torch.float32).max
_SHIFT = 2.0**16  # bfloat16 has 16 fewer bits than float32.


def round_to_bfloat16(values: Tensor) -> Tensor:
    """The nearest bfloat16 values, ties to even, as float32. The input is float32, of rank 4 at most."""
    # Small values are scaled up first, so that the difference below is no denormal, which a GPU may flush.
    scale = (values.abs() < 1).to(values.dtype).mul_(_SHIFT - 1).add_(1)
    scaled = values * scale
    # The product is rounded to float32's precision, so adding `scaled` back leaves `scaled / _SHIFT` with 8 significant
    # bits. The clamp keeps an infinity from becoming NaN.
    return (scaled * (1 / _SHIFT - 1)).clamp_(-_MAX, _MAX).add_(scaled).mul_(_SHIFT).div_(scale)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]`, contiguous. The table has an entry for each value of `codes`' dtype, int8 or int16."""
    return table.index_select(0, codes.reshape(-1).int() & (len(table) - 1)).view(codes.shape)


def upper_halves(values: Tensor) -> Tensor:
    """The upper 16 bits of each float32 of a contiguous vector, as int16."""
    return values.view(torch.int16)[1::2].contiguous()
