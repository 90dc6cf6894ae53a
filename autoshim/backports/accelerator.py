"""`torch.accelerator`, and the questions about MPS that libraries ask on any machine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from autoshim._torch import backports as private
from autoshim._torch import dispatch
from autoshim.backends import descriptors, discovery
from autoshim.backports.backporter import Backporter

#: The `torch.accelerator` functions that forward to the device module, each with its name in that module.
_FORWARDED = {
    "current_device_index": "current_device",
    "current_device_idx": "current_device",
    "set_device_index": "set_device",
    "set_device_idx": "set_device",
    "get_memory_info": "mem_get_info",
} | {
    name: name
    for name in (
        *("current_stream", "set_stream", "synchronize", "empty_cache", "memory_stats", "reset_peak_memory_stats"),
        *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    )
}

_is_autocast_enabled = torch.is_autocast_enabled


def install(patcher: Backporter) -> None:
    functions = {name: _forwarding(target) for name, target in _FORWARDED.items()}
    functions |= {each.__name__: each for each in (current_accelerator, device_count, device_index, is_available)}
    functions["reset_accumulated_memory_stats"] = lambda device=None: None  # No accumulated totals are kept.
    patcher.add_module("torch.accelerator", **functions)
    patcher.replace(torch.mps, "is_available", torch.backends.mps.is_available)
    patcher.replace_op(torch, "is_autocast_enabled", is_autocast_enabled)
    patcher.after_import(dispatch.COMPILER, functools.partial(private.let_compiler_fold, _is_autocast_enabled))


def current_accelerator(check_available: bool = False) -> torch.device | None:
    """The out-of-tree backend's device if one is loaded, and otherwise one of PyTorch's own that is available."""
    if backend := discovery.loaded():
        return torch.device(backend.device_type)
    return next((torch.device(name) for name in descriptors.OPT_IN if getattr(torch, name).device_count()), None)


def device_count() -> int:
    device = current_accelerator()
    return 0 if device is None else getattr(torch, device.type).device_count()


def device_index(device: int | None, /) -> contextlib.AbstractContextManager[Any]:
    accelerator = current_accelerator()
    if device is None or accelerator is None:
        return contextlib.nullcontext()
    return getattr(torch, accelerator.type).device(torch.device(accelerator.type, device))


def is_available() -> bool:
    return device_count() > 0


def _forwarding(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        device = current_accelerator()
        if device is None:  # accelerate matches the text of this error.
            raise RuntimeError("Cannot access accelerator device when none is available.")
        return getattr(getattr(torch, device.type), name)(*args, **kwargs)

    return function


def is_autocast_enabled(*args: Any, **kwargs: Any) -> bool:
    """Return False for MPS, where torch 2.4 has no autocast and would raise."""
    return "mps" not in (*args, *kwargs.values()) and _is_autocast_enabled(*args, **kwargs)
