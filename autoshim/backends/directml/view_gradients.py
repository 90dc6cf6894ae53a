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
from autoshim.backends.directml import aliasing, native
from autoshim.dispatch import hooks
from autoshim.routing.installation import Installation
from autoshim.tensor.shim import ShimTensor

# Autograd refuses a write to one of several views that an op returns, so `split` and `unbind` need no replay.
_WITH_AN_OFFSET = ("slice.Tensor", "select.int", "diagonal", "as_strided", "slice_inverse")
_RESHAPING_IN_PLACE = ("t_", "transpose_", "squeeze_", "squeeze_.dim", "squeeze_.dims", "unsqueeze_", "as_strided_")
_SWAPPABLE = Tensor, ShimTensor
_IS_RESHAPED = "_is_reshaped"
_WHOLE = 0, 2**63 - 1  # The start and the end that PyTorch gives for `:`.


def install(installation: Installation) -> None:
    key = f"Autograd{installation.backend.key}"
    for op in map(ops.get, _WITH_AN_OFFSET):
        kernel: Kernel = _replayed(dispatch.kernel_at(op.overload, dispatch.AUTOGRAD), op.family)
        installation.register_at(op.name, key, _aliasing_if_whole(kernel) if op.family == "slice" else kernel)
    for op in map(ops.get, _RESHAPING_IN_PLACE):
        kernel = functools.partial(_reshape, hooks.kernel_at(op, dispatch.AUTOGRAD), op.functional or op)
        installation.register_at(op.name, key, kernel)
    for name in ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze"):
        installation.patch(Tensor, f"{name}_", functools.partial(_reshape_a_base, name))


def _aliasing_if_whole(slice_: Kernel) -> Kernel:
    """Wrap `slice` so that a full `:` calls `alias` when grad mode is off, which skips a second hook."""
    alias = dispatch.kernel_at(ops.get("alias").overload, dispatch.AUTOGRAD)

    def kernel(tensor: Tensor, *bounds: Any) -> Tensor:
        is_whole = type(tensor) is Tensor and bounds[1:] == _WHOLE and -tensor.dim() <= bounds[0] < tensor.dim()
        if not is_whole or torch.is_grad_enabled() or dispatch.is_transformed():
            return slice_(tensor, *bounds)
        with dispatch.no_torch_function():
            return alias(tensor)

    return kernel


def _replayed(differentiable: Kernel, family: str) -> Kernel:
    def kernel(*args: Any) -> Tensor:
        # Only the program's own calls get here: `t` and `expand` call `as_strided` beneath autograd.
        if family == "as_strided":
            aliasing.before_a_window()
        with dispatch.no_torch_function():
            if not torch.is_grad_enabled() or memory.replays_views():
                return differentiable(*args)
            memory.set_replays_views(True)
            try:
                return differentiable(*args)
            finally:
                memory.set_replays_views(False)

    return kernel


def _reshape(in_place: Kernel, functional: Kernel, tensor: Tensor, *args: Any) -> Tensor:
    """Run an in-place view op such as `t_`.

    View replay would restore a view's original shape, so the tensor is swapped for the result of the functional op.
    """
    if tensor.is_leaf and tensor.requires_grad and not vars(tensor).get(_IS_RESHAPED):
        vars(tensor)[_IS_RESHAPED] = True
        tensor.register_post_accumulate_grad_hook(_fit_the_gradient)
    if memory.base_of(tensor) is None or type(tensor) not in _SWAPPABLE or not identity.can_become(tensor):
        return in_place(tensor, *args)
    with torch.enable_grad():
        reshaped = functional(tensor, *args)
    in_place(tensor, *args)
    identity.exchange(tensor, reshaped)
    return tensor


def _reshape_a_base(name: str, wrapped: Kernel, tensor: Tensor | None, args: Any, kwargs: Any) -> Any:
    """Run a method such as `t_`, without breaking the gradients of the tensor's views.

    Autograd rebuilds a view by repeating its op on the base, so the base must keep its shape. The Python object becomes
    a reshaped view of that base instead. A kernel cannot do this, since a caller in C++ would still hold the base.
    """
    base, rest = (args[0], args[1:]) if tensor is None else (tensor, args)
    if torch.compiler.is_compiling() or not _may_have_replayed_views(base):
        return wrapped(*args, **kwargs)
    reshaped = getattr(base, name)(*rest, **kwargs)
    if base.retains_grad:
        reshaped.retain_grad()
    identity.exchange(base, reshaped)
    torch.autograd.graph.increment_version(base)
    return base


def _may_have_replayed_views(tensor: Tensor) -> bool:
    if type(tensor) not in _SWAPPABLE or not torch.is_grad_enabled() or dispatch.is_transformed():
        return False
    is_base = not tensor.is_leaf and tensor.device.type == native.DEVICE_TYPE and memory.base_of(tensor) is None
    return is_base and identity.is_held_in_cpp(tensor) and identity.can_become(tensor)


def _fit_the_gradient(leaf: Tensor) -> None:
    """Broadcast a leaf's gradient to its new shape, as the CPU does if the leaf was reshaped after the forward."""
    if leaf.grad is not None and leaf.grad.shape != leaf.shape:
        leaf.grad = torch.empty_like(leaf).copy_(leaf.grad)
