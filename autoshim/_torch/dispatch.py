"""PyTorch's dispatcher: which kernels exist, how to reach one, and how to register another."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad

from autoshim._torch import door

Kernel = Callable[..., Any]
Overload = torch._ops.OpOverload
Schema = _C.FunctionSchema

IMPLICIT = "CompositeImplicitAutograd"
EXPLICIT = "CompositeExplicitAutograd"
STRUCTURED = "CompositeExplicitAutogradNonFunctional"
AUTOGRAD = "Autograd"
BACKEND_SELECT = "BackendSelect"

CAN_SAVE_KERNELS = hasattr(torch.library, "get_kernel")

below_autograd = _C._AutoDispatchBelowAutograd
is_autocast_on = _C._is_any_autocast_enabled
#: Whether FakeTensorMode is running an op's meta kernel.
is_in_a_meta_kernel = _C._meta_in_tls_dispatch_include
no_torch_function = _C.DisableTorchFunction
profiler_is_running = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
takes_numbers = _C._should_allow_numbers_as_tensors
private_device_type = _C._get_privateuse1_backend_name

COMPILER = "torch._dynamo"
DEVICE_MODULE_REGISTRAR = "_register_device_module"  # The function of `torch` that every out-of-tree backend calls.
BINDING = "_op"  # The attribute in which an object of `torch.ops` keeps the C++ function that it calls.
BACKWARD_ENTRY = "_engine_run_backward"  # The function of `torch.autograd` that runs a backward pass.

BELOW_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_ABOVE_KERNELS = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutocastPrivateUse1"):
    _ABOVE_KERNELS = _ABOVE_KERNELS.add(getattr(_C.DispatchKey, _name))

#: A context in which ops skip autograd, the tracking of views and autocast, as those that a kernel calls do.
as_in_a_kernel = functools.partial(_C._ExcludeDispatchKeyGuard, _ABOVE_KERNELS)
#: Like `as_in_a_kernel`, but ops skip the hooks on BackendSelect too. No factory function works in it.
no_backend_select = functools.partial(_C._ExcludeDispatchKeyGuard, _ABOVE_KERNELS.add(_C.DispatchKey.BackendSelect))


def op_names() -> list[str]:
    """Every overload's name, such as `aten::add.Tensor`, including those that have a kernel but no schema yet."""
    return _C._dispatch_get_all_op_names()


def names_with_kernel(key: str) -> frozenset[str]:
    """The overloads that have a kernel at this very key."""
    return frozenset(_C._dispatch_get_registrations_for_dispatch_key(key))


def has_kernel(name: str, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(name, key)


def schema(name: str) -> Schema | None:
    qualified, _, overload_name = name.partition(".")
    try:
        return _C._get_schema(qualified, overload_name)
    except RuntimeError:
        return None


def overload(name: str) -> Overload:
    namespace, _, rest = name.partition("::")
    packet, _, overload_name = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload_name or "default")


def tags(name: str) -> list[torch.Tag]:
    """An overload's tags, without the cost of making its `torch.ops` object."""
    qualified, _, overload_name = name.partition(".")
    return _C._get_operation_overload(qualified, overload_name)[2]


def written_arguments(op_schema: Schema) -> frozenset[str]:
    """The arguments that an op may write, including those that its schema hides (batch norm's statistics)."""
    info = _C._SchemaInfo(op_schema)
    return frozenset(argument.name for argument in op_schema.arguments if info.is_mutable(argument.name))


def key_named(name: str) -> Any:
    return _C._parse_dispatch_key(name)


def keyset_of(key: str) -> Any:
    return _C.DispatchKeySet(key_named(key))


def kernel_at(op: Overload, key: str) -> Kernel:
    """Return a function that calls the op's kernel at `key`. Torch may segfault if there is no kernel there."""
    kernel = functools.partial(op._op_dk, key_named(key))
    return kernel if key in (IMPLICIT, EXPLICIT, STRUCTURED, AUTOGRAD) else door.launch(kernel, op.name())


def saved_kernel(name: str, key: str) -> Kernel:
    """The kernel that serves `key` now, which stays reachable after a hook takes its place."""
    at = key_named(key)
    return door.launch(functools.partial(torch.library.get_kernel(name, at).call_boxed, _C.DispatchKeySet(at)), name)


def backend_kernel(op: Overload, key: str) -> Kernel:
    """Return a function that calls the op at `key`, bypassing autograd, modes, `__torch_function__` and hooks."""
    return door.launch(functools.partial(redispatcher(op), keyset_of(key)), op.name())


def keys_of(tensors: list[torch.Tensor]) -> Any:
    """The key set with which a call on these tensors leaves BackendSelect, or None if there are none."""
    keysets = [_C._dispatch_keys(tensor) & BELOW_BACKEND_SELECT for tensor in tensors]
    return functools.reduce(operator.or_, keysets) if keysets else None


def redispatcher(op: Overload) -> Kernel:
    """Return a function that redispatches the op. Its first argument is the dispatch key set."""
    return op._handle.redispatch_boxed


def is_above_autograd() -> bool:
    """Whether autograd's dispatch keys are enabled. They are excluded inside a kernel that runs below autograd."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)


def is_transformed() -> bool:
    """Whether a dispatch mode, `torch.func` or forward-mode autograd expects to see the ops beneath a composite."""
    is_forward_mode = forward_ad._current_level >= 0
    # While recording, the mode is the recorder's own, and does not count.
    has_mode = _C._len_torch_dispatch_stack() > 0 and door.this_thread.recorder is None
    return is_forward_mode or has_mode or _C._are_functorch_transforms_active()


@contextlib.contextmanager
def no_autocast_cache() -> Iterator[None]:
    """A block in which autocast casts each weight again."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The autocast dtype of a device type, or None if autocast is off there."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def hide_from_compiler(compiler: Any, package: str = "autoshim") -> None:
    """Stop `torch.compile` from tracing a hook that an uncompiled part of the program calls."""
    compiler.trace_rules.add(package)


@contextlib.contextmanager
def library(namespace: str) -> Iterator[torch.library.Library]:
    """A library whose kernels are removed on exit."""
    kernels = torch.library.Library(namespace, "IMPL")
    try:
        yield kernels
    finally:
        kernels._destroy()


def register(kernels: torch.library.Library, name: str, kernel: Kernel, key: str) -> None:
    """Register a kernel.

    If this torch can save kernels, it may override another Python kernel, as MPS has for some ops.
    """
    options = {"allow_override": True} if CAN_SAVE_KERNELS else {}
    kernels.impl(name, kernel, key, with_keyset=key == BACKEND_SELECT, **options)


@contextlib.contextmanager
def overriding_quietly() -> Iterator[None]:
    """Silence the warning that a kernel replaces another, which is the point of a hook."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        yield
