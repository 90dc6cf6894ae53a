"""Rounding to a narrow floating dtype on a device that does not have it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

_WORKING = torch.finfo(torch.float32)


def is_needed(dtype: torch.dtype, store: torch.dtype) -> bool:
    """Whether results computed in `store` have more precision than `dtype`, and so have to be rounded."""
    return store.itemsize > dtype.itemsize and torch.finfo(dtype).eps > _WORKING.eps


def number(value: float, dtype: torch.dtype, store: torch.dtype = torch.float64) -> float:
    """Round a number to `dtype`, and clamp it to the range of `store`."""
    return fitted(torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype), store).item()


def fitted(values: Tensor, store: torch.dtype) -> Tensor:
    """Convert CPU values to `store`. Finite values are clamped to stay finite, as attention masks need."""
    if (
        values.is_floating_point()
        and store.is_floating_point
        and torch.finfo(values.dtype).max > torch.finfo(store).max
    ):
        values = torch.where(values.isinf(), values, values.clamp(torch.finfo(store).min, torch.finfo(store).max))
    return values.to(store)


def tensor(values: Tensor, dtype: torch.dtype, kernels: Any) -> Tensor:
    """Round values to the precision of `dtype`, ties to even. The result keeps the dtype of `values`."""
    if not values.numel():
        return values
    if values.dim() > 4:  # Devices limit the rank, and a user's own policy may have no rules for the ops below.
        return tensor(values.reshape(-1), dtype, kernels).view(values.shape)
    if dtype == torch.bfloat16:
        return kernels.round_to_bfloat16(values.float()).to(values.dtype)
    x, (splitter, smallest_step, beyond) = values.float(), _format(dtype)
    limits = torch.finfo(dtype)
    size = x.abs()
    shift = smallest_step / _WORKING.eps  # At this size, float32's own step is that of the dtype's subnormals.
    rounded = torch.where(size < limits.smallest_normal, (size + shift) - shift, _leading_bits(size, splitter))
    rounded = rounded.masked_fill((rounded > limits.max) | (size > 2 * limits.max), beyond)
    return (rounded * x.sign()).to(values.dtype)


def _leading_bits(x: Tensor, splitter: float) -> Tensor:
    """Veltkamp's splitting: with a splitter of 2**s + 1, it rounds away the last s bits."""
    product = x * splitter
    return product - (product - x)


@functools.cache
def _format(dtype: torch.dtype) -> tuple[float, float, float]:
    """The dtype's Veltkamp splitter, its smallest subnormal, and the value to which it converts an overflow."""
    # `finfo` has the wrong `eps` for one of the float8 dtypes.
    eps = min(2.0**-bits for bits in range(24) if number(1 + 2.0**-bits, dtype) == 1 + 2.0**-bits)
    return eps / _WORKING.eps + 1, eps * torch.finfo(dtype).smallest_normal, number(math.inf, dtype)
