"""Calls in a dtype that CUDA takes and the CPU refuses, so that no fallback can serve them."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import download, upload
from autoshim.errors import Unservable
from autoshim.rewrites import integers
from autoshim.rewrites.accumulation import accumulate
from autoshim.rewrites.basics import EXACT_IN_FLOAT32, clamp_max, constant, indicator, is_integer, upcast, where


@implements("histc", when=lambda call: is_integer(call.arguments["self"]))
def histc(tensor: Tensor, bins: int, min: float, max: float) -> Tensor:
    """`histc` for integers, as on CUDA: integer bounds, bins by integer division, and counts in the input's dtype."""
    low, high, values = int(min), int(max), tensor.reshape(-1).long()
    if bins <= 0 or low > high:
        raise RuntimeError("torch.histc: bins must be > 0" if bins <= 0 else "max must be larger than min")
    if len(values) > EXACT_IN_FLOAT32:
        raise Unservable("there are too many to count exactly")
    if low == high:
        low, high = download(torch.stack([values.min(), values.max()])).tolist()
    if low == high:
        low, high = low - 1, high + 1
    is_inside = (values >= constant(low, values)) & (values <= constant(high, values))
    places = where(is_inside, values + constant(-low, values), 0)
    # Skip the division if each value has its own bin, as in a mixture of experts.
    if high - low not in (bins - 1, bins):
        places = integers.divide(places * constant(bins, values), constant(high - low, values), floor=False)[0]
    if high - low != bins - 1:
        places = clamp_max(places, bins - 1)
    return accumulate(indicator(is_inside).view(1, -1, 1), places.view(1, -1, 1), bins).view(bins).to(tensor.dtype)


@implements("torchvision::nms", when=lambda call: call.arguments["dets"].dtype == torch.float16)
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Run float16 NMS on the CPU in float32. Each box depends on those before it, so a GPU would gain little."""
    kept = torch.ops.torchvision.nms(upcast(download(boxes)), upcast(download(scores)), iou_threshold)
    return upload(kept, boxes.device)
