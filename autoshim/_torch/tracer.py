"""The graphs of TorchScript, and the one that `torch.jit.trace` is recording."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C, Tensor, jit
from torch.utils._pytree import tree_map_only

from autoshim._torch import dispatch, subclass

is_tracing = _C._is_tracing

#: Stops a traced module from keeping its example inputs, which would be saved with it.
WITHOUT_EXAMPLE_INPUTS = {"_store_inputs": False}


class _Constant(Tensor):
    """Wraps a tensor that has no storage, since TorchScript makes constants only of those that have one."""

    inner: Tensor  # type: ignore[assignment]

    __torch_function__ = _C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, from_constant, (args, kwargs or {}))
        return func(*args, **kwargs)


def as_constant(tensor: Tensor) -> Tensor:
    """The tensor in a form that a graph can hold."""
    if _C._has_storage(tensor):
        return tensor
    constant = subclass.wrapper(_Constant, tensor, tensor.dtype, tensor.device, conj=False, neg=False)
    constant.inner = tensor
    return constant


def from_constant(value: Any) -> Any:
    """Undo `as_constant`. Any other value is returned unchanged."""
    return value.inner if isinstance(value, _Constant) else value


def make_known(tensors: list[Tensor]) -> None:
    """Record tensors as constants of the running trace, unless the trace has values for them already."""
    # Index the list rather than bind a variable. The tracer would name the value after the variable, and `check_trace`
    # compares names.
    for i in range(len(tensors)):
        try:
            _C._get_value_trace(tensors[i])  # type: ignore[attr-defined]
        except RuntimeError:
            # A tensor that requires grad is left for the tracer to refuse, as on any device.
            if not tensors[i].requires_grad:
                with paused():
                    constants = [as_constant(tensors[i])]
                _C._set_value_trace(tensors[i], _C._get_value_trace(constants[0]))  # type: ignore[attr-defined]


def traced_as(recorded: Callable[[Tensor], Tensor], run: Callable[[], Tensor], tensor: Tensor) -> Tensor:
    """Return the result of `run`, and let the running trace record `recorded(tensor)` in its place."""
    with paused():
        result = run()
        blank = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
        blank = blank.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    _C._set_value_trace(blank, _C._get_value_trace(tensor))  # type: ignore[attr-defined]
    _C._set_value_trace(result, _C._get_value_trace(recorded(blank)))  # type: ignore[attr-defined]
    return result


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A block whose ops the running trace does not record, and in which sizes are plain numbers."""
    state, excluded = _C._get_tracing_state(), _C._dispatch_tls_local_exclude_set()
    # PyTorch refuses to set the state while the tracer's key is excluded.
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded.remove(dispatch.key_named("Tracer"))):
        _C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            _C._set_tracing_state(state)  # type: ignore[attr-defined]


def graphs_of(script: Any) -> list[Any]:
    """The graph of a script function, or of each method of a script module and its submodules."""
    if not isinstance(script, jit.ScriptModule):
        return [script.graph]
    compiled: list[Any] = [part._c for part in script.modules()]
    return [part._get_method(name).graph for part in compiled for name in part._method_names()]
