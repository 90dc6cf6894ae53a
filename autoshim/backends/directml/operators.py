"""Bringing calls through `torch.ops` and TorchScript to the patched functions of `patches/offsets.py`.

Python code counts offsets from the start of the storage, and C++ from the start of the tensor. A kernel cannot tell
which of them called it, so each way from the program to these ops has to translate.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import callers, dispatch, memory, proxies, scripts, subclass
from autoshim.backends.directml import aliasing, mirrors, native, records
from autoshim.routing.installation import Installation
from autoshim.tensor.shim import is_paired, unwrapped

Function = Callable[..., Any]

#: The ops that take an offset.
_WITH_AN_OFFSET = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
_QUERIES = ("storage_offset", "sym_storage_offset", "stride", "sym_stride")


def install(installation: Installation) -> None:
    wrappers: dict[str, Function] = {name: functools.partial(_translated, name) for name in _WITH_AN_OFFSET + _QUERIES}
    wrappers["_unsafe_view"] = _unsafe_view
    for name, wrapper in wrappers.items():
        packet = getattr(torch.ops.aten, name)
        for operator in packet, *(getattr(packet, overload) for overload in packet.overloads()):
            installation.patch(operator, dispatch.BINDING, wrapper)
        installation.undo.enter_context(memory.scriptable(packet.op, f"aten::{name}"))
    kinds = [f"aten::{name}" for name in wrappers]
    for owner in scripts.CALLABLES:
        installation.patch(owner, "__call__", functools.partial(scripts.call, kinds))
    for loader in scripts.LOADERS:
        installation.patch(scripts.BINDINGS, loader, functools.partial(scripts.load, kinds))
    installation.after_import(proxies.MODULE, lambda module: installation.patch(module, proxies.CALL, _proxy_call))


def held(tensor: Any) -> Tensor | None:
    """The plugin's tensor whose offset a tensor has, or None."""
    if not isinstance(tensor, Tensor) or torch.compiler.is_compiling():
        return None
    tensor = memory.beneath_transforms(tensor)
    # Do not unwrap a complex stand-in. It calls `as_strided` on its inner tensor, which is translated then.
    inner = tensor if is_paired(tensor) else unwrapped(tensor)
    return inner if records.is_native(inner) else None


def needs_translation(tensor: Any) -> bool:
    """Whether C++ sees another offset or other strides for a tensor than the program does."""
    inner = held(tensor) if aliasing.has_windows() else None
    return inner is not None and (records.is_window(inner) or mirrors.is_mirrored(inner))


def _translated(name: str, wrapped: Function, _: None, args: Any, kwargs: Any) -> Any:
    tensor = args[0] if args else kwargs.get("self")
    if not needs_translation(tensor):
        return wrapped(*args, **kwargs)
    if callers.passes_on_a_call(args):
        with dispatch.no_torch_function():
            return wrapped(*args, **kwargs)
    rest = {key: value for key, value in kwargs.items() if key != "self"}
    if name in _WITH_AN_OFFSET:
        return getattr(torch, name)(tensor, *args[1:], **rest)
    result = getattr(tensor, name.removeprefix("sym_"))(*args[1:], **rest)
    return list(result) if isinstance(result, tuple) else result


def _unsafe_view(wrapped: Function, _: None, args: Any, kwargs: Any) -> Any:
    """Join the result to a window's base. The op has no hook, since each `matmul` calls it on a new tensor."""
    result, tensor = wrapped(*args, **kwargs), args[0] if args else kwargs["self"]
    if needs_translation(tensor):
        with dispatch.no_torch_function(), subclass.no_torch_dispatch(), memory.no_transforms():
            source, view = map(memory.beneath_transforms, (tensor, result))
            if records.is_native(source):
                aliasing.rebind(view, aliasing.view(source, view.shape, native.strides(view)))
    return result


def _proxy_call(wrapped: Function, _: None, args: Any, kwargs: Any) -> Any:
    """Have `make_fx` record strides and offsets as Python counts them, since its graph calls `torch.ops`."""
    mode, overload, is_pre_dispatch, operands, options = args
    if getattr(overload, "__name__", "").partition(".")[0] in _WITH_AN_OFFSET and needs_translation(operands[0]):
        first = ops.get(overload.name()).positional.index("size")
        size, stride, offset = (*operands[first:], None)[:3]
        with subclass.no_torch_dispatch():
            view = ops.get("as_strided")(held(operands[0]), size, stride, offset)
        operands = *operands[:first], size, [*view.stride()], *(() if offset is None else [view.storage_offset()])
    return wrapped(mode, overload, is_pre_dispatch, operands, options, **kwargs)
