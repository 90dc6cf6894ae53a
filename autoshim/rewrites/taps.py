"""Linear maps along one axis, in which each output is a weighted sum of a few inputs: resampling, pooling, padding.

The table of taps depends on sizes alone, so it is built on the CPU. Its transpose is another such table, and so a
backward pass gathers too: it needs no scatter, whose duplicate indices a backend may drop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from autoshim.dispatch.reroute import upload
from autoshim.rewrites.basics import flatten_around, upcast, with_size


@dataclass(frozen=True)
class Taps:
    size: int  #: Of the input. As an index it stands for a zero, which fills up the shorter rows.
    index: Tensor  #: (outputs, taps).
    weight: Tensor | None = None  #: Of the same shape, or None for all ones.

    @functools.cached_property
    def is_ragged(self) -> bool:
        return bool((self.index == self.size).any())

    @functools.cached_property
    def transposed(self) -> Taps:
        outputs, width = self.index.shape
        targets, order = self.index.flatten().sort(stable=True)
        counts = torch.bincount(targets, minlength=self.size + 1)[: self.size, None]
        slots = torch.arange(max(int(counts.max()), 1), device="cpu")
        taken = order[(counts.cumsum(0) - counts + slots).clamp(max=len(order) - 1)]
        index = torch.where(slots < counts, taken // width, outputs)
        return Taps(outputs, index, None if self.weight is None else self.weight.flatten()[taken])

    def gather(self, tensor: Tensor, dim: int, filler: float = 0) -> Tensor:
        """Every tap, as (before, outputs, taps, after)."""
        tensor = flatten_around(tensor, dim)
        if self.is_ragged:
            tensor = pad(tensor, (0, 0, 0, 1), value=filler)
        picked = tensor.index_select(1, upload(self.index.flatten(), tensor.device))
        return picked.view(tensor.shape[0], *self.index.shape, tensor.shape[2])

    def apply(self, tensor: Tensor, dim: int) -> Tensor:
        outputs, width = self.index.shape
        terms = self.gather(tensor if width == 1 and self.weight is None else upcast(tensor), dim)
        if self.weight is not None:
            terms = terms * upload(self.weight.to(terms.dtype)[..., None], terms.device)
        return (terms.sum(2) if width > 1 else terms).view(with_size(tensor.shape, dim, outputs))


def table(build: Callable[..., Taps]) -> Callable[..., Taps]:
    """Remember the latest tables of a kind, since a model asks for the same few at every step."""
    return functools.lru_cache(maxsize=64)(build)


def cpu_arange(size: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """0, 1, ... on the CPU, whatever the default device."""
    return torch.arange(size, dtype=dtype, device="cpu")


def along_last_axes(tensor: Tensor, tables: list[Taps]) -> Tensor:
    """Apply one table to each of the last axes."""
    for dim, taps in reversed(list(enumerate(tables, tensor.dim() - len(tables)))):
        tensor = taps.apply(tensor, dim)
    return tensor


def backward_along_last_axes(grad: Tensor, tables: list[Taps]) -> Tensor:
    return along_last_axes(grad, [taps.transposed for taps in tables])


@table
def windows(size: int, kernel: int, stride: int, padding: int, dilation: int, outputs: int) -> Taps:
    """The sliding windows of a convolution or a pool."""
    index = cpu_arange(outputs)[:, None] * stride - padding + cpu_arange(kernel) * dilation
    return Taps(size, torch.where((index >= 0) & (index < size), index, size))


@table
def unrolled(*geometry: int) -> Taps:
    """Those windows laid end to end, with an output for each tap."""
    taps = windows(*geometry)
    return Taps(taps.size, taps.index.view(-1, 1))


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int, *, ceil_mode: bool = False) -> int:
    span = size + 2 * padding - dilation * (kernel - 1) - 1
    outputs = (span + (stride - 1) * ceil_mode) // stride + 1
    # The last window must start before the padding on the right does.
    return outputs - (ceil_mode and (outputs - 1) * stride >= size + padding)
