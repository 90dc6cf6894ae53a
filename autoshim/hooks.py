"""Putting Python code around single ops of one backend, where autograd, every thread and C++ callers all pass."""

from __future__ import annotations

import enum
import functools
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.errors import Unservable
from autoshim.kernels import KernelTable
from autoshim.ops import Op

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


class Hooks:
    """Collects layers by op, then registers one kernel for each op."""

    def __init__(self, backend: Backend, table: KernelTable) -> None:
        self._backend = backend
        self._table = table
        self._twins = backend.twins()
        self.layers: dict[Op, list[Layer]] = defaultdict(list)

    def add(self, op: Op, layer: Layer) -> None:
        if layer.needs_inner and op.name in self._backend.uncallable:
            op = op.functional or op
        if layer not in self.layers[op]:
            self.layers[op].append(layer)

    def register(self, undo: ExitStack) -> None:
        """Register every hook, until `undo` closes."""
        library = undo.enter_context(dispatch.library(self._table.namespace))
        with dispatch.overriding_quietly():
            for op, layers in self.layers.items():
                for key, kernel in self._place(op, layers):
                    dispatch.register(library, op.name, kernel, key)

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
            kernel = _boxing(op, dispatch.redispatch(op.overload, keyset))
        return stack(kernel) if next_key == key else kernel

    def hook(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        keyset = keyset & below_backend_select
        next_key = keyset.highestPriorityTypeId()
        kernel = kernels.get(next_key.value)  # The enum itself is slow to hash and compare.
        if kernel is None:
            kernel = kernels[next_key.value] = resolve(keyset, next_key.name)
        return kernel(*args, **kwargs)

    return hook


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
