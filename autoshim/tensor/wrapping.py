"""`autoshim.wrap`: making the program's own tensors and modules ShimTensors."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autoshim import ops
from autoshim._torch import dispatch, identity, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.errors import AutoshimError
from autoshim.ops import Op
from autoshim.routing.installation import Installation
from autoshim.tensor import shim
from autoshim.tensor.shim import Content, Dispatcher, ShimTensor


def wrap_tensor(tensor: Tensor, dispatcher: Dispatcher) -> Tensor:
    """Return a ShimTensor alias that passes gradients to `tensor`. A Parameter is converted in place instead."""
    if isinstance(tensor, nn.Parameter):
        return _wrap_in_place(tensor, dispatcher)
    result = _wrap_input(tensor, dispatcher)
    if result is not tensor and tensor.is_leaf and result.requires_grad:
        result.retain_grad()
    return result


def wrap_module(module: nn.Module, dispatcher: Dispatcher) -> nn.Module:
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        _wrap_in_place(tensor, dispatcher)
    for part in module.modules():  # Methods such as `generate` and `decode` call the parts directly.
        if not isinstance(part, torch.jit.ScriptModule) and not isinstance(part.forward, _Forward):
            part.forward = _Forward(part.forward, dispatcher)
    return module


_guards: dict[str, torch.library.Library] = {}  # By dispatch key. No undo ends `wrap()`, so they are never removed.


def guard_autograd_kernels(installation: Installation) -> None:
    """Keep ShimTensors from the kernels at a backend's autograd key, which would read a wrapper as their own memory.

    Those run before `__torch_dispatch__`, so this takes a hook. Plain tensors still get the backend's kernels.
    """
    backend = installation.backend
    key = f"Autograd{backend.key}"
    if not (backend.above_autograd and dispatch.CAN_SAVE_KERNELS) or key in _guards:
        return

    def guard(op: Op) -> Kernel:
        own = dispatch.saved_kernel(op.name, key)
        ours = installation.kernel(op, lambda call: own)
        return lambda *args: (ours if shim.shims_in(args, {}) else own)(*args)

    _guards[key] = torch.library.Library("aten", "IMPL")
    with dispatch.overriding_quietly():
        for op in map(ops.get, backend.above_autograd):
            dispatch.register(_guards[key], op.name, guard(op), key)


def require_guards(installation: Installation, tensor: Tensor) -> None:
    """Refuse a wrapped tensor on a backend that needs `guard_autograd_kernels`, if this torch is too old for that."""
    backend = installation.backend
    if backend.above_autograd and not dispatch.CAN_SAVE_KERNELS and is_wrapped(tensor):
        raise AutoshimError(f"On {backend} with torch {torch.__version__}, `wrap()` needs `autoshim.enable()`.")


def is_wrapped(tensor: Tensor) -> bool:
    return isinstance(tensor, ShimTensor) and shim.content(tensor).wrapped


def alias(tensor: Tensor, dispatcher: Dispatcher, wrapped: bool) -> Tensor:
    """A detached alias of `tensor`: a wrapped ShimTensor, or with `wrapped=False` what it would be without `wrap()`."""
    with dispatch.no_torch_function():
        values = tensor.detach()
        inside = shim.content(values) if isinstance(values, ShimTensor) else Content(values, dispatcher)
        if not wrapped and inside.storage is None and not inside.is_neg:
            return inside.inner
        return shim.make(inside._replace(wrapped=wrapped), tensor.dtype, tensor.device)


def _wrap_input(tensor: Tensor, dispatcher: Dispatcher) -> Tensor:
    return tensor if is_wrapped(tensor) else _Crossing.apply(tensor, dispatcher, True)


def _wrap_in_place(tensor: Tensor, dispatcher: Dispatcher) -> Tensor:
    """Make a tensor a wrapped ShimTensor in place, since tied weights and existing optimizers rely on its identity."""
    if isinstance(tensor, ShimTensor):
        tensor.data = alias(tensor, dispatcher, wrapped=True)
    elif not nn.parameter.is_lazy(tensor):
        identity.become(tensor, alias(tensor, dispatcher, wrapped=True), tensor.grad)
    return tensor


class _Crossing(torch.autograd.Function):
    """An identity function that wraps or unwraps a tensor, and does the opposite to its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dispatcher: Dispatcher, wrapped: bool) -> Tensor:
        ctx.dispatcher, ctx.wrapped = dispatcher, wrapped
        return alias(tensor, dispatcher, wrapped)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Crossing.apply(gradient, ctx.dispatcher, not ctx.wrapped), None, None


class _Forward:
    """A module's `forward` with the policy in force, also for the tensors that it makes from nothing, such as masks."""

    def __init__(self, forward: Callable[..., Any], dispatcher: Dispatcher) -> None:
        functools.update_wrapper(self, forward, updated=())  # Libraries read its signature.
        self._forward, self._dispatcher = forward, dispatcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(self._wrapped, args))
        kwargs = {name: self._wrapped(value) for name, value in kwargs.items()}
        tensors = (tensor for tensor in subclass.nested_tensors((args, kwargs)) if not tensor.is_cpu)
        first = next(tensors, None)
        with contextlib.nullcontext() if first is None else self._dispatcher.scope(first):
            return self._forward(*args, **kwargs)

    def _wrapped(self, value: Any) -> Any:
        # Lengths and the like stay on the CPU, where PyTorch reads their memory directly.
        if all(tensor.is_cpu or is_wrapped(tensor) for tensor in subclass.nested_tensors(value)):
            # The caller's own object is passed on, since a module may fill a list or a dict that it is given.
            return value
        return subclass.map_nested_tensors(lambda x: x if x.is_cpu else _wrap_input(x, self._dispatcher), value)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Forward:
        return _Forward(copy.deepcopy(self._forward, memo), self._dispatcher)

    def __reduce__(self) -> Any:
        """A saved module must load without autoshim, so this is saved as the function inside."""
        return operator.getitem, ((self._forward,), 0)
