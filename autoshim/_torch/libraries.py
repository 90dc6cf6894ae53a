"""The ops that other libraries define through `torch.library` or in C++, and the kernels that they register."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import _C

from autoshim._torch import dispatch
from autoshim._torch.lookup import private

#: The method that runs at the first use of `torch.ops.namespace.op`, as (owner, attribute name).
LOOKUP = (private("torch._ops:_OpNamespace"), "__getattr__")
#: An autograd key that no served device uses, so its kernel is always PyTorch's autograd fallback.
FALLBACK_AUTOGRAD = "AutogradOther"


def is_from_a_library(name: str) -> bool:
    """Whether an op, or a namespace, is neither ATen's nor a collective, which the `distributed` patch serves."""
    namespace = name.partition("::")[0]
    return namespace not in ("aten", "prim", "prims") and "c10d" not in namespace


def overloads_of(packet: Any) -> list[str]:
    """The names of the overloads behind `torch.ops.namespace.op`."""
    return [f"{packet._qualified_op_name}.{overload}".removesuffix(".default") for overload in packet.overloads()]


def looked_up() -> Iterator[str]:
    """The libraries' overloads that Python has asked `torch.ops` for so far."""
    for namespace in filter(is_from_a_library, list(torch.ops)):
        for packet in list(vars(getattr(torch.ops, namespace)).values()):
            if isinstance(packet, torch._ops.OpOverloadPacket):
                yield from overloads_of(packet)


def dispatched_schema(name: str) -> dispatch.Schema | None:
    """An op's schema, or None if the op is not defined or is known only to TorchScript."""
    return dispatch.schema(name) if _C._dispatch_has_kernel(name) else None


def registered_name(library: torch.library.Library, op_name: Any, *_: Any, **__: Any) -> str:
    """The overload that a call of `Library.impl` is for."""
    name = op_name.name() if isinstance(op_name, dispatch.Overload) else str(op_name)
    return f"{library.ns}::{name.rpartition('::')[2]}"


def has_python_kernel(name: str, key: str) -> bool:
    return f"{name.replace('::', '/')}/{key}" in torch.library._impls


def runs_on_the_cpu(name: str) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")


def key_for_any_tensor(name: str, backend_key: str) -> str | None:
    """The dispatch key of a library op's Python or composite kernel for a backend, or None.

    Such a kernel only calls other ops, so it accepts a tensor subclass.
    """
    if not is_from_a_library(name):
        return None
    if dispatch.has_kernel(name, backend_key):
        return backend_key if has_python_kernel(name, backend_key) else None
    return dispatch.EXPLICIT if dispatch.has_kernel(name, dispatch.EXPLICIT) else None


def autograd_then_backend(overload: dispatch.Overload, backend_key: str) -> dispatch.Kernel:
    """The autograd fallback, followed directly by the backend's kernel, with no `__torch_dispatch__` between them."""
    keys = _C.DispatchKeySet(dispatch.key_named(FALLBACK_AUTOGRAD)).add(dispatch.key_named(backend_key))
    return lambda *args, **kwargs: dispatch.redispatcher(overload)(keys, *args, **kwargs)
