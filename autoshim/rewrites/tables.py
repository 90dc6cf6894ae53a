"""Constant tensors that a formula builds on the CPU, and keeps on the device for its later calls."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim.dispatch.reroute import upload

_MAX_BYTES = 2**27  # The size of the cache. The least recently used tables are dropped beyond it.

_tables: OrderedDict[Hashable, Tensor] = OrderedDict()


@door.constant
def table(like: Tensor, build: Callable[..., Tensor], *sizes: Hashable) -> Tensor:
    """`build(*sizes)`, cached on the device of `like`. Floats get the dtype of `like`. Never mutate or return it."""
    key = build, sizes, like.dtype, like.device
    found = _tables.pop(key, None)
    if found is None:
        with torch.inference_mode(False):
            built = build(*sizes)
            found = upload((built.to(like.dtype) if built.is_floating_point() else built).contiguous(), like.device)
        while _tables and found.nbytes + sum(each.nbytes for each in list(_tables.values())) > _MAX_BYTES:
            _tables.popitem(last=False)
    _tables[key] = found
    return found
