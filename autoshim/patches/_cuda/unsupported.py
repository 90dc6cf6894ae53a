"""Features that need a real NVIDIA GPU. One that affects only speed is skipped, and the others raise a clear error."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NoReturn

import torch

from autoshim._torch import cuda
from autoshim.errors import AutoshimError
from autoshim.patches._cuda.alias import Alias

_SENSORS = "utilization temperature power_draw clock_rate memory_usage device_memory_used".split()  # noqa: SIM905


def install(alias: Alias) -> None:
    def refuse(what: str, *_: Any) -> NoReturn:
        raise AutoshimError(f"{what} needs a real NVIDIA GPU, and autoshim is presenting {alias.backend} as CUDA.")

    def refusing(owner: Any, name: str, what: str) -> None:
        alias.patch(owner, name, functools.partial(refuse, what))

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
    alias.installation.after_import("torch.utils.cpp_extension", watch_extensions)
    alias.installation.after_import(
        "triton.runtime.jit", lambda jit: refusing(jit.JITFunction, "run", "A Triton kernel")
    )
