"""Making `storage_offset()`, `stride()` and `as_strided` use the same offsets and strides as on the CPU.

C++ sees every storage offset as 0, so there an offset counts from the tensor's own start. C++ also sees a mirror's
compacted strides. This patch translates between those values and the ones that the program expects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, memory, tracer
from autoshim.backends.directml import aliasing, mirrors, native, operators, records, reinterpreting, slicing
from autoshim.ops.call import needs_grad
from autoshim.rewrites import layout
from autoshim.routing.installation import Installation
from autoshim.tensor.shim import is_paired, unwrapped

Function = Callable[..., Any]

_SCATTER_ARGUMENTS = ("input", "src", "size", "stride", "storage_offset")
_unpatched_stride = native.strides


def install(installation: Installation) -> None:
    def method(name: str, wrapped: Function, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        # Translate later: `__torch_function__` calls the patched method again.
        if torch.overrides.has_torch_function_unary(tensor):
            return wrapped(*args, **kwargs)
        return _as_strided(name, wrapped, tensor, args, kwargs, position=2)

    def function(name: str, wrapped: Function, _: None, args: Any, kwargs: Any) -> Any:
        return _as_strided(name, wrapped, args[0] if args else kwargs.get("input"), args, kwargs, position=3)

    installation.patch(Tensor, "storage_offset", _storage_offset)
    for name in ("as_strided", "as_strided_"):
        installation.patch(Tensor, name, functools.partial(method, name))
        installation.patch(torch, name, functools.partial(function, name))
        installation.undo.enter_context(memory.scriptable(getattr(torch, name), f"aten::{name}"))

    installation.patch(torch, "as_strided_copy", _as_strided_copy)
    installation.undo.enter_context(memory.scriptable(torch.as_strided_copy, "aten::as_strided_copy"))
    installation.patch(Tensor, "as_strided_scatter", _as_strided_scatter)
    installation.patch(torch, "as_strided_scatter", _as_strided_scatter)
    installation.undo.enter_context(memory.scriptable(torch.as_strided_scatter, "aten::as_strided_scatter"))
    operators.install(installation)

    # Patching `stride` slows it for every tensor, so that waits until the first slice is compacted.
    @functools.cache
    def patch_stride() -> None:
        installation.replace(native, "strides", _stride_in_kernels)
        installation.replace(Tensor, "stride", _stride)

    slicing.on_compaction.append(patch_stride)
    installation.undo.callback(slicing.on_compaction.remove, patch_stride)
    if mirrors.by_buffer:
        patch_stride()


def _as_strided(name: str, wrapped: Function, tensor: Any, args: Any, kwargs: Any, position: int) -> Any:
    wanted = args[position] if len(args) > position else kwargs.get("storage_offset")
    if (wanted is None and not mirrors.by_buffer) or (held := operators.held(tensor)) is None:
        return wrapped(*args, **kwargs)
    if tracer.is_tracing() and operators.needs_translation(tensor):
        # The trace has to hold the program's own arguments, which are translated when it runs.
        rest, options = args[position - 2 :], {key: value for key, value in kwargs.items() if key != "input"}
        run = functools.partial(getattr(torch, name), tensor, *rest, **options)
        return tracer.traced_as(lambda blank: getattr(torch, name)(blank, *rest, **options), run, tensor)
    if mirrors.is_mirrored(held):
        given = {key: value for key, value in kwargs.items() if key != "input"}
        given["storage_offset"] = mirrors.origin(held)[1].offset if wanted is None else wanted
        if name == "as_strided" and (batch := memory.unbatched(tensor)):
            return _as_strided_for_each(*batch, *args[position - 2 : position], **given)
        owner = _on_its_storage(tensor, in_place=name == "as_strided_")
        # The owner is a vector from the storage's start, so the arguments need no translation.
        if owner is not memory.base_of(tensor):
            aliasing.before_a_window()
            return getattr(torch.ops.aten, name)(owner, *args[position - 2 : position], **given)
        return owner.as_strided(*args[position - 2 : position], **given)
    if wanted is None:
        return wrapped(*args, **kwargs)
    aliasing.before_a_window()  # Install the view hooks now. Below autograd, as in a rewrite, nothing else would.
    return wrapped(*args[:position], **kwargs | {"storage_offset": wanted - records.locate(held).offset})


def _as_strided_copy(wrapped: Function, _: None, args: Any, kwargs: Any) -> Any:
    tensor = args[0] if args else kwargs.get("input")
    if not isinstance(tensor, Tensor) or tensor.device.type != native.DEVICE_TYPE:
        return wrapped(*args, **kwargs)
    view = torch.as_strided(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    return torch.alias_copy(view, out=kwargs.get("out"))


def _as_strided_scatter(wrapped: Function, tensor: Tensor | None, args: Any, kwargs: Any) -> Any:
    operands = args if tensor is None else (tensor, *args)
    given = dict(zip(_SCATTER_ARGUMENTS, operands, strict=False)) | kwargs
    if not operators.needs_translation(given.get("input")):
        return wrapped(*args, **kwargs)
    result = layout.scattered(*(({"storage_offset": None} | given)[name] for name in _SCATTER_ARGUMENTS))
    return torch.alias_copy(result, out=given["out"]) if "out" in given else result


def _as_strided_for_each(batch: Tensor, axis: int, level: int, size: Any, stride: Any, storage_offset: int) -> Tensor:
    view = batch.as_strided((batch.size(axis), *size), (batch.stride(axis), *stride), storage_offset)
    return memory.batched(view, 0, level)


def _on_its_storage(tensor: Tensor, in_place: bool) -> Tensor:
    """A tensor from which `as_strided` reaches all of a mirrored tensor's storage, with the same gradients."""
    base = None if in_place else memory.base_of(tensor)
    is_tracked_by_itself = tensor.requires_grad and (tensor.is_leaf or base is None or not base.requires_grad)
    if base is not None and base.dtype == tensor.dtype and not is_tracked_by_itself:
        roots = (mirrors.origin(unwrapped(memory.beneath_transforms(each)))[0] for each in (base, tensor))
        if len({records.locate(root).buffer for root in roots}) == 1:
            return base
    if needs_grad([tensor]) or memory.beneath_transforms(tensor) is not tensor:
        raise RuntimeError(
            "On DirectML, autograd cannot follow `as_strided` on this tensor, nor can `torch.func`. It was made from "
            "a large slice or a view in another dtype. Call it on the tensor's `clone()`, with the clone's strides."
        )
    owner = tensor if in_place else tensor.detach()
    aliasing.rebind(unwrapped(owner), reinterpreting.storage_of(unwrapped(tensor)))
    return owner


def _stride_in_kernels(tensor: Tensor) -> tuple[int, ...]:
    with dispatch.no_torch_function():  # A mode or a subclass would be handed the patched method.
        return _unpatched_stride(tensor)


def _stride(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _unpatched_stride(tensor, *args, **kwargs)
    if not mirrors.by_buffer or torch.compiler.is_compiling():
        return result
    inner = memory.beneath_transforms(tensor)
    if not (records.is_native(held := unwrapped(inner)) and mirrors.is_mirrored(held)):
        return result
    stride = mirrors.origin(held)[1].stride
    stride = memory.without_batch_axes(tensor, tuple(step // 2 for step in stride[:-1]) if is_paired(inner) else stride)
    dim = args[0] if args else kwargs.get("dim")
    return stride if dim is None else stride[dim]


def _storage_offset(wrapped: Function, tensor: Tensor, args: Any, kwargs: Any) -> Any:
    held = operators.held(args[0] if args else tensor) if aliasing.has_windows() else None
    return (held is not None and mirrors.origin(held)[1].offset) or wrapped(*args, **kwargs)
