"""The private parts of `make_fx`, which knows a tensor by its Python object and takes any other for a constant."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, memory, subclass

MODULE = "torch.fx.experimental.proxy_tensor"
CALL = "proxy_call"  #: The function of that module which records an op and runs it.
_HANDLED = "HANDLED_TYPES"


def trace_as_tensor(module: Any, kind: type[Tensor], replace: Callable[[Any, str, Any], None]) -> None:
    """Have `make_fx` record the ops on a subclass's constants. By default it records what the subclass calls."""

    class Handled(tuple[type, ...]):
        def __contains__(self, other: Any) -> bool:
            return issubclass(other, kind) or super().__contains__(other)

    if hasattr(module, _HANDLED):
        replace(module, _HANDLED, Handled(getattr(module, _HANDLED)))


def trace_shallow_copies(
    place_of: Callable[[Tensor], Hashable],
    live_tensors: Callable[[], Iterable[Tensor]],
    patch: Callable[[Any, str, Any], None],
    module: Any,
) -> None:
    """Have `make_fx` record a `detach` for each shallow copy, for a backend that hides those from dispatch modes.

    `detach`, `.data` and autograd's saved results make them. `place_of` is equal for a tensor and its shallow copies,
    and None for another backend's tensor.
    """
    # By tracer. The tensors are held until the trace ends, so that no place or `id` is reused.
    traced: dict[Any, dict[Hashable, tuple[Any, Tensor]]] = {}
    constants: dict[Any, dict[int, Tensor]] = {}

    def trace(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
        tracer = kwargs["tracer"] if "tracer" in kwargs else args[1]
        traced[tracer] = {}
        try:
            return wrapped(*args, **kwargs)
        finally:
            traced.pop(tracer, None)
            constants.pop(tracer, None)

    def set_slot(wrapped: Any, _: None, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        value, tracer, slot = args
        with subclass.no_torch_dispatch(), dispatch.no_torch_function():
            if tracer in traced and isinstance(value, Tensor) and (place := place_of(value)):
                if tracer not in constants:
                    constants[tracer] = {id(each): each for each in live_tensors()}
                traced[tracer][place] = slot.proxy, memory.shallow_copy(value)

    def get_slot(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
        value, tracer = args[:2]
        if traced.get(tracer) and isinstance(value, Tensor) and value not in tracer.tensor_tracker:
            with dispatch.no_torch_function():
                source = id(value) not in constants[tracer] and traced[tracer].get(place_of(value))
            if source:
                proxy = tracer.create_proxy("call_function", torch.ops.aten.detach.default, source[:1], {})
                proxy.node.meta.update(source[0].node.meta)
                module.track_tensor(value, proxy, constant=None, tracer=tracer)
        return wrapped(*args, **kwargs)

    patch(module, "dispatch_trace", trace)
    patch(module, "set_proxy_slot", set_slot)
    patch(module, "get_proxy_slot", get_slot)
