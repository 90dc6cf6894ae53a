"""Reporting CUDA under `torch.compile`, where Dynamo bypasses the patched `Tensor.device` and `Tensor.is_cuda`."""

from __future__ import annotations

import functools
from typing import Any

from autoshim import compiler
from autoshim._torch import callers, dispatch, dynamo
from autoshim.patches._cuda.alias import Alias


def install(alias: Alias) -> None:
    def answer(module: Any, name: str, wrapped: Any, tensor: Any, args: Any, kwargs: Any) -> Any:
        if tensor.device is None or not alias.is_ours(tensor.device):
            return wrapped(*args, **kwargs)
        if callers.is_framework(dynamo.traced_module(args[0])):
            return wrapped(*args, **kwargs)
        return dynamo.constant(module, alias.cuda if name == "device" else True)

    def set_up(module: Any) -> None:
        for name in ("device", "is_cuda"):
            alias.patch(*dynamo.tensor_attribute(module, name), functools.partial(answer, module, name))

    for compiling in compiler.current:  # The list is empty if a policy has switched the patch `compile` off.
        compiling.is_as_cuda = True
    alias.installation.after_import(dispatch.COMPILER, set_up)
