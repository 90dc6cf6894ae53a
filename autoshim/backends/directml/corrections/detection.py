"""torchvision's ops for detection. The plugin's `roi_align` is right once its boxes are adjusted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.rewrites.basics import constant, upcast, where
from autoshim.rewrites.cuda_dtypes import nms
from autoshim.rewrites.tables import table

_OUTSIDE = -4.0  # A coordinate outside the image, where samples are zero.


def _sizes(width: int, height: int) -> Tensor:
    return torch.tensor([width, height], dtype=torch.float32, device="cpu")


def _in_pixels(rois: Tensor, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """Adjust the boxes so that the plugin's kernel, with scale 1 and `aligned=False`, matches torchvision."""
    if rois.dim() != 2 or rois.shape[1] != 5 or rois.dtype not in (torch.float16, torch.float32):
        raise Unservable("the boxes are not rows of five floats")
    rois = upcast(rois)
    start, end = ((rois[:, at : at + 2] * scale).add_(-0.5 * aligned) for at in (1, 3))
    size, one = table(rois, _sizes, width, height), constant(1, rois)
    # Without `aligned`, torchvision widens a box to one pixel.
    is_thin = end - start < one
    if not aligned:
        end = torch.where(is_thin, start + one, end)
    is_empty = end <= start

    # The kernel drops a sample at exactly -1 or `size`, and torchvision keeps it. So a box that reaches that far moves
    # a few roundings towards the middle. Rounding must not widen any box, which could add a row of samples.
    overhangs, middle = (start <= constant(-1, rois)) | (end >= size), (size + -1).mul_(0.5)
    start, end = (torch.where(overhangs, (middle - side).mul_(2**-21).add_(side), side) for side in (start, end))
    end = torch.where((overhangs | is_thin) & ~is_empty, end.abs().mul_(-(2**-23)).add_(end), end)

    # With adaptive sampling an empty box has no samples, but the kernel would take one. So move it outside.
    if sampling_ratio <= 0:
        start, end = where(is_empty, _OUTSIDE, start), where(is_empty, _OUTSIDE, end)
    return torch.cat([rois[:, :1], start, end], 1)


@implements("torchvision::roi_align", backend="directml")
def roi_align(image: Tensor, rois: Tensor, scale: float, *settings: Any) -> Tensor:
    if image.dim() != 4 or image.dtype != rois.dtype:
        raise Unservable("the image does not suit the boxes")
    *pooled, sampling_ratio, aligned = settings
    boxes = _in_pixels(rois, scale, image.shape[2], image.shape[3], sampling_ratio, aligned)
    return natively("torchvision::roi_align", upcast(image), boxes, 1.0, *pooled, sampling_ratio, False).to(image.dtype)


@implements("torchvision::_roi_align_backward", backend="directml")
def roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *settings: Any) -> Tensor:
    *sizes, sampling_ratio, aligned = settings
    boxes = _in_pixels(rois, scale, sizes[-2], sizes[-1], sampling_ratio, aligned)
    name = "torchvision::_roi_align_backward"
    return natively(name, upcast(grad).contiguous(), boxes, 1.0, *sizes, sampling_ratio, False).to(grad.dtype)


# The plugin's `nms` only falls back to the CPU. It is registered above autograd, so a rule can apply only by replacing
# it.
implements("torchvision::nms", backend="directml")(nms)
