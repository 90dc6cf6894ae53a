"""What needs a real NVIDIA GPU: it is left out where that changes no value, and otherwise refused by name."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any, NoReturn

import torch
from torch import nn

from autoshim._torch import callers, cuda
from autoshim.errors import AutoshimError
from autoshim.patches._cuda.alias import Alias

_SENSORS = "utilization temperature power_draw clock_rate memory_usage device_memory_used".split()  # noqa: SIM905


def install(alias: Alias) -> None:
    def refuse(what: str, *_: Any) -> NoReturn:
        raise AutoshimError(f"{what} needs a real NVIDIA GPU, and autoshim is presenting {alias.backend} as CUDA.")

    def refusing(owner: Any, name: str, what: str) -> None:
        alias.patch(owner, name, functools.partial(refuse, what))

    @functools.cache
    def say_uncompiled() -> None:
        message = f"autoshim: torch.compile makes no code for {alias.backend}, so models run uncompiled."
        warnings.warn(message, stacklevel=1)

    def uncompiled(model: Any = None, **options: Any) -> Any:
        say_uncompiled()
        if model is None:
            return uncompiled
        # A module gets PyTorch's own wrapper, since programs count on its `_orig_mod`, in checkpoints too.
        return torch.compiler.disable(model) if isinstance(model, nn.Module) else model

    def compile_(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        # PyTorch's own `cond` and `flex_attention` need the tracing, and ask for no code.
        is_needed = kwargs.get("backend", "inductor") != "inductor" and not callers.is_program()
        return (wrapped if is_needed else uncompiled)(*args, **kwargs)

    def build(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        sources = given.get("sources", ())
        names = [sources] if isinstance(sources, str) else sources
        if given.get("with_cuda") or given.get("cuda_sources") or any(str(name).endswith(".cu") for name in names):
            refuse(f"The CUDA extension {given['name']!r}")
        return wrapped(*args, **kwargs)

    def watch_extensions(builder: Any) -> None:
        for name in ("load", "load_inline"):
            alias.patch(builder, name, build)

    refusing(*cuda.INITIALIZER, "This call, which goes to CUDA itself,")
    alias.installation.replace(*cuda.RAW_STREAM, functools.partial(refuse, "A compiled CUDA kernel"))
    refusing(torch.cuda.CUDAGraph, "__new__", "A CUDA graph")
    refusing(torch.cuda.graph, "__init__", "A CUDA graph")
    for name in _SENSORS:
        refusing(torch.cuda, name, f"torch.cuda.{name}")
    alias.patch(
        torch.cuda, "make_graphed_callables", lambda _, __, args, kwargs: args[0] if args else kwargs["callables"]
    )
    alias.patch(torch, "compile", compile_)
    alias.installation.after_import("torch.utils.cpp_extension", watch_extensions)
    alias.installation.after_import(
        "triton.runtime.jit", lambda jit: refusing(jit.JITFunction, "run", "A Triton kernel")
    )
