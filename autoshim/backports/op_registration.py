"""The `torch.library` registration functions of later releases. Libraries call them at import time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from autoshim._torch import backports as private
from autoshim._torch import framework
from autoshim.backports.backporter import Backporter

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def install(patcher: Backporter) -> None:
    for function in (register_vmap, register_autocast):
        patcher.replace(torch.library, function.__name__, function)
        patcher.replace(private.CustomOpDef, function.__name__, function)
    patcher.extend(private.CustomOpDef, "register_kernel", _register_kernel)
    # Outside `torch.compile`, a Triton op is a custom op that launches its kernel directly.
    patcher.replace(torch.library, "triton_op", torch.library.custom_op)
    patcher.replace(torch.library, "wrap_triton", lambda kernel: kernel)


def _register_kernel(original: Any, op: Any, device_types: Any, *args: Any) -> Any:
    if device_types is not None:
        private.select_by_device_argument(op)
    return original(op, device_types, *args)


def register_vmap(op: Any, func: Callable[..., Any] | None = None, /, *, lib: Library | None = None) -> Any:
    """Give an op a rule for `torch.vmap`. Without `func`, it is a decorator."""
    if func is None:
        return functools.partial(register_vmap, op, lib=lib)
    overload, library = private.overload_and_library(op, lib)
    library.impl(overload, functools.partial(private.call_vmap_rule, overload, func), private.VMAP_KEY)
    return func


def register_autocast(op: Any, device_type: str, cast_inputs: torch.dtype, /, *, lib: Library | None = None) -> None:
    """Under autocast, have an op's floating-point inputs cast to a dtype, and run it with autocast off."""
    if device_type not in _AUTOCAST_KEYS:
        raise ValueError(f'register_autocast takes "cpu" or "cuda", not {device_type!r}')
    key = _AUTOCAST_KEYS[device_type]
    overload, library = private.overload_and_library(op, lib)
    without_autocast = framework.excluding(key)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_autocast():
            return overload(*private.cast_for_autocast(args, device_type, cast_inputs), **kwargs)

    library.impl(overload, kernel, key)
