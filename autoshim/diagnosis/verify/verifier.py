"""Repeating each device op on the CPU, from the same inputs, to find the ones that are silently wrong."""

from __future__ import annotations

import contextlib
import random
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autoshim._torch import dispatch, observing
from autoshim._torch.dispatch import Kernel
from autoshim.diagnosis.comparison.compare import Difference
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.verify.reference import Reference
from autoshim.diagnosis.watching.origins import Origin, Origins
from autoshim.dispatch.kernel_table import KernelTable
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level

# The memory ops whose values can be wrong.
_COPIES = ("clone", "_to_copy", "copy")

_INDICES = frozenset({"index", "indices", "target"})
_OUT_OF_RANGE = re.compile("out of (range|bound)|invalid index", re.IGNORECASE)


@dataclass(frozen=True)
class Mismatch:
    call: CallSpec
    difference: Difference
    origin: Origin


class _ThisThread(threading.local):
    is_checking = False


class Verifier:
    """Hands each call that differs from the CPU's to `found`. The program goes on with the device's answer.

    With `share` below 1, an op's first two calls with new dtypes or ranks are checked, and later ones at random. With
    `level=Level.ROUTER` the check wraps the router, so rerouted calls are checked too.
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
        self._random = random.Random(0)  # A separate generator, to leave the program's random numbers alone.
        self._origins = Origins()
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._thread = _ThisThread()

    def install(self, installation: Installation) -> None:
        def hook_kernels(table: KernelTable) -> None:
            def wraps_out(op: Op) -> bool:
                """Whether the op is structured, and so only calls its `out=` variant, which is checked instead."""
                is_structured = table.composite(op) == dispatch.STRUCTURED and op not in table.own
                return is_structured and installation.backend.uncallable.isdisjoint(each.name for each in op.variants)

            for op in table.own | {op for op in installation.hooked if op.namespace == table.namespace}:
                if (not op.is_memory_op or op.family in _COPIES) and not (self._level < Level.ROUTER and wraps_out(op)):
                    installation.hook(op, self._checked, self._level)

        installation.for_each_library(hook_kernels)

    def _checked(self, call: Call, inner: Kernel) -> Kernel:
        backend, op, seen = call.backend, call.op, self._seen
        takes_indices = _takes_indices(call)
        kind = op, *((tensor.dtype, tensor.dim(), tensor.is_cpu, tensor.is_contiguous()) for tensor in call.inputs)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if self._thread.is_checking:
                return inner(*args, **kwargs)
            self._thread.is_checking = True
            try:
                with dispatch.no_torch_function():
                    self._origins.note_forward()
                if seen[kind] >= 2 and not takes_indices and self._random.random() >= self._share:
                    return inner(*args, **kwargs)
                seen[kind] += 1
                return self._check(Call(backend, op, args, kwargs), lambda: inner(*args, **kwargs))
            finally:
                self._thread.is_checking = False

        return kernel

    def _check(self, call: Call, run: Callable[[], Any]) -> Any:
        reference, refusal = None, None
        with _without_side_effects():
            try:
                reference = Reference.of(call)
            except (IndexError, RuntimeError) as error:
                refusal = error
        if refusal and self._level >= Level.ROUTER and _takes_indices(call) and _OUT_OF_RANGE.search(str(refusal)):
            raise refusal  # Raise the CPU's index error at the op itself, and not at the next read-back.
        result = run()
        if reference is None:
            return result
        difference, is_lost = None, False
        with _without_side_effects():
            difference = reference.difference(result)
            is_lost = reference.lost_its_write()
            self.checked += 1
        if difference is not None:
            self._found(Mismatch(reference.spec(), difference, self._origins.current()))
        elif is_lost and self._on_lost_write is not None:
            self._on_lost_write(reference.spec(), self._origins.current())
        return result


def _takes_indices(call: Call) -> bool:
    return any(not tensor.is_floating_point() for tensor in call.tensors(_INDICES.intersection(call.op.tensor_inputs)))


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Run a check with autograd and autocast off, and suppress its errors, so that it cannot change the program."""
    with dispatch.no_torch_function(), observing.no_autocast(), torch.no_grad(), contextlib.suppress(Exception):
        yield
