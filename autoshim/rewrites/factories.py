"""Ops that make a tensor from numbers.

Most reach a backend as their `out=` variant, whose `out` gives the dtype and the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.implementations import Kind, implements
from autoshim.dispatch.reroute import download, upload
from autoshim.errors import Unservable
from autoshim.rewrites.basics import EXACT_IN_FLOAT32, arange, indicator, item, scalar_tensor
from autoshim.rewrites.complex.basics import Operand, is_real


@implements("eye.out", "eye.m_out")
@implements("eye.out", "eye.m_out", kind=Kind.COMPLEX_FORMULA)
def eye(*sizes: int, out: Tensor) -> Tensor:
    rows, columns = sizes[0], sizes[-1]
    if not rows * columns:
        return out.new_empty((rows, columns))
    diagonal = arange(rows, out, torch.float32).view(-1, 1) == arange(columns, out, torch.float32)
    return indicator(diagonal, out.dtype.to_real())


def _uploaded_for(out: Tensor, values: Tensor) -> Tensor:
    """Upload a range. An `out` with as many elements keeps its shape."""
    return upload(values.view(out.shape) if out.numel() == len(values) else values, out.device)


@implements("arange.start_out")
def arange_on_the_cpu(start: float, end: float, step: float, out: Tensor) -> Tensor:
    """Compute `arange` on the CPU, where it is exact, and upload it. The upload does not synchronize."""
    return _uploaded_for(out, torch.arange(start, end, step, dtype=out.dtype, device="cpu"))


@implements("linspace.out", "logspace.out")
def spaced_on_the_cpu(start: float, end: float, steps: int, *base: float, out: Tensor) -> Tensor:
    """Compute the values on the CPU, and upload them. Programs truncate them to integers, so the last bit matters."""
    function: Callable[..., Tensor] = torch.logspace if base else torch.linspace
    return _uploaded_for(out, function(start, end, steps, *base, dtype=out.dtype, device="cpu"))


@implements("fft_fftfreq", "fft_fftfreq.out")
def fftfreq(count: int, spacing: float, out: Tensor | None = None, **options: Any) -> Tensor:
    like = torch.empty(0, **options) if out is None else out
    if like.dtype not in (torch.float32, torch.float16) or count < 1 or not spacing:
        raise Unservable("it is for some frequencies, in float32 at most")
    places = arange(count, like, torch.float32)
    return (torch.where(places < (count + 1) // 2, places, places - count) / (count * spacing)).to(like.dtype)


def _as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    is_there = isinstance(value, Tensor) and value.device == device
    return value.to(dtype) if is_there else scalar_tensor(item(value), dtype, device)


def _evenly_spaced(start: Operand, end: Operand, steps: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`linspace` on the device. Each half is computed from its own end, as on the CPU, so both ends are exact."""
    if dtype == torch.bool or not 0 <= steps <= EXACT_IN_FLOAT32:
        raise Unservable("it counts the steps in float32")
    ends = (start, end)
    if any(isinstance(each, Tensor) and each.dim() for each in ends):
        raise Unservable("the ends are not scalars")
    if not dtype.is_complex and not all(map(is_real, ends)):
        raise Unservable("the ends are complex")
    if not steps:
        return torch.empty(0, dtype=dtype, device=device)
    if not (dtype.is_floating_point or dtype.is_complex):
        raise Unservable("the CPU rounds integers from float64")
    dtype = torch.promote_types(dtype, torch.float32)
    start, end = (_as_tensor(each, dtype, device) for each in ends)
    places = torch.arange(steps, dtype=dtype.to_real(), device=device)
    step, is_early = (end - start) / max(steps - 1, 1), places < max(steps // 2, 1)
    return torch.where(is_early, start + step * places, end + step * (places - (steps - 1)))


def _powers(base: float, exponents: Tensor) -> Tensor:
    if base <= 0:
        raise Unservable("the base has no logarithm")
    return torch.pow(base, exponents) if exponents.numel() else exponents


@implements("logspace.out", kind=Kind.COMPLEX_FORMULA)
def logspace(start: complex, end: complex, steps: int, base: float, out: Tensor) -> Tensor:
    return _powers(base, _evenly_spaced(start, end, steps, out.dtype, out.device))


@implements("linspace.out", kind=Kind.COMPLEX_FORMULA)
def linspace(start: complex, end: complex, steps: int, out: Tensor) -> Tensor:
    return _evenly_spaced(start, end, steps, out.dtype, out.device)


def _between_tensors(function: Callable[..., Tensor], /, start: Any, end: Any, *args: Any, **options: Any) -> Tensor:
    """`linspace` or `logspace` with tensor endpoints, which PyTorch's own kernels would read back to the host."""
    device, (steps, *base) = options["device"], args
    if device is None or device.type == "cpu":
        ends = (download(each).item() if isinstance(each, Tensor) else each for each in (start, end))
        return function(*ends, *args, **options)
    default = torch.get_default_dtype()
    dtype = options["dtype"] or (default if is_real(start) and is_real(end) else default.to_complex())
    values = _evenly_spaced(start, end, steps, dtype, device)
    return (_powers(base[0], values) if base else values).to(dtype)


for _function in (torch.linspace, torch.logspace):
    _names = [f"{_function.__name__}.{ends}" for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    for _kind in (Kind.FORMULA, Kind.COMPLEX_FORMULA):
        implements(*_names, kind=_kind)(functools.partial(_between_tensors, _function))
