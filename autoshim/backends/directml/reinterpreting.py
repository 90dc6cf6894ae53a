"""`view(dtype)`. One buffer cannot serve two dtypes, so the view gets a second that mirrors the first."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim.backend import span
from autoshim.backends.directml import aliasing, converting, copying, native
from autoshim.backends.directml.records import locate

# A mirror starts this far into its buffer. That makes its views windows, whose anchor tells when the last has gone.
_MARGIN_BYTES = 8


def view_as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == tensor.dtype:
        return aliasing.view(tensor, tensor.shape, tensor.stride())
    offset, length = locate(tensor).offset, span(tensor.shape, tensor.stride())
    geometry = torch.empty(offset + length, dtype=tensor.dtype, device="meta")
    geometry = geometry.as_strided(tensor.shape, tensor.stride(), offset).view(dtype)
    with memory.inference_mode(tensor.is_inference()):
        if not length:
            return native.empty(geometry.shape, dtype, tensor.device)
        margin, mirrored = _MARGIN_BYTES // dtype.itemsize, length * tensor.itemsize // dtype.itemsize
        # The plugin copies whole words, so leave room at the end too.
        mirror = native.empty((margin + mirrored + margin,), dtype, tensor.device)
        source, anchor = aliasing.anchor_of(tensor), aliasing.anchor_of(mirror)
        link = anchor.keeps = _Link(source, (source.element, offset, length), (mirror, margin, mirrored))
        link.buffer_was_written(locate(tensor).buffer)
        source.add(link)
        anchor.add(link)
        return aliasing.view(mirror, geometry.shape, geometry.stride(), margin)


class _Link:
    """Keeps two stretches of memory equal, each given as the start of its buffer, an offset and a length."""

    def __init__(self, source: aliasing.Anchor, *stretches: tuple[Tensor, int, int]) -> None:
        self._source = source  # Writes are announced only while a buffer has an anchor.
        self._stretches = stretches
        self._is_copying = False

    def buffer_was_written(self, buffer: int) -> None:
        if self._is_copying:
            return
        fresh, stale = (aliasing.view(start, (length,), (1,), offset) for start, offset, length in self._stretches)
        if locate(stale).buffer == buffer:
            fresh, stale = stale, fresh
        self._is_copying = True
        try:
            copying.scatter(stale, converting.reinterpret(fresh, stale.dtype))
            aliasing.announce_write(stale)
        finally:
            self._is_copying = False
