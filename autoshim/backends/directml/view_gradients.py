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
from autoshim._torch import dispatch, identity, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, existing_views, native
from autoshim.dispatch import hooks
from autoshim.routing.installation import Installation
from autoshim.tensor import shim
from autoshim.tensor.shim import ShimTensor

# Autograd refuses a write to one of several views that an op returns, so `split` and `unbind` need no replay.
_WITH_AN_OFFSET = ("slice.Tensor", "select.int", "diagonal", "as_strided", "slice_inverse")
_RESHAPING_IN_PLACE = ("t_", "transpose_", "squeeze_", "squeeze_.dim", "squeeze_.dims", "unsqueeze_", "as_strided_")
_HOLDERS_IN_A_KERNEL = 2  # A kernel's argument is held by its Python object and by the dispatcher.
_IS_RESHAPED = "_is_reshaped"
_WHOLE = 0, 2**63 - 1  # The start and the end that PyTorch gives for `:`.


def install(installation: Installation) -> None:
    key = f"Autograd{installation.backend.key}"
    for op in map(ops.get, _WITH_AN_OFFSET):
        kernel: Kernel = _replayed(dispatch.kernel_at(op.overload, dispatch.AUTOGRAD), op.family)
        wrap = {"slice": _aliasing_if_whole, "as_strided": _replayed_only_inside}.get(op.family)
        installation.register_at(op.name, key, wrap(kernel) if wrap else kernel)
    for op in map(ops.get, _RESHAPING_IN_PLACE):
        kernel = functools.partial(_reshape, hooks.kernel_at(op, dispatch.AUTOGRAD), op.functional or op)
        installation.register_at(op.name, key, kernel)

    @functools.cache
    def patch_the_methods() -> None:
        for name in ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"):
            installation.patch(Tensor, name, _with_autograd)
        installation.patch(torch, "as_strided_", _with_autograd)
        installation.undo.enter_context(memory.scriptable(torch.as_strided_, "aten::as_strided_"))

    installation.before_inference_mode(patch_the_methods)


def _aliasing_if_whole(slice_: Kernel) -> Kernel:
    """Wrap `slice` so that a full `:` calls `alias` when grad mode is off, which skips a second hook."""

    def kernel(tensor: Tensor, *bounds: Any) -> Tensor:
        is_whole = bounds[1:] == _WHOLE and type(tensor) is Tensor and 0 <= bounds[0] < tensor.dim()
        if not is_whole or torch.is_grad_enabled() or dispatch.is_transformed():
            return slice_(tensor, *bounds)
        with dispatch.no_torch_function():
            return tensor[...]

    return kernel


def _replayed_only_inside(as_strided: Kernel) -> Kernel:
    """Wrap `as_strided` so that autograd raises in place of replaying one that reaches past the ends of a view.

    The replay would pass through that view, and so drop the gradients of the other elements.
    """

    def kernel(tensor: Tensor, size: list[int], stride: list[int], shift: int | None = None) -> Tensor:
        result, start = as_strided(tensor, size, stride, shift), shift or 0
        with dispatch.no_torch_function():
            is_recorded = memory.base_of(tensor) is not None and result.grad_fn is not None and result.numel()
            if is_recorded and not 0 <= start <= span(tensor.shape, native.strides(tensor)) - span(size, stride):
                memory.forbid_replay(result)
        return result

    return kernel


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
    if not _is_swappable(tensor):
        return in_place(tensor, *args)
    # After an unrecorded `as_strided_`, the CPU also passes on the gradients of elements from outside the old view.
    may_grow = functional.family == "as_strided" and not torch.is_grad_enabled()
    with torch.enable_grad():
        reshaped = functional(tensor, *args)
        if may_grow and base.requires_grad and _is_alike(tensor, base):
            reshaped = _from_base(reshaped, base)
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
    if not (isinstance(base, ShimTensor) and shim.may_have_views(base)):
        return
    with dispatch.no_torch_function():
        views = [each for each in existing_views.live_tensors() if memory.base_of(each) is base]
    for view in views:
        if _is_alike(view, base) and memory.allows_replay(view):
            memory.forbid_replay(view)  # For TorchScript, which keeps the old tensor.
            retains_grad = view.retains_grad
            if _is_swappable(view) and view.requires_grad == base.requires_grad:
                with torch.enable_grad():
                    identity.exchange(view, _from_base(view, base))
                if retains_grad:
                    view.retain_grad()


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
