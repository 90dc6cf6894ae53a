"""The autograd engine's graphs and worker threads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


class _Dataless(torch.Tensor):
    """A tensor that reports a device but allocates nothing, since an allocation would initialize the device."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def used_nodes(tensors: Iterable[torch.Tensor]) -> set[Any]:
    """The nodes of these tensors' graphs to which another node passes a gradient."""
    waiting = []
    used: set[Any] = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # Autograd refuses to rebuild some views.
            waiting.append(tensor.grad_fn)
    while waiting:
        found = {node for node, _ in getattr(waiting.pop(), "next_functions", ())} - used - {None}
        used |= found
        waiting += found
    return used


def has_device_thread(device_type: str) -> bool:
    """Whether the engine has a worker thread for a device.

    The engine starts its threads in the process's first backward pass, so a backend imported later has none.
    """
    device = torch.device(device_type, 0)

    def probe() -> bool:
        make: Any = functools.partial(torch.Tensor._make_wrapper_subclass, _Dataless, (), device=device)
        leaves, gradients = (make(requires_grad=True),), (make(),)
        try:
            torch.autograd.Variable._execution_engine.run_backward(leaves, gradients, False, False, leaves, True, False)
        except RuntimeError as error:
            return "device_ready_queues_" not in str(error)
        return True

    with ThreadPoolExecutor(1) as pool:  # A new thread has none of the caller's modes, transforms and hooks.
        return pool.submit(probe).result()
