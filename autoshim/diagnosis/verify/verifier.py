"""Repeating each device op on the CPU, from the same inputs, to find the ones that are silently wrong."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from autoshim._torch import dispatch, observing
from autoshim._torch.dispatch import Kernel
from autoshim.backend import Backend
from autoshim.diagnosis.compare import Difference
from autoshim.diagnosis.origins import Origin, Origins
from autoshim.diagnosis.spec import CallSpec
from autoshim.diagnosis.verify.reference import Shadow
from autoshim.dispatch.hooks import Level
from autoshim.ops import Op
from autoshim.ops.call import Call, signature

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

# The plumbing that has values to get wrong.
_COPIES = ("clone", "_to_copy", "copy")


@dataclass(frozen=True)
class Mismatch:
    call: CallSpec
    difference: Difference
    origin: Origin


class _ThisThread(threading.local):
    is_checking = False


class Verifier:
    """Hands each call that differs from the CPU's to `found`. The program goes on with the device's answer.

    With `share` below 1, an op is checked the first time that it meets new dtypes or ranks, and after that by lot.
    At the router's level it sits just outside the router, and so checks what is rerouted too.
    """

    def __init__(
        self,
        found: Callable[[Mismatch], object],
        share: float = 1.0,
        level: Level = Level.ROUTER,
        on_lost_write: Callable[[CallSpec, Origin], object] | None = None,
    ) -> None:
        self.checked = 0
        self._found = found
        self._on_lost_write = on_lost_write
        self._share = share
        self._level = level
        self._lot = random.Random(0)  # Its own, to leave the program's random numbers alone.
        self._origins = Origins()
        self._thread = _ThisThread()

    def install(self, installation: Installation) -> None:
        wrap = functools.partial(self._checked, installation.backend)
        for op in installation.table.own | installation.hooks.layers.keys():
            if not op.is_plumbing or op.family in _COPIES:
                installation.hook(op, wrap, self._level)

    def _checked(self, backend: Backend, op: Op, inner: Kernel) -> Kernel:
        seen = set()

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if self._thread.is_checking:
                return inner(*args, **kwargs)
            self._thread.is_checking = True
            try:
                with dispatch.no_torch_function():
                    self._origins.note_forward()
                    kind = signature((*args, *kwargs.values()))
                if kind in seen and self._lot.random() >= self._share:
                    return inner(*args, **kwargs)
                seen.add(kind)
                return self._check(Call(backend, op, args, kwargs), lambda: inner(*args, **kwargs))
            finally:
                self._thread.is_checking = False

        return kernel

    def _check(self, call: Call, run: Callable[[], Any]) -> Any:
        shadow = None
        with _unnoticed():
            shadow = Shadow.of(call)
        result = run()
        if shadow is None:
            return result
        difference, is_lost = None, False
        with _unnoticed():
            difference = shadow.difference(result)
            is_lost = shadow.lost_its_write()
            self.checked += 1
        if difference is not None:
            self._found(Mismatch(shadow.spec(), difference, self._origins.current()))
        elif is_lost and self._on_lost_write is not None:
            self._on_lost_write(shadow.spec(), self._origins.current())
        return result


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """A check must not change the program, even by failing: the CPU may refuse a call, or a tensor be unreadable."""
    with dispatch.no_torch_function(), observing.no_autocast(), torch.no_grad(), contextlib.suppress(Exception):
        yield
