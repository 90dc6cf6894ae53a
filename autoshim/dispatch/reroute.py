"""One rerouted call in progress, through which every copy between host and device is made and counted."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend

# If a backend cannot synchronize, the first read-back includes the wait for its queue. The time beyond what a slow bus
# would need for those bytes is recorded as waiting.
_SLOWEST_LATENCY = 5e-4
_SLOWEST_BYTES_PER_SECOND = 1e9


class Step(NamedTuple):
    """A route that is serving a call. The ops that the route calls run while this step is on the stack."""

    family: str
    route: str
    rule: object = None  #: The rule that chose the route, if one did.
    may_use_cpu: bool = True  #: False if the route must decline rather than let any of its ops run on the CPU.


class Reroute:
    """The state of one rerouted call. Nested reroutes share it, so each call and each byte is counted once."""

    note = ""  #: Why the rule's first route declined the call.
    used_cpu = False
    bytes_to_host = 0
    bytes_read = 0  #: The part of `bytes_to_host` that only read a flag or a count, which is not a CPU fallback.
    bytes_to_device = 0
    waited: float | None = None

    def __init__(self, backend: Backend, strict: bool, steps: Iterable[Step] = ()) -> None:
        self.backend = backend
        self.strict = strict
        self.steps = [*steps]  #: Outermost first.

    @property
    def may_use_cpu(self) -> bool:
        """Whether an op that is called now may run on the CPU."""
        return all(step.may_use_cpu for step in self.steps)

    def route_of(self, rule: object, family: str) -> str | None:
        """The innermost route on the stack for this rule and op family, or None. That route must not be re-entered."""
        for step in reversed(self.steps):
            if step.rule is rule and step.family == family:
                return step.route
        return None

    def run(self, step: Step, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.steps.append(step)
        try:
            return kernel(*args, **kwargs)
        finally:
            self.steps.pop()

    def to_host(self, tensor: Tensor) -> Tensor:
        if needs_differentiable_copy(tensor):
            copy, size = tensor.cpu(), tensor.nbytes
        elif self.waited is not None:
            copy, size = self.backend.to_host(tensor)
        else:
            start = time.perf_counter()
            synchronized = self.backend.synchronize(tensor.device)
            self.waited = time.perf_counter() - start
            copy, size = self.backend.to_host(tensor)
            if not synchronized:
                transfer = _SLOWEST_LATENCY + size / _SLOWEST_BYTES_PER_SECOND
                self.waited = max(time.perf_counter() - start - transfer, 0.0)
        self.bytes_to_host += size
        if self.backend.after_read:
            self.backend.after_read(tensor.device)
        return copy

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        self.bytes_to_device += tensor.nbytes
        if needs_differentiable_copy(tensor):
            return tensor.to(device)
        return self.backend.to_device(_resolved(tensor), device)

    def write(self, destination: Tensor, source: Tensor) -> None:
        """Make `destination` hold `source`, which may be on the CPU, resizing it as `out=` does."""
        if destination.shape != source.shape:
            self.backend.resize(destination, source.shape)
        if source.is_cpu:
            self.bytes_to_device += source.nbytes
        if needs_differentiable_copy(source):
            destination.copy_(source)
        elif source.numel():
            self.backend.write(destination, _resolved(source))


def needs_differentiable_copy(tensor: Tensor) -> bool:
    """Whether autograd must record a copy of the tensor, as under a rule on a composite such as `matmul`."""
    return tensor.requires_grad and dispatch.is_above_autograd()


def _resolved(tensor: Tensor) -> Tensor:
    """Resolve the conjugate and negative bits, which a backend's raw copy would ignore."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


class _ThisThread(threading.local):
    reroute: Reroute | None = None


this_thread = _ThisThread()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a table that a rewrite has built on the CPU, so that its bytes are counted."""
    reroute = this_thread.reroute
    return reroute.to_device(tensor, device) if reroute and device.type != "cpu" else tensor.to(device)


def download(tensor: Tensor) -> Tensor:
    """Read a flag or a count on which an error or a size depends, so that its bytes and the wait are counted."""
    reroute = this_thread.reroute
    if reroute is None or tensor.is_cpu:
        return tensor.cpu()
    before, copy = reroute.bytes_to_host, reroute.to_host(tensor)
    reroute.bytes_read += reroute.bytes_to_host - before
    return copy


def capacity(device: torch.device) -> float:
    """The device's bytes, for a rewrite that chooses how much to do at once."""
    reroute = this_thread.reroute
    return reroute.backend.capacity(device) if reroute and device.type != "cpu" else math.inf


def natively(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call an op while skipping its rewrite rules, so that a correction can reach the backend's own kernel."""
    op, reroute = ops.get(name), this_thread.reroute
    return op(*args, **kwargs) if reroute is None else reroute.run(Step(op.family, "native"), op, args, kwargs)


@contextlib.contextmanager
def unreported(backend: Backend) -> Iterator[Reroute]:
    """A block whose calls are not the program's work: they get no row in the report, and `strict` allows them."""
    outer, this_thread.reroute = this_thread.reroute, Reroute(backend, strict=False)
    try:
        yield this_thread.reroute
    finally:
        this_thread.reroute = outer
