"""Registering Python kernels with the dispatcher, so that they see the calls of autograd, every thread and C++."""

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

#: Takes a call, and returns the kernel that the hook replaced, in the fastest form for such calls.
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

        The hook goes on the backend's own key, where other devices never see it, if the replaced kernel is not needed
        or can still be called. Otherwise it goes on BackendSelect, above that kernel.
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
        # Do not hook a factory, nor an in-tree backend's op with several `out=` tensors, which may crash if Python
        # calls it.
        elif table.selects_backend(op) or (len(op.outs) > 1 and key != "PrivateUse1"):
            return log.debug("%s cannot be hooked on this torch", op)
        for at, original in originals.items():
            self.register(op.name, make(original), at)
        if not originals:
            hook = _only_for(key, op, make(functools.partial(backend_kernel, key)))
            self.register(op.name, hook, dispatch.BACKEND_SELECT)


def backend_kernel(key: str, call: Call) -> Kernel:
    """The kernel at a backend's key, in a form that takes the arguments of calls like this one."""
    op = call.op
    keyset = dispatch.keys_of(tensors_in(call.arguments.values()))
    if keyset is not None and (next_key := keyset.highestPriorityTypeId().name) != key and next_key != "CPU":
        return _passing_on(op, keyset, next_key)  # A sparse or meta operand has a dispatch key of higher priority.
    if op.takes_numbers and call.has_numbers_for_tensors and dispatch.has_kernel(op.name, key):
        return kernel_at(op, key)
    return boxed(dispatch.backend_kernel(op.overload, key), call)


def for_fake_tensors(call: Call, table: KernelTable, original: Original) -> Kernel:
    """The kernel that PyTorch would run for fake tensors, which reach the hooks above the backend's key."""
    # A fake tensor reports the meta device while its meta kernel runs.
    if any(tensor.device.type == "meta" for tensor in call.inputs):
        return _passing_on(call.op, dispatch.keyset_of("Meta"), "Meta")
    return call.op.overload.decompose if table.composite(call.op) == dispatch.IMPLICIT else original(call)


def boxed(kernel: Kernel, call: Call) -> Kernel:
    """Wrap a kernel so that Python numbers in Tensor arguments become tensors. A hook receives them unwrapped."""
    op = call.op
    return (lambda *args, **kwargs: kernel(*op.box_numbers(args), **kwargs)) if call.has_numbers_for_tensors else kernel


@functools.cache
def kernel_at(op: Op, key: str) -> Kernel:
    """The op's kernel at a key, called with `__torch_function__` off, since that would dispatch the op again."""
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
    """A BackendSelect kernel that calls `ours` for the backend's tensors, and redispatches for any other device.

    A fake tensor has the backend's key too, but goes to its meta kernel.
    """
    backend_key, below_backend_select = dispatch.key_named(key), dispatch.BELOW_BACKEND_SELECT
    is_in_a_meta_kernel = dispatch.is_in_a_meta_kernel
    kernels: dict[int, Kernel] = {}

    def hook(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keyset.has(backend_key) and not is_in_a_meta_kernel():
            return ours(*args, **kwargs)
        keyset = keyset & below_backend_select
        next_key = keyset.highestPriorityTypeId()
        kernel = kernels.get(next_key.value)  # The enum itself is slow to hash and compare.
        if kernel is None:
            kernel = kernels[next_key.value] = _passing_on(op, keyset, next_key.name)
        return kernel(*args, **kwargs)

    return hook


def _passing_on(op: Op, keyset: Any, key: str) -> Kernel:
    """Return a function that calls another device's kernel as C++ would.

    A kernel may rebind its C++ output argument to a new tensor instead of writing to it, as the CPU's float16
    `mean.out` does. The hook's caller would not see that, so its output tensor is pointed at the new one.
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
