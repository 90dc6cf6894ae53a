"""Linear maps along one axis, in which each output is a weighted sum of a few inputs: resampling, pooling, padding.

Those inputs are the output's taps. The table of taps depends only on sizes, so it is built on the CPU. Its transpose is
another such table, so the backward pass is a gather too. That avoids a scatter, whose duplicate indices a backend may
drop.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim.dispatch.reroute import upload
from autoshim.rewrites.basics import chunks, flatten_around, joined, padded, require_floating, upcast, with_size

_MAX_UPLOADED = 64


@dataclass(frozen=True)
class Taps:
    size: int  #: The input's length. An index equal to `size` reads a zero, and pads the shorter rows.
    index: Tensor  #: The input index of each tap, with the shape (outputs, taps).
    weight: Tensor | None = None  #: The weights have the indices' shape. None means all ones.
    _uploaded: dict[Hashable, list[Tensor]] = field(default_factory=dict, init=False)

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

    @door.constant
    def _on(self, device: torch.device, dtype: torch.dtype, rows: slice) -> list[Tensor]:
        """The indices and any weights of some rows, on a device. They are cached, since an upload may synchronize."""
        key = device, dtype, rows.start, rows.stop
        if key not in self._uploaded:
            if len(self._uploaded) >= _MAX_UPLOADED:
                self._uploaded.clear()
            with torch.inference_mode(False):
                weights = [] if self.weight is None else [self.weight[rows, :, None].to(dtype)]
                self._uploaded[key] = [upload(each, device) for each in (self.index[rows].flatten(), *weights)]
        return self._uploaded[key]

    def gathered(
        self, tensor: Tensor, dim: int, filler: float = 0, copies: int = 2
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Yield the gathered values as (before, outputs, taps, after), their indices and their weights, in chunks.

        A chunk is small enough for `copies` temporaries of its size to fit.
        """
        tensor, (outputs, width) = flatten_around(tensor, dim), self.index.shape
        row, dtype = tensor.nbytes // self.size, torch.promote_types(tensor.dtype, torch.float32)
        tensor = padded(tensor, 1, 0, int(self.is_ragged), filler)
        # With one tap, the gathered values are the result, so they need no chunks.
        is_selection = width == 1 and self.weight is None
        needed = 0 if is_selection else copies * outputs * width * row // tensor.itemsize * dtype.itemsize
        for rows in chunks(outputs, needed, 3 * (self.size + outputs) * row // 2):
            index, *weights = self._on(tensor.device, dtype, rows)
            yield tensor.index_select(1, index).unflatten(1, (-1, width)), index, weights[0] if weights else None

    def apply(self, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """Apply the map along `dim`. Sums are taken in float32 at least, and converted to `dtype` if it is given."""
        if self.weight is not None:
            require_floating(tensor)

        def total(terms: Tensor, index: Tensor, weight: Tensor | None) -> Tensor:
            if weight is not None:
                terms = upcast(terms).mul_(weight)
            terms = upcast(terms).sum(2) if terms.shape[2] > 1 else terms.squeeze(2)
            return terms.to(dtype or terms.dtype)

        parts = list(itertools.starmap(total, self.gathered(tensor, dim)))
        return joined(parts, 1).view(with_size(tensor.shape, dim, len(self.index)))


def table(build: Callable[..., Taps]) -> Callable[..., Taps]:
    """Cache a function that builds taps, since a model asks for the same few tables at every step."""
    return functools.lru_cache(maxsize=64)(build)


def cpu_arange(size: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """0, 1, ... on the CPU, whatever the default device."""
    return torch.arange(size, dtype=dtype, device="cpu")


def along_last_axes(tensor: Tensor, tables: list[Taps]) -> Tensor:
    """Apply one table to each of the last axes."""
    first, dtype = tensor.dim() - len(tables), tensor.dtype
    for dim, taps in reversed(list(enumerate(tables, first))):
        tensor = taps.apply(tensor, dim, dtype if dim == first else None)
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
    """The taps of `windows` laid end to end, with one output for each tap."""
    taps = windows(*geometry)
    return Taps(taps.size, taps.index.view(-1, 1))


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int, *, ceil_mode: bool = False) -> int:
    span = size + 2 * padding - dilation * (kernel - 1) - 1
    outputs = (span + (stride - 1) * ceil_mode) // stride + 1
    # The last window must start before the padding on the right does.
    return outputs - (ceil_mode and (outputs - 1) * stride >= size + padding)
