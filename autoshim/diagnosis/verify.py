"""Repeating each device op on the CPU, from the same inputs, to find the ones that are silently wrong."""

from __future__ import annotations

import dataclasses
import functools
import math
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, observing
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.call import Call, map_tensors, signature, tensors_in
from autoshim.diagnosis.compare import Difference, compare_call, is_random
from autoshim.diagnosis.origins import Origin, Origins
from autoshim.diagnosis.spec import CallSpec, TensorSpec
from autoshim.hooks import Level
from autoshim.ops import Op
from autoshim.routes.cpu import run_on_host

if TYPE_CHECKING:
    from autoshim.installation import Installation

# The plumbing that has values to get wrong.
_COPIES = ("clone", "_to_copy", "copy")
_CPU = torch.device("cpu")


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

    def __init__(self, found: Callable[[Mismatch], object], share: float = 1.0, level: Level = Level.ROUTER) -> None:
        self.checked = 0
        self._found = found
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
        with dispatch.no_torch_function(), observing.no_autocast(), torch.no_grad():
            shadow = _Shadow.of(call)
        result = run()
        if shadow is not None:
            with dispatch.no_torch_function(), observing.no_autocast(), torch.no_grad():
                difference = shadow.difference(result)
                self.checked += 1
                if difference is not None:
                    self._found(Mismatch(shadow.spec(), difference, self._origins.current()))
        return result


class _Shadow:
    """A call made on the CPU, before the device has had the chance to change its inputs."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._outline = CallSpec.of(call.op, (), call.arguments)
        inputs = {id(tensor): tensor for tensor in call.inputs}
        copies = {key: _on_host(call.backend, tensor) for key, tensor in inputs.items()}
        for out in call.tensors(call.op.outs):
            copies.setdefault(id(out), torch.zeros(out.shape, dtype=out.dtype, device=_CPU))
        self._before = self._with(copies)
        self._after = self._with(copies | {id(t): copies[id(t)].clone() for t in call.tensors(call.op.written)})
        self._expected = run_on_host(self._after)

    @classmethod
    def of(cls, call: Call) -> _Shadow | None:
        """None if the CPU has no answer to compare with, or could only give one by drawing the program's numbers."""
        if not all(map(_is_ordinary, tensors_in(call.arguments.values()))):
            return None
        if "generator" not in call.arguments and is_random(call.op.overload, (), call.arguments):
            return None
        try:
            return cls(call)
        except Exception:
            return None

    def _with(self, copies: dict[int, Tensor]) -> Call:
        arguments = {name: map_tensors(lambda t: copies[id(t)], value) for name, value in self._call.arguments.items()}
        if "device" in arguments:
            arguments["device"] = _CPU
        if "generator" in arguments:
            arguments["generator"] = torch.Generator()
        return self._call.replace(**arguments)

    def difference(self, result: Any) -> Difference | None:
        """How the device's result differs, or else what it wrote: a kernel may get either wrong alone."""
        call, op = self._call, self._call.op
        if not all(map(_is_ordinary, tensors_in([result]))):
            return None
        pairs = [(result, self._expected)]
        returned = {id(tensor) for tensor in tensors_in([result])}
        for name in sorted(op.written):
            if any(id(tensor) not in returned for tensor in call.tensors([name])):
                pairs.append(([call.arguments[name]], [self._after.arguments[name]]))
        for actual, expected in pairs:
            fetched = map_tensors(lambda tensor: _on_host(call.backend, tensor), actual)
            found = self._before.apply(lambda *a, **k: compare_call(op.overload, a, k, fetched, expected))  # noqa: B023
            if found is not None:
                return found
        return None

    def spec(self) -> CallSpec:
        """The call, with the range of each input's values."""

        def bounded(outline: Any, value: Any) -> Any:
            if isinstance(outline, list):
                return list(map(bounded, outline, value))
            if not isinstance(outline, TensorSpec) or not value.numel() or value.is_complex():
                return outline
            bounds = value.min().item(), value.max().item()
            return dataclasses.replace(outline, bounds=bounds) if all(map(math.isfinite, bounds)) else outline

        outlines = self._outline.arguments
        return CallSpec(self._outline.op, {n: bounded(outlines[n], v) for n, v in self._before.arguments.items()})


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _on_host(backend: Backend, tensor: Tensor) -> Tensor:
    if not tensor.numel():  # Reading nothing is an error on some backends.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    return tensor if tensor.is_cpu else backend.to_host(tensor)[0]
