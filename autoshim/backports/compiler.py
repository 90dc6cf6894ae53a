"""The names in `torch.compiler` and related packages that libraries use even in eager mode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autoshim._torch import backports as private
from autoshim._torch import dispatch
from autoshim.backports.backporter import Backporter


def install(patcher: Backporter) -> None:
    def add_mode(module: Any) -> None:
        patcher.replace(module, TransformGetItemToIndex.__name__, TransformGetItemToIndex)

    def disable(original: Any, *args: Any, reason: str | None = None, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def sdpa_kernel(original: Any, backends: Any, set_priority: bool = False) -> Any:
        return original(backends)  # `set_priority` is ignored: it only orders the allowed kernels.

    patcher.after_import(dispatch.COMPILER, functools.partial(private.let_compiler_trace, __package__))
    patcher.after_import(private.VMAP_INDEXING_MODULE, add_mode)
    patcher.extend(torch.compiler, "disable", disable)
    patcher.replace(torch.compiler, "set_stance", set_stance)
    patcher.after_import("torch.nn.attention", lambda module: patcher.extend(module, "sdpa_kernel", sdpa_kernel))


@contextlib.contextmanager
def set_stance(stance: str = "default", **options: Any) -> Iterator[None]:
    """Do nothing. A stance decides only whether compiled code is used, and changes no result."""
    yield


class TransformGetItemToIndex(TorchFunctionMode):
    """Lets `x[i]` work under `vmap`, as transformers' masks need. Plain indexing calls `item()` on a 0-dim index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], list(indices))
        return func(*args, **kwargs or {})
