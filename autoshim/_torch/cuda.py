"""The private parts of PyTorch that know CUDA by name, or choose a device for the program."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from autoshim._torch.lookup import private

# Patch targets, as (owner, attribute name).
#: Runs before PyTorch first puts anything on a real CUDA device.
INITIALIZER = (torch.cuda, "_lazy_init")
#: `torch.cuda.is_available` and `device_count` call this first.
BUILD_QUERY = (torch.cuda, "_is_compiled")
FORK_QUERY = (torch.cuda, "_is_in_bad_fork")
#: Called by `with torch.device(...)` and `torch.set_default_device`.
DEFAULT_DEVICE = (private("torch.utils._device:DeviceContext"), "__init__")
#: Makes a subclass's tensor that has a device but no data.
WRAPPER_SUBCLASS = (torch.Tensor, "_make_wrapper_subclass")
#: These cast the inputs of `custom_fwd`, and of an op with a rule from `register_autocast`.
AUTOCAST_INPUTS = [
    (owner, "_cast") for owner in (torch.amp.autocast_mode, torch.library, private("torch._library:custom_ops"))
]
#: Gives the handle with which a library launches compiled kernels. A build without CUDA lacks it.
RAW_STREAM = (torch._C, "_cuda_getCurrentRawStream")
#: The allocator's private settings and history, which only tune or describe CUDA's own allocator.
ALLOCATOR_SETTINGS = [(torch.cuda.memory, name) for name in ("_set_allocator_settings", "_record_memory_history")]
ALLOCATOR_SNAPSHOT = (torch.cuda.memory, "_snapshot")


def forget_triton() -> None:
    """Have PyTorch look for Triton again."""
    if finder := sys.modules.get("torch.utils._triton"):
        finder.has_triton_package.cache_clear()


def factories() -> set[str]:
    """The names of the functions that follow the default device."""
    return {function.__name__ for function in private("torch.utils._device:_device_constructors")()}


def is_in_bad_fork(device_module: Any) -> bool:
    return getattr(device_module, "_is_in_bad_fork", bool)()


def script_op(function: object) -> str | None:
    """The name of the op to which TorchScript compiles a torch function, or None."""
    return private("torch.jit._builtins:_find_builtin")(function)


@contextlib.contextmanager
def scale_in_float32(scaler: Any) -> Iterator[None]:
    """Keep a GradScaler from going through float64 to invert its scale."""
    scale = getattr(scaler, "_scale", None)
    attributes = {} if scale is None else vars(scale)
    attributes["double"] = lambda: scale
    try:
        yield
    finally:
        del attributes["double"]
