"""The inverse short-time Fourier transform. PyTorch's own `istft` synchronizes at each call, to check the window."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from autoshim._torch import memory
from autoshim.dispatch.reroute import download
from autoshim.errors import Unservable
from autoshim.rewrites.complex.basics import formula, real_dtype

#: For each window, the settings with which it has passed the check.
_checked = WeakIdKeyDictionary()


@formula("istft")
def istft(
    spectrum: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Tensor:
    hop, width = size // 4 if hop is None else hop, size if width is None else width
    if spectrum.dim() not in (2, 3) or not spectrum.is_complex() or not 0 < hop <= width <= size:
        raise Unservable("the call looks invalid")
    dtype, (bins, count) = real_dtype(spectrum.dtype), spectrum.shape[-2:]
    onesided = bins != size if onesided is None else onesided
    if bins != (size // 2 + 1 if onesided else size) or (onesided and return_complex):
        raise Unservable("the call looks invalid")
    window = torch.ones(width, dtype=dtype, device=spectrum.device) if window is None else window
    if (window.shape, window.dtype, window.device) != ((width,), dtype, spectrum.device):
        raise Unservable("it needs a real window of `win_length`")
    total, start = size + hop * (count - 1), size // 2 * center
    end = total - start if length is None else start + length
    if min(end, total) <= start:
        raise Unservable("the result is empty")

    def overlapped(frames: Tensor) -> Tensor:
        shape = [*frames.shape[:-2], total]
        return torch.ops.aten.unfold_backward(frames, shape, len(shape) - 1, size, hop)[..., start:end]

    taper = window if width == size else functional.pad(window, ((size - width) // 2, (size - width + 1) // 2))
    envelope = overlapped(taper.square().expand(count, size))
    _require_cover(window, envelope, (size, hop, count, start, end))
    spectra, norm = spectrum.transpose(-1, -2), "ortho" if normalized else "backward"
    if return_complex:
        frames = torch.fft.ifft(spectra, norm=norm)
    else:
        frames = torch.fft.irfft(spectra if onesided else spectra[..., : size // 2 + 1], size, norm=norm)
    signal = overlapped(frames * taper) / envelope
    return functional.pad(signal, (0, end - total)) if end > total else signal


def _require_cover(window: Tensor, envelope: Tensor, settings: Hashable) -> None:
    """Raise if the overlapped windows sum to zero anywhere.

    The check reads one byte from the device, unless this window has passed it before.
    """
    # Inference tensors have no version counter, so their check cannot be cached.
    key = settings, object() if window.is_inference() else memory.version_of(window)
    if key in _checked.get(window, ()):
        return
    if download(envelope.detach().abs().min() < 1e-11).item():
        raise Unservable("the windows leave a gap")
    _checked[window] = (key, *_checked.get(window, ())[:15])
