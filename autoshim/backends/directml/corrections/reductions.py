"""Sums and products with `dtype=`, which the plugin applies to the result or ignores. PyTorch converts the input."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.ops.call import Call
from autoshim.rewrites import reductions


def _converts(call: Call) -> bool:
    """A `dtype` other than the input's."""
    return call.arguments["dtype"] not in (None, call.arguments["self"].dtype)


_LATE = "Avoids `dtype` being applied too late, by which a product of int64 in float32 would wrap around."


@implements("sum.dim_IntList", when=_converts, backend="directml", reason=_LATE)
def sum_(tensor: Tensor, dim: list[int] | None, keepdim: bool, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).sum(dim, keepdim)


implements("prod", when=_converts, backend="directml", reason=_LATE)(reductions.prod)
implements("prod.dim_int", when=_converts, backend="directml", reason=_LATE)(reductions.prod_along)
