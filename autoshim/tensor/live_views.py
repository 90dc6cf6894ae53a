"""The views of ShimTensors that autograd may have to rebuild.

For a subclass, autograd repeats the op that made a view. That finds other elements once the base was reshaped in place.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autoshim._torch import dispatch, memory

# Keyed by `id`, since a set would compare the tensors' values. A view's base is not yet known when it is added.
_views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def add(view: Tensor) -> None:
    _views[id(view)] = view


def swap_tensors(wrapped: Callable[..., None], _: None, args: Any, kwargs: Any) -> None:
    """A wrapper of `torch.utils.swap_tensors`, which refuses a tensor that has a weak reference."""
    tensors = *args, *kwargs.values()
    listed = [_views.pop(id(each), None) is not None for each in tensors]
    try:
        wrapped(*args, **kwargs)
        listed.reverse()
    finally:
        for view in itertools.compress(tensors, listed):
            add(view)


def of(base: Tensor) -> list[Tensor]:
    with dispatch.no_torch_function():
        alive = (view for reference in _views.valuerefs() if (view := reference()) is not None)
        return [view for view in map(memory.held, alive) if memory.base_of(view) is base]


def forbid_stale_replays(base: Tensor) -> None:
    """After a base was reshaped or moved, make autograd raise where it would rebuild a view in the wrong place."""
    with dispatch.no_torch_function():
        for view in filter(memory.allows_replay, of(base)):
            if not memory.replays_to_itself(view, offset=int(view.storage_offset() - base.storage_offset())):
                memory.forbid_replay(view)
