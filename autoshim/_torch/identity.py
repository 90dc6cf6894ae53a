"""Changing a tensor's device or class while it stays the same Python object, where `tensor.data = new` cannot.

`torch.utils.swap_tensors` comes close, but refuses a tensor that a graph, a view or a weak reference holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autoshim._torch import memory
from autoshim._torch.lookup import private

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_STATE = "_shim"  # The attribute in which a ShimTensor keeps its state.

#: Swaps the `TensorImpl`s of two tensors, leaving their Python objects in place.
swap = private("torch._C:_swap_tensor_impl")


def become(tensor: Tensor, data: Tensor, gradient: Tensor | None = None) -> None:
    """Make a leaf share `data`'s memory, device and dtype. It keeps its attributes, hooks and `requires_grad`."""
    displaced = data.data.requires_grad_(tensor.requires_grad)
    with torch._C.DisableTorchFunction():
        hooks = {name: getattr(tensor, name) for name in _HOOKS}
        exchange(tensor, displaced)
        for name, table in hooks.items():
            # Register the hooks again. They stayed with the Python object, but autograd has them on the old
            # `TensorImpl`.
            if table is not None:
                setattr(tensor, name, table)
        tensor.grad = gradient
        if displaced.requires_grad and memory.holders(displaced) > 1:  # A view or a graph still holds it.
            displaced.grad = None
            displaced.register_post_accumulate_grad_hook(lambda old: _pass_gradient_on(old, tensor))


def exchange(tensor: Tensor, other: Tensor) -> None:
    """`swap` for tensors that may be ShimTensors."""
    swap(tensor, other)
    if _STATE in vars(tensor) or _STATE in vars(other):
        _swap_classes(tensor, other)


def can_become(tensor: Tensor) -> bool:
    """Whether `become` can change the tensor. It cannot while C++ holds a weak reference, as the profiler does."""
    try:
        swap(tensor, tensor)
    except RuntimeError:
        return False
    return True


def has_hooks(tensor: Tensor) -> bool:
    return any(getattr(tensor, name) for name in _HOOKS)


def hand_over(old: Tensor, new: Tensor) -> None:
    """Give a leaf's attributes and hooks to the leaf that replaces it."""
    vars(new).update(attributes(old))
    for name in _HOOKS:
        if (table := getattr(old, name)) is not None:
            setattr(new, name, table.copy())


@contextlib.contextmanager
def passing_for_parameters(tensors: Iterable[Tensor | None]) -> Iterator[None]:
    """Make a loaded TorchScript module's plain tensors pass for Parameters, since `Module.to` replaces only those."""
    plain = [tensor for tensor in tensors if tensor is not None and not isinstance(tensor, nn.Parameter)]
    for tensor in plain:
        vars(tensor)["_is_param"] = True
    try:
        yield
    finally:
        for tensor in plain:
            vars(tensor).pop("_is_param", None)


def attributes(tensor: Tensor) -> dict[str, Any]:
    """The Python attributes that the program has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in (_STATE, "_is_param")}


def _swap_classes(tensor: Tensor, other: Tensor) -> None:
    """Swap the class and ShimTensor state of two tensors. `tensor` keeps any subclass that the program gave it."""
    is_parameter = isinstance(tensor, nn.Parameter)
    states = vars(other).pop(_STATE, None), vars(tensor).pop(_STATE, None)
    own = getattr(type(tensor), "_plain_class", type(tensor))
    new: Any = type(other)
    tensor.__class__, other.__class__ = new._mixed_with(own) if states[0] is not None else own, type(tensor)
    for each, state in zip((tensor, other), states, strict=True):
        if state is not None:
            vars(each)[_STATE] = state
    if is_parameter and type(tensor) is Tensor:
        tensor.__class__ = nn.Parameter
        vars(tensor).pop("_is_param", None)
    elif is_parameter:
        vars(tensor)["_is_param"] = True


def _pass_gradient_on(old: Tensor, tensor: Tensor) -> None:
    """Forward the old tensor's gradient to the new one, for graphs that were built before the swap."""
    assert old.grad is not None
    gradient, old.grad = old.grad.to(tensor), None
    tensor.grad = gradient if tensor.grad is None else tensor.grad + gradient
