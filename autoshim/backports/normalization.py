"""`rms_norm` as in current torch: 16-bit floats are normalized in float32, and the result has the input's dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.backports.backporter import Backporter

_original = torch.rms_norm


def install(patcher: Backporter) -> None:
    patcher.replace_op(torch, "rms_norm", rms_norm)  # `F.rms_norm` and `nn.RMSNorm` call this one.


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    wide = input.float() if input.dtype in (torch.float16, torch.bfloat16) else input
    return _original(wide, normalized_shape, weight, eps).to(input.dtype)
