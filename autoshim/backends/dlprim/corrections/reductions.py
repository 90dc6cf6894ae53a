"""`amax` and `argmax`. The backend's kernels skip NaN, and find no maximum in a row of minus infinity."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.rewrites.basics import clamp_min, flatten_around, indicator, is_floating, reduced_shape, where, wrap_dim
from autoshim.rewrites.reductions import Dims, reduced_dims


@implements("amax", when=is_floating, backend="dlprim")
def amax(tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = reduced_dims(tensor, dim)
    peak = where(tensor.ne(-math.inf).any(dims or None, keepdim), natively("amax", tensor, dims, keepdim), -math.inf)
    return where(tensor.isnan().any(dims or None, keepdim), math.nan, peak)


@implements("argmax", when=is_floating, backend="dlprim")
def argmax(tensor: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = tensor.reshape(1, -1, 1) if dim is None else flatten_around(tensor, wrap_dim(dim, tensor))
    is_nan = rows.isnan()
    places = natively("argmax", torch.where(is_nan.any(1, keepdim=True), indicator(is_nan, rows.dtype), rows), 1)
    return clamp_min(places, 0).view(reduced_shape(tensor, reduced_dims(tensor, dim), keepdim))
