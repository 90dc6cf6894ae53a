"""DistributedDataParallel's reducer, with its private methods given plain names for a subclass to fill in."""

from __future__ import annotations

import atexit
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


class Reducer(dist.Reducer):
    #: Whether the program has promised that every iteration has the same graph. The C++ reducer is not told.
    is_static = False

    def end_first_static_pass(self) -> None:
        raise NotImplementedError

    def remove_hooks(self) -> None:
        raise NotImplementedError

    def _set_static_graph(self) -> None:
        self.is_static = True

    def _delay_all_reduce(self) -> None:
        self.end_first_static_pass()

    def _remove_autograd_hooks(self) -> None:
        self.remove_hooks()
        super()._remove_autograd_hooks()

    def _set_forward_pass_work_handle(self, work: Any, use_static_world_size: bool) -> None:
        super()._set_forward_pass_work_handle(getattr(work, "__wrapped__", work), use_static_world_size)


_callbacks: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()


def after_backward(callback: Callable[[], None]) -> None:
    """Call a function when the running backward pass is over. The caller must keep no other reference to it."""
    _callbacks.add(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@atexit.register
def _wait_for_autograd() -> None:
    """Wait until autograd's thread has released our callbacks. If it does so while Python exits, the process aborts."""
    deadline = time.monotonic() + 5
    while _callbacks and time.monotonic() < deadline:
        time.sleep(0.01)
