"""Autocast, `custom_fwd` and GradScaler for "cuda"."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from autoshim._torch import cuda, dispatch, framework, libraries
from autoshim.patches._cuda.alias import Alias


def install(alias: Alias) -> None:
    def with_device_type(values: int, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Translate the optional first argument `device_type`, which defaults to CUDA.

        `values` is the number of the function's other arguments.
        """
        if "device_type" in kwargs:
            return wrapped(*args, **kwargs | {"device_type": alias.real_type(kwargs["device_type"])})
        if len(args) + len(kwargs) == values:
            return wrapped(alias.device_type, *args, **kwargs)
        return wrapped(*map(alias.real_type, args), **kwargs)

    def scaler(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        if args:
            return wrapped(alias.real_type(args[0]), *args[1:], **kwargs)
        return wrapped(**kwargs | {"device": alias.real_type(str(kwargs.get("device", "cuda")))})

    def unscale(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
        """Invert the scale in float32, since float64 would fall back to the CPU at each step.

        The scale is a power of two, so the result is exact.
        """
        with cuda.scale_in_float32(instance):
            wrapped(*args, **kwargs)

    def register(wrapped: Any, library: torch.library.Library, args: Any, kwargs: Any) -> None:
        """Wrap `Library.impl`, so that a kernel for AutocastCUDA is also registered for the device's autocast key."""
        wrapped(*args, **kwargs)
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        rule, key = given["fn"], f"Autocast{alias.backend.key}"
        if (given.get("dispatch_key") or library.dispatch_key) != "AutocastCUDA":
            return
        if rule is torch.library.fallthrough_kernel or dispatch.has_kernel(
            libraries.registered_name(library, *args, **kwargs), key
        ):
            return

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with framework.excluding(key)():
                return rule(*args, **kwargs)

        wrapped(**given | {"fn": kernel, "dispatch_key": key})

    alias.patch(torch.library.Library, "impl", register)
    for name in ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_enabled", "set_autocast_dtype"):
        alias.patch(torch, name, functools.partial(with_device_type, int(name.startswith("set"))))
    alias.patch(torch, "get_autocast_gpu_dtype", lambda *_: torch.get_autocast_dtype("cuda"))
    alias.patch(torch, "set_autocast_gpu_dtype", lambda _, __, args, kwargs: torch.set_autocast_dtype("cuda", *args))
    alias.translate(torch.autocast, "__init__", "device_type", 0, alias.real_type)
    for owner, name in cuda.AUTOCAST_INPUTS:
        alias.translate(owner, name, "device_type", 1, alias.real_type)
    alias.patch(torch.amp.GradScaler, "__init__", scaler)
    alias.patch(torch.amp.GradScaler, "unscale_", unscale)
