"""Fourier transforms as matrix products in stages.

A length is split into factors of at most `_RADIX`. Each stage multiplies by one factor's DFT matrix and then by twiddle
factors (Cooley and Tukey), so the work is n log n. A length with a large prime factor becomes a convolution of another
length (Bluestein). The tables are made on the CPU in float64, and are kept on the device.

Data is held in real tensors here. The last axis has size 2 for complex data, and size 1 for real data.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import clone, padded, with_size
from autoshim.rewrites.complex.basics import as_complex, as_real, formula
from autoshim.rewrites.tables import table
from autoshim.rewrites.taps import cpu_arange

_RADIX = 64
_MAX_PRIME = 509  # The largest factor for which a DFT matrix is cheaper than Bluestein's convolution.


def _roots(steps: Tensor, length: int, sign: int) -> Tensor:
    """`exp(sign * 2 pi i * steps / length)`. Quarter turns are exact, so that a real term has no imaginary part."""
    steps = steps % length
    turns = torch.polar(torch.ones((), dtype=torch.float64, device="cpu"), steps.double() * (sign * math.tau / length))
    pairs = torch.view_as_real(turns)
    return torch.where((steps * 4 % length == 0).unsqueeze(-1), pairs.round() + 0.0, pairs)


def _matrix(length: int, sign: int, scale: float, inputs: int, outputs: int) -> Tensor:
    """The DFT as a real matrix. `inputs` and `outputs` are 1 for real numbers, and 2 for complex ones."""
    cos, sin = (_roots(cpu_arange(length)[:, None] * cpu_arange(length), length, sign) * scale).unbind(-1)
    blocks = torch.stack([torch.stack([cos, sin], -1), torch.stack([-sin, cos], -1)], 1)
    return blocks[:, :inputs, :, :outputs].reshape(length * inputs, length * outputs)


def _as_factors(pairs: Tensor, for_swapped: bool) -> Tensor:
    """One of the two real factors that multiply by the complex numbers `pairs`.

    One factor multiplies the operand's (real, imag). With `for_swapped`, the other multiplies its (imag, real).
    """
    return torch.stack([-pairs[..., 1], pairs[..., 1]], -1) if for_swapped else pairs[..., :1]


def _times(pairs: Tensor, build: Callable[..., Tensor], *sizes: Any) -> Tensor:
    """Multiply `pairs` by the table of complex numbers that `build(*sizes)` describes."""
    if pairs.shape[-1] == 1:
        pairs = padded(pairs, pairs.dim() - 1, 0, 1)
    swapped = pairs.flip(pairs.dim() - 1).mul_(table(pairs, build, *sizes, True))
    return swapped.add_(pairs * table(pairs, build, *sizes, False))


def _twiddles(rest: int, radix: int, sign: int, for_swapped: bool) -> Tensor:
    return _as_factors(_roots(cpu_arange(rest)[:, None] * cpu_arange(radix), rest * radix, sign), for_swapped)


@functools.lru_cache(maxsize=256)
def _radices(length: int) -> list[int]:
    """Split a length into few factors of similar size.

    An even factor comes last, which keeps the Nyquist term of a real signal real.
    """
    primes: list[int] = []
    prime = 2
    while prime * prime <= length:
        if length % prime:
            prime += 1
        else:
            primes, length = [prime, *primes], length // prime
    primes.insert(0, length)
    for count in range(1, len(primes) + 1):
        radices = [1] * count
        for prime in primes:
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _RADIX or radix in primes for radix in radices):
            break
    return sorted(radices, key=lambda radix: radix % 2 == 0)


def _dft(values: Tensor, dim: int, sign: int, scale: float = 1.0, outputs: int = 2) -> Tensor:
    """The transform along one axis, or with `outputs = 1` its real part."""
    shape, length = values.shape[:-1], values.shape[dim]
    before, after = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    if max(radices := _radices(length)) > _MAX_PRIME:
        rows = values.reshape(before, length, after, -1).transpose(1, 2).flatten(0, 1)
        rows = _by_convolution(rows, sign, scale)[..., :outputs]
        return clone(rows.view(before, after, length, outputs).transpose(1, 2)).view(*shape, outputs)
    # Between stages, `values` has the axes (batch and finished radices, remaining length, latest radix, real and imag).
    rest, digit = length, after
    for radix in radices:
        rest, inputs = rest // radix, values.shape[-1]
        rows = values.reshape(-1, radix, rest, digit, inputs).permute(3, 0, 2, 1, 4).reshape(-1, radix * inputs)
        parts, digit = 2 if rest > 1 else outputs, radix
        values = rows.mm(table(rows, _matrix, radix, sign, 1.0 if rest > 1 else scale, inputs, parts))
        values = values.view(-1, rest, radix, parts)
        del rows
        if rest > 1:
            values = _times(values, _twiddles, rest, radix, sign)
    return values.view(-1, after, before, digit, outputs).permute(2, 3, 0, 1, 4).contiguous().view(*shape, outputs)


def _chirp(length: int, sign: int, for_swapped: bool) -> Tensor:
    return _as_factors(_roots(cpu_arange(length) ** 2, 2 * length, sign), for_swapped)


def _chirp_spectrum(length: int, size: int, sign: int, for_swapped: bool) -> Tensor:
    distances = torch.minimum(cpu_arange(size), size - cpu_arange(size))
    chirp = torch.view_as_complex(_roots(distances**2, 2 * length, -sign)) * (distances < length)
    return _as_factors(torch.view_as_real(torch.fft.fft(chirp)), for_swapped)


def _by_convolution(rows: Tensor, sign: int, scale: float) -> Tensor:
    length = rows.shape[1]
    size = 2 ** (2 * length - 2).bit_length()
    rows = _dft(padded(_times(rows, _chirp, length, sign), 1, 0, size - length), 1, -1)
    rows = _dft(_times(rows, _chirp_spectrum, length, size, sign), 1, 1, scale / size)
    return _times(rows[:, :length], _chirp, length, sign)


def _scale(length: int, normalization: int) -> float:
    """The scale for PyTorch's normalization modes: 0 is none, 1 divides by the length's root, and 2 by the length."""
    return length ** (-normalization / 2)


def _along(pairs: Tensor, dims: list[int], sign: int, normalization: int) -> Tensor:
    if pairs.itemsize < 4:
        raise Unservable("half precision is too coarse for the tables")
    for dim in dims:
        pairs = _dft(pairs, dim, sign, _scale(pairs.shape[dim], normalization))
    return pairs


@formula("_fft_c2c")
def fft_c2c(tensor: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return as_complex(_along(as_real(tensor), dims, -1 if forward else 1, normalization)) if dims else clone(tensor)


@formula("_fft_r2c")
def fft_r2c(tensor: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = dims
    pairs = _along(tensor.unsqueeze(-1), [last], -1, normalization)
    if onesided:
        pairs = pairs.narrow(last, 0, tensor.shape[last] // 2 + 1).contiguous()
    return as_complex(_along(pairs, others, -1, normalization))


def _multiplicities(length: int) -> Tensor:
    """The weight of each term of a one-sided spectrum: 2 if it also stands for its conjugate, and otherwise 1."""
    return 2.0 - (cpu_arange(length // 2 + 1) * 2 % length == 0).double()


@formula("_fft_c2r")
def fft_c2r(tensor: Tensor, dims: list[int], normalization: int, length: int) -> Tensor:
    *others, last = dims
    if tensor.shape[last] <= length // 2:
        raise Unservable("the spectrum is too short")
    pairs = _along(as_real(tensor).narrow(last, 0, length // 2 + 1), others, 1, normalization)
    pairs = pairs * table(pairs, _multiplicities, length).view(with_size([1] * pairs.dim(), last, -1))
    pairs = padded(pairs, last, 0, length - pairs.shape[last])
    return _dft(pairs, last, 1, _scale(length, normalization), outputs=1).squeeze(-1)
