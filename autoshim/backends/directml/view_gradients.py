"""Gradients through a write to a view.

Autograd finds a view's place in its base by `storage_offset()`, which is always 0 here. With view replay on, autograd
instead repeats the op that made the view. View replay is a thread-local setting, so it is turned on only around each
such op.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import autograd, dispatch, identity, memory, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, native, records
from autoshim.dispatch import hooks
from autoshim.routing.installation import Installation
from autoshim.tensor import live_views
from autoshim.tensor.shim import ShimTensor

# Autograd refuses a write to one of several views that an op returns, so `split` and `unbind` need no replay.
_WITH_AN_OFFSET = ("slice.Tensor", "select.int", "diagonal", "as_strided", "slice_inverse")
_RESHAPING_IN_PLACE = ("t_", "transpose_", "squeeze_", "squeeze_.dim", "squeeze_.dims", "unsqueeze_", "as_strided_")
_HOLDERS_IN_A_KERNEL = 2  # A kernel's argument is held by its Python object and by the dispatcher.
_IS_RESHAPED = "_is_reshaped"
_WHOLE = 0, 2**63 - 1  # The start and the end that PyTorch gives for `:`.


def install(installation: Installation) -> None:
    def register(op: ops.Op, kernel: Kernel) -> None:
        installation.register_at(op.name, f"Autograd{installation.backend.key}", kernel)
        # The wrappers of `torch.func.grad` have no backend's key.
        for_wrappers = functools.partial(_only_on_the_device, kernel, hooks.kernel_at(op, dispatch.AUTOGRAD))
        installation.register_at(op.name, "AutogradOther", for_wrappers)

    for op in map(ops.get, _WITH_AN_OFFSET):
        kernel: Kernel = _replayed(dispatch.kernel_at(op.overload, dispatch.AUTOGRAD), op.family)
        wrap = {"slice": _aliasing_if_whole, "as_strided": _replayed_from_the_base}.get(op.family)
        register(op, wrap(kernel) if wrap else kernel)
    for op in map(ops.get, _RESHAPING_IN_PLACE):
        register(op, functools.partial(_reshape, hooks.kernel_at(op, dispatch.AUTOGRAD), op.functional or op))

    @functools.cache
    def patch_the_methods() -> None:
        for name in ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"):
            installation.patch(Tensor, name, _with_autograd)
        installation.patch(torch, "as_strided_", _with_autograd)
        installation.undo.enter_context(memory.scriptable(torch.as_strided_, "aten::as_strided_"))

    installation.before_inference_mode(patch_the_methods)


def _only_on_the_device(ours: Kernel, original: Kernel, tensor: Tensor, *args: Any) -> Tensor:
    return (ours if tensor.device.type == native.DEVICE_TYPE else original)(tensor, *args)


def _aliasing_if_whole(slice_: Kernel) -> Kernel:
    """Wrap `slice` so that a full `:` calls `alias` when grad mode is off, which skips a second hook."""

    def kernel(tensor: Tensor, *bounds: Any) -> Tensor:
        is_whole = bounds[1:] == _WHOLE and type(tensor) is Tensor and 0 <= bounds[0] < tensor.dim()
        if not is_whole or torch.is_grad_enabled() or dispatch.is_transformed():
            return slice_(tensor, *bounds)
        with dispatch.no_torch_function():
            return tensor[...]

    return kernel


def _replayed_from_the_base(as_strided: Kernel) -> Kernel:
    """Wrap `as_strided` so that autograd replays it on the base, if it may reach a view's gaps or past its ends.

    A replay through that view would drop the gradients of the other elements.
    """

    def kernel(tensor: Tensor, size: list[int], stride: list[int], shift: int | None = None) -> Tensor:
        result = as_strided(tensor, size, stride, shift)
        with dispatch.no_torch_function():
            base = memory.base_of(tensor)
            is_view = memory.base_of(result) is not None  # In a stand-in's kernel, views are not tracked.
            if base is None or not (is_view and result.numel() and memory.allows_replay(result)):
                return result
            is_inside = tensor.is_contiguous() and 0 <= (shift or 0) <= tensor.numel() - span(size, stride)
            if is_inside or not (result.is_floating_point() or result.is_complex()):
                return result
            if _can_start_from(base, result):
                return _rebuilt(result, base, keeps_history=True)
            if result.requires_grad and not _has_only_elements_of(tensor, size, stride, shift or 0):
                memory.forbid_replay(result)
        return result

    return kernel


def _has_only_elements_of(view: Tensor, size: list[int], stride: list[int], shift: int) -> bool:
    length = span(view.shape, native.strides(view))
    if not 0 <= shift <= length - span(size, stride):
        return False
    with subclass.no_torch_dispatch():
        taken = torch.zeros(length, dtype=torch.bool, device="cpu")
        taken.as_strided(view.shape, native.strides(view)).fill_(True)
        return bool(taken.as_strided(size, stride, shift).all())


def _can_start_from(base: Tensor, view: Tensor) -> bool:
    return _is_alike(view, base) and memory.allows_replay(view) and not dispatch.is_transformed()


def _rebuilt(view: Tensor, base: Tensor, keeps_history: bool) -> Tensor:
    """Make a view again, straight from its base. With its history, its gradient goes to `view` until the next write."""
    with torch.enable_grad():
        result = _FromBase.apply(view, [base]) if keeps_history else _from_base(view, base)
    memory.allow_replay(result)
    return result


class _FromBase(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, view: Tensor, base: list[Tensor]) -> Tensor:
        with torch.enable_grad():
            return _from_base(view, *base)  # In a list, the base is no input to autograd.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _replayed(differentiable: Kernel, family: str) -> Kernel:
    alias = dispatch.kernel_at(ops.get("alias").overload, dispatch.AUTOGRAD)

    def kernel(tensor: Tensor, *args: Any) -> Tensor:
        # Only the program's own calls get here: `t` and `expand` call `as_strided` beneath autograd.
        if family == "as_strided":
            aliasing.before_a_window()
        with dispatch.no_torch_function():
            if not torch.is_grad_enabled() or memory.replays_views():
                return differentiable(tensor, *args)
            if family != "as_strided" and memory.base_of(tensor) is None and not isinstance(tensor, ShimTensor):
                if family in ("slice", "select") and args[1:2] == (0,):  # An offset of 0 is right without replay.
                    return differentiable(tensor, *args)
                # Autograd replays an `alias` as `as_strided`, which restores the base's shape after an op such as `t_`.
                tensor = alias(tensor)
            memory.set_replays_views(True)
            try:
                return differentiable(tensor, *args)
            finally:
                memory.set_replays_views(False)

    return kernel


def _reshape(in_place: Kernel, functional: ops.Op, tensor: Tensor, *args: Any) -> Tensor:
    """Run an in-place view op such as `t_`.

    View replay would restore a view's original shape, so the tensor is swapped for the result of the functional op.
    TorchScript keeps the old tensor, for which autograd then raises in place of replaying it.
    """
    if tensor.is_leaf and tensor.requires_grad and not vars(tensor).get(_IS_RESHAPED):
        vars(tensor)[_IS_RESHAPED] = True
        tensor.register_post_accumulate_grad_hook(_fit_the_gradient)
    if (base := memory.base_of(tensor)) is None:
        if memory.holders(tensor) > _HOLDERS_IN_A_KERNEL:
            _prepare_the_views(tensor, shift=args[2] if len(args) > 2 else None)
        return in_place(tensor, *args)
    if not _is_swappable(tensor) or (tensor.is_leaf and tensor.requires_grad):
        in_place(tensor, *args)
        memory.forbid_stale_replay(tensor)
        return tensor
    # The functional op's result loses its history at the version bump, and may not reach all of the base.
    needs_more = functional.family == "as_strided" or identity.has_hooks(tensor)
    if needs_more and base.requires_grad and _can_start_from(base, tensor):
        in_place(tensor, *args)
        reshaped = _rebuilt(tensor, base, keeps_history=torch.is_grad_enabled())
    else:
        with torch.enable_grad():
            reshaped = functional(tensor, *args)
        in_place(tensor, *args)
    is_stale = memory.holders(tensor) > _HOLDERS_IN_A_KERNEL and not memory.replays_to_itself(tensor)
    identity.exchange(tensor, reshaped)
    if is_stale:
        memory.forbid_replay(reshaped)
    return tensor


def _is_swappable(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, ShimTensor) and identity.can_become(tensor)


def _is_alike(view: Tensor, base: Tensor) -> bool:
    return (view.dtype, view.is_conj(), view.is_neg()) == (base.dtype, base.is_conj(), base.is_neg())


def _from_base(view: Tensor, base: Tensor) -> Tensor:
    return base.as_strided(view.shape, view.stride(), view.storage_offset())


def _prepare_the_views(base: Tensor, shift: int | None) -> None:
    """Keep the gradients of a base's views right, before the base is reshaped in place.

    Autograd replays every view of a ShimTensor, so each is swapped for an `as_strided`, which ignores the base's shape.
    """
    if shift and base.requires_grad:
        raise RuntimeError(
            "On DirectML, autograd cannot follow an `as_strided_` that moves the start of a tensor with views. "
            "Use `as_strided`."
        )
    for view in live_views.of(base) if isinstance(base, ShimTensor) else ():
        _swap_for_a_rebuilt_view(view, base, keeps_history=False)


def adopt(tensors: list[Tensor]) -> None:
    """Turn view replay on for the views at an offset that were made without it, while autoshim was off."""

    @functools.cache
    def used_nodes() -> set[Any]:
        return autograd.used_nodes([*tensors, *map(memory.held, memory.live_tensors("cpu"))])

    with dispatch.no_torch_function(), memory.inference_mode(False):
        for view in tensors:
            base = memory.base_of(view)
            if base is None or not (records.is_native(base) and view.is_floating_point() and view.numel()):
                continue
            place, start = records.locate(view), records.locate(base)
            is_shifted = place.buffer == start.buffer and place.offset != start.offset
            if is_shifted and (again := memory.replayed(view)) is not None and not again.storage_offset():
                keeps_history = not memory.version_of(view)  # After a write, the history has the wrong place too.
                if keeps_history and view.grad_fn is not None and view.grad_fn in used_nodes():
                    memory.forbid_replay(view)  # A swap would take the view out of that graph.
                else:
                    _swap_for_a_rebuilt_view(view, base, keeps_history)


def _swap_for_a_rebuilt_view(view: Tensor, base: Tensor, keeps_history: bool) -> None:
    if _is_alike(view, base) and memory.allows_replay(view):
        old, retains_grad = view, view.retains_grad
        if _is_swappable(view) and view.requires_grad == base.requires_grad:
            identity.exchange(view, old := _rebuilt(view, base, keeps_history))
            if retains_grad:
                view.retain_grad()
        memory.forbid_replay(old)  # TorchScript and graphs may hold it.


def _with_autograd(wrapped: Kernel, tensor: Tensor | None, args: Any, kwargs: Any) -> Any:
    """Run a method such as `t_` on a normal tensor outside inference mode, which would skip `_reshape`."""
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        first = tensor if tensor is not None else args[0] if args else kwargs.get("input")
        if isinstance(first, Tensor) and first.device.type == native.DEVICE_TYPE and not first.is_inference():
            with memory.inference_mode(False), torch.no_grad():
                return wrapped(*args, **kwargs)
    return wrapped(*args, **kwargs)


def _fit_the_gradient(leaf: Tensor) -> None:
    """Broadcast a leaf's gradient to its new shape, as the CPU does if the leaf was reshaped after the forward."""
    if leaf.grad is not None and leaf.grad.shape != leaf.shape:
        leaf.grad = torch.empty_like(leaf).copy_(leaf.grad)
