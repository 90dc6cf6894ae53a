"""`multinomial` with its weights kept on the device. The random numbers come from the CPU's generator."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import download, upload
from autoshim.errors import Unservable
from autoshim.rewrites.basics import upcast


@implements("multinomial", backend="directml")
def multinomial(weights: Tensor, count: int, replacement: bool, generator: torch.Generator | None) -> Tensor:
    """As on the CPU, each weight is divided by an exponential draw, and the largest quotients win."""
    if not weights.is_floating_point() or weights.dim() not in (1, 2) or not 0 < count <= weights.shape[-1]:
        raise Unservable("the weights do not suit the draw")
    if replacement and count > 1:
        raise Unservable("the CPU makes several draws with replacement by a running sum in float64")
    # The total is NaN if a weight is negative or NaN.
    totals = upcast(weights).sqrt().sum(-1)
    is_invalid = (totals.isinf() | ~(totals > 0)).any()
    if download(is_invalid).item():
        raise Unservable("the weights are not probabilities")
    waits = torch.empty(weights.shape, dtype=weights.dtype, device="cpu").exponential_(generator=generator)
    rates = weights / upload(waits, weights.device)
    return rates.argmax(-1, keepdim=True) if count == 1 else rates.topk(count).indices
