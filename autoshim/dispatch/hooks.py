"""Putting Python code around single ops of one backend, where autograd, every thread and C++ callers all pass."""

from __future__ import annotations

import enum
import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backend import Backend
from autoshim.dispatch.kernel_table import KernelTable
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call

log = logging.getLogger("autoshim")


class Level(enum.IntEnum):
    """The order of the layers around a kernel, from the inside out."""

    PATCH = enum.auto()  #: Mends the backend's plumbing.
    NATIVE = enum.auto()  #: Sees the calls that the router lets through.
    ROUTER = enum.auto()
    STAND_IN = enum.auto()  #: Takes the calls that make a dtype which the device cannot hold.
    PROGRAM = enum.auto()  #: Sees what the program sees.


@dataclass(frozen=True)
class Layer:
    level: Level
    wrap: Callable[[Op, Kernel], Kernel]  #: From the op and the kernel beneath, makes the kernel above.
    needs_inner: bool = True  #: False if it never calls the kernel beneath, which lets the hook be cheaper.
    #: Whether it does nothing for any call with this one's fingerprint, so that those may skip it. None for never.
    passes: Callable[[Call], bool] | None = None
    dormant: bool = False  #: True if it has nothing to do until `Hooks.wake` is called.


class Hooks:
    """Collects layers by op, then registers one kernel for each op."""

    def __init__(self, backend: Backend, table: KernelTable) -> None:
        self._backend = backend
        self._table = table
        self._twins = backend.twins()
        self.layers: dict[Op, list[Layer]] = defaultdict(list)
        self._shortcuts: dict[Op, tuple[Op, Kernel]] = {}
        self._library: torch.library.Library | None = None
        self._is_awake = False
        self._waking = threading.Lock()

    def add(self, op: Op, layer: Layer) -> None:
        if layer.needs_inner and op.name in self._backend.uncallable:
            op = op.functional or op
        if layer not in self.layers[op]:
            self.layers[op].append(layer)

    def add_shortcut(self, op: Op, past: Op, kernel: Kernel) -> None:
        """Offer a kernel for `op` that skips the layers of `past` for the calls which they let through."""
        self._shortcuts[op] = past, kernel

    def lets_through(self, call: Call) -> bool:
        """Whether no layer does anything for the calls with this one's fingerprint."""
        return all(layer.passes and layer.passes(call) for layer in self.layers.get(call.op, ()))

    def register(self, undo: ExitStack) -> None:
        """Register the hooks, until `undo` closes."""
        library = self._library = undo.enter_context(dispatch.library(self._table.namespace))
        undo.callback(setattr, self, "_library", None)
        self._register(op for op in self.layers if self._is_awake or not self._is_dormant(op))
        for op, (past, kernel) in self._shortcuts.items():
            if op not in self.layers and all(layer.passes for layer in self.layers.get(past, ())):
                dispatch.register(library, op.name, kernel, self._table.key)

    def wake(self) -> None:
        """Put the dormant layers to work. They stay, as a kernel that another thread is in must not be removed."""
        if not self._is_awake:
            with self._waking:
                self._register(op for op in self.layers if not self._is_awake and self._is_dormant(op))
                self._is_awake = True

    def _is_dormant(self, op: Op) -> bool:
        return all(layer.dormant for layer in self.layers[op])

    def _register(self, ops: Iterable[Op]) -> None:
        if self._library is not None:
            with dispatch.overriding_quietly():
                for op in ops:
                    for key, kernel in self._place(op, self.layers[op]):
                        dispatch.register(self._library, op.name, kernel, key)

    def stack(self, op: Op, inner: Kernel) -> Kernel:
        """The op's layers around the backend's own kernel."""
        if op in self._table.own and inner is not _unreachable:
            inner = self._backend.adapt(op, inner)
        for layer in sorted(self.layers.get(op, ()), key=lambda layer: layer.level):
            inner = layer.wrap(op, inner)
        return inner

    def _place(self, op: Op, layers: list[Layer]) -> list[tuple[str, Kernel]]:
        """Prefer the backend's own key, which other devices never pass. That needs a way to the hidden original."""
        table, key = self._table, self._table.key
        keys = [key, f"Autograd{key}"] if table.is_above_autograd(op) else [key]
        composite = table.composite(op)
        stack = functools.partial(self.stack, op)

        def around(inner: Kernel) -> Kernel:
            # Most of the ops that a backend lacks are never called, and `enable()` must be quick.
            return stack(inner) if op in table.own else _made_at_first_call(lambda: stack(inner))

        if op.name in self._backend.reserved:
            return [(dispatch.BACKEND_SELECT, _selecting_hook(op, key, stack))]
        if not all(layer.needs_inner for layer in layers):
            return [(at, around(_unreachable)) for at in keys]
        if dispatch.CAN_SAVE_KERNELS:
            return [(at, around(raw(op, dispatch.saved_kernel(op.name, at), takes_numbers=False))) for at in keys]
        if op.name in self._twins:
            return [(key, stack(self._twins[op.name]))]
        if composite and (op not in table.own or table.selects_backend(op)):
            return [(at, around(raw(op, dispatch.kernel_at(op.overload, composite)))) for at in keys]
        if table.selects_backend(op):
            log.debug("%s cannot be hooked on this torch", op)
            return []
        return [(dispatch.BACKEND_SELECT, _selecting_hook(op, key, stack))]


def _made_at_first_call(make: Callable[[], Kernel]) -> Kernel:
    kernel = None

    def hook(*args: Any, **kwargs: Any) -> Any:
        nonlocal kernel
        kernel = kernel or make()
        return kernel(*args, **kwargs)

    return hook


def _selecting_hook(op: Op, key: str, stack: Callable[[Kernel], Kernel]) -> Kernel:
    """A hook that the tensors of every device pass, and that sends all but the backend's straight on."""
    kernels: dict[int, Kernel] = {}
    below_backend_select = dispatch.BELOW_BACKEND_SELECT

    def resolve(keyset: Any, next_key: str) -> Kernel:
        if op.takes_numbers and next_key in (key, "CPU") and dispatch.has_kernel(op.name, next_key):
            kernel = raw(op, dispatch.kernel_at(op.overload, next_key))
        else:
            kernel = _boxing(op, functools.partial(dispatch.redispatcher(op.overload), keyset))
        return stack(kernel) if next_key == key else kernel

    def hook(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        keyset = keyset & below_backend_select
        next_key = keyset.highestPriorityTypeId()
        kernel = kernels.get(next_key.value)  # The enum itself is slow to hash and compare.
        if kernel is None:
            kernel = kernels[next_key.value] = resolve(keyset, next_key.name)
        return kernel(*args, **kwargs)

    if not (op.outs and op.is_reduction):
        return hook
    ours, redispatch = dispatch.key_named(key), dispatch.redispatcher(op.overload)

    def lean_hook(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The CPU's losses end in one of these. No number is reduced, so the call can go on as it is."""
        if keyset.has(ours):
            return hook(keyset, *args, **kwargs)
        return redispatch(keyset & below_backend_select, *args, **kwargs)

    return lean_hook


def _boxing(op: Op, kernel: Kernel) -> Kernel:
    return lambda *args, **kwargs: kernel(*op.box_numbers(args), **kwargs)


def raw(op: Op, kernel: Kernel, takes_numbers: bool = True) -> Kernel:
    """Call a kernel without `__torch_function__`, which would dispatch the op again from the top."""
    no_torch_function = dispatch.no_torch_function
    refuses_numbers = not (takes_numbers and op.takes_numbers)

    def call(*args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            return kernel(*(op.box_numbers(args) if refuses_numbers else args), **kwargs)

    return call


def _unreachable(*args: Any, **kwargs: Any) -> Any:
    raise Unservable("it needs the backend's own kernel, which is missing or is hidden by a rule without conditions")
