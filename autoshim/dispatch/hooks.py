"""Registering Python kernels for one backend's ops, where autograd, every thread and C++ callers all pass."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.dispatch.kernel_table import KernelTable
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call, tensors_in

log = logging.getLogger("autoshim")

#: Gives the kernel that a hook has taken the place of, in the form that is quickest for calls like this one.
Original = Callable[[Call], Kernel]


class Hooks:
    """The kernels that autoshim has registered for a backend. They are removed when `undo` closes."""

    def __init__(self, backend: Backend, undo: ExitStack) -> None:
        self._backend = backend
        self._original_kernels = backend.original_kernels()
        self._undo = undo
        self._libraries: dict[str, torch.library.Library] = {}

    def register(self, name: str, kernel: Kernel, key: str) -> None:
        """Make `kernel` serve an overload at a dispatch key."""
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = self._undo.enter_context(dispatch.library(namespace))
        dispatch.register(self._libraries[namespace], name, kernel, key)

    def wrap(self, op: Op, table: KernelTable, make: Callable[[Original], Kernel], needs_original: bool) -> None:
        """Register the hook that `make` returns.

        It goes on the backend's own key, which other devices never pass, if the kernel there is not needed or stays
        within reach. Otherwise it goes on BackendSelect, above that kernel.
        """
        key, composite = table.key, table.composite(op)
        keys = [key, f"Autograd{key}"] if table.is_above_autograd(op) else [key]
        originals: dict[str, Original] = {}
        if op.name in self._backend.reserved:
            pass
        elif not needs_original:
            originals = dict.fromkeys(keys, _hidden)
        elif dispatch.CAN_SAVE_KERNELS:
            originals = {at: functools.partial(boxed, dispatch.saved_kernel(op.name, at)) for at in keys}
        elif op.name in self._original_kernels:
            originals = {key: lambda call: self._original_kernels[op.name]}
        elif composite and (op not in table.own or table.selects_backend(op)):
            originals = dict.fromkeys(keys, lambda call: kernel_at(op, composite))
        # With several `out=` tensors, the kernel of a backend that is not served may not survive a call from Python.
        elif table.selects_backend(op) or (len(op.outs) > 1 and key != "PrivateUse1"):
            return log.debug("%s cannot be hooked on this torch", op)
        for at, original in originals.items():
            self.register(op.name, make(original), at)
        if not originals:
            hook = _only_for(key, op, make(functools.partial(backend_kernel, key)))
            self.register(op.name, hook, dispatch.BACKEND_SELECT)


def backend_kernel(key: str, call: Call) -> Kernel:
    """What serves a backend's key, for calls like this one."""
    op = call.op
    keyset = dispatch.keys_of(tensors_in(call.arguments.values()))
    if keyset is not None and (next_key := keyset.highestPriorityTypeId().name) != key and next_key != "CPU":
        return _passing_on(op, keyset, next_key)  # Another operand is sparse or on `meta`, which comes first.
    if op.takes_numbers and call.has_numbers_for_tensors and dispatch.has_kernel(op.name, key):
        return kernel_at(op, key)
    return boxed(dispatch.backend_kernel(op.overload, key), call)


def for_fake_tensors(call: Call, table: KernelTable, original: Original) -> Kernel:
    """What PyTorch would run on the tensors that Dynamo traces with. They pass the hooks above the backend's key."""
    if any(tensor.device.type == "meta" for tensor in call.inputs):  # A fake tensor says so while its meta kernel runs.
        return _passing_on(call.op, dispatch.keyset_of("Meta"), "Meta")
    return call.op.overload.decompose if table.composite(call.op) == dispatch.IMPLICIT else original(call)


def boxed(kernel: Kernel, call: Call) -> Kernel:
    """A hook is given a Python number where C++ had wrapped one in a tensor. This kernel wants the tensor."""
    op = call.op
    return (lambda *args, **kwargs: kernel(*op.box_numbers(args), **kwargs)) if call.has_numbers_for_tensors else kernel


@functools.cache
def kernel_at(op: Op, key: str) -> Kernel:
    """What is registered at a key, called without `__torch_function__`, which would dispatch the op again."""
    kernel, no_torch_function = dispatch.kernel_at(op.overload, key), dispatch.no_torch_function
    takes_numbers = op.takes_numbers

    def call(*args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            return kernel(*(args if takes_numbers else op.box_numbers(args)), **kwargs)

    return call


def _hidden(call: Call) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        raise Unservable("it needs the backend's own kernel, which is missing or hidden by a rule without conditions")

    return kernel


def _only_for(key: str, op: Op, ours: Kernel) -> Kernel:
    """A kernel for BackendSelect, which the tensors of every device pass. All but the backend's go straight on."""
    backend_key, below_backend_select = dispatch.key_named(key), dispatch.BELOW_BACKEND_SELECT
    kernels: dict[int, Kernel] = {}

    def hook(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keyset.has(backend_key):
            return ours(*args, **kwargs)
        keyset = keyset & below_backend_select
        next_key = keyset.highestPriorityTypeId()
        kernel = kernels.get(next_key.value)  # The enum itself is slow to hash and compare.
        if kernel is None:
            kernel = kernels[next_key.value] = _passing_on(op, keyset, next_key.name)
        return kernel(*args, **kwargs)

    return hook


def _passing_on(op: Op, keyset: Any, key: str) -> Kernel:
    """Another device's kernel, as if C++ had called it.

    A kernel may assign a new tensor to its caller's variable in place of writing to the old one, as the CPU's float16
    `mean.out` does. A hook stands between the two, and so has to hand that tensor on.
    """
    if op.takes_numbers and dispatch.has_kernel(op.name, key):
        kernel = kernel_at(op, key)
    else:
        redispatch = functools.partial(dispatch.redispatcher(op.overload), keyset)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            return redispatch(*op.box_numbers(args), **kwargs)

    def handing_on(*args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        for name, value in zip(op.returned, result if len(op.returned) > 1 else (result,), strict=True):
            given = kwargs[name] if name in kwargs else args[op.positional.index(name)] if name else value
            if given is not value and isinstance(given, Tensor):
                subclass.copy_metadata(given, value)
        return result

    return handing_on if op.written and any(op.returned) else kernel
