"""Running a case on the device, in a worker, and naming the kernel at fault if it fails."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from autoshim import files, ops
from autoshim.backends import discovery
from autoshim.backends.base import Backend
from autoshim.diagnosis.comparison.compare import Difference, compare
from autoshim.diagnosis.crash import recorder
from autoshim.diagnosis.crash.analysis import DEVICE_LOST
from autoshim.diagnosis.isolation import spec
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.isolation.worker import Crashed, Worker
from autoshim.diagnosis.verify.verifier import Mismatch, Verifier
from autoshim.errors import AutoshimError
from autoshim.policy import reader, sources
from autoshim.reporting.profile import Profile
from autoshim.reporting.report import Report
from autoshim.routing import advice
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level
from autoshim.routing.retry import RETRIED
from autoshim.session import Settings, session

Status = Literal["right", "wrong", "raised", "aborted", "hung", "untried"]


class Runnable(Protocol):
    def run(self, device: torch.device) -> Any: ...

    def judge(self, actual: Any, device: torch.device) -> Difference | None: ...


@dataclass(frozen=True)
class Target:
    """What is tested: a device, and the shim's settings. One worker can serve several targets in turn."""

    device: str | None = None
    shim: bool = True
    policy: tuple[str, ...] = ()
    builtin: bool = True
    draft: str = ""  #: Entries in TOML, which come after the user's files and before the shipped ones.
    retry: bool = True  #: False raises a kernel's error, in place of retrying the call on the CPU.

    def worker(self, seconds: float = 60) -> Worker:
        return Worker(functools.partial(open_device, self), seconds=seconds)


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str = ""
    on_device: bool | None = None  #: Whether it stayed on the device. None on a bare backend.
    routes: list[str] = field(default_factory=list)  #: Such as `aten::lerp.Scalar rewrite`.
    retried: list[str] = field(default_factory=list)  #: Kernel errors that were retried on the CPU.

    @property
    def crashed(self) -> bool:
        return self.status in ("aborted", "hung")


@dataclass(frozen=True)
class Fault:
    """A kernel call that failed."""

    call: CallSpec
    status: Status
    reason: str


def attempt(worker: Worker, target: Target, packed: bytes) -> Outcome:
    """Run a pickled `Runnable`. The worker is restarted if that kills it or loses its device."""
    try:
        outcome = worker.call(_attempt, target, packed)
    except Crashed as crash:
        return _crash_outcome(crash)
    if outcome.status == "raised" and _restart_if_lost(worker, target):
        return Outcome("aborted", f"{DEVICE_LOST} ({outcome.reason})")
    return outcome


def trace(worker: Worker, target: Target, packed: bytes) -> Fault | None:
    """Run a pickled `Runnable` with every kernel call recorded and verified, and return the first that failed."""
    target = dataclasses.replace(target, retry=False)
    with files.temporary_folder() as folder:
        try:
            found = spec.loads(worker.call(_trace, target, packed, folder))
        except Crashed as crash:
            busy = [recording.open for recording in recorder.read(folder) if recording.open]
            return Fault(recorder.culprit(busy[-1]).call, _crash_outcome(crash).status, str(crash)) if busy else None
        for each in recorder.read(folder):
            if each.lost and each.open:
                found = [(recorder.culprit(each.open).call, "aborted", f"{DEVICE_LOST} ({each.lost})")]
    _restart_if_lost(worker, target)
    return Fault(*found[0]) if found else None


def round_trip(dtype: torch.dtype, worker: Worker, target: Target) -> Outcome:
    """The outcome of copying a tensor of this dtype to the device and back."""
    return attempt(worker, target, pickle.dumps(_RoundTrip(dtype)))


@dataclass(frozen=True)
class _RoundTrip:
    dtype: torch.dtype

    def run(self, device: torch.device) -> torch.Tensor:
        return torch.arange(4).to(self.dtype).to(device)

    def judge(self, actual: torch.Tensor, device: torch.device) -> Difference | None:
        return compare(actual, torch.arange(4).to(self.dtype), device=device)


def _crash_outcome(crash: Crashed) -> Outcome:
    return Outcome("hung" if crash.hung else "aborted", str(crash))


def _restart_if_lost(worker: Worker, target: Target) -> bool:
    """Replace a worker whose device no longer responds, or every later call would fail too. True if it was lost."""
    with contextlib.suppress(Crashed):
        if worker.call(_responds, target):
            return False
        worker.restart()
    return True


# The functions below run in the worker.


@functools.lru_cache(maxsize=1)
def open_device(target: Target) -> torch.device:
    """Load the backend, and set the shim as the target says."""
    device = _working_device(target.device)
    policies = (*sources.load(target.policy, builtin=False), reader.parse(target.draft, "the new rules"))
    instruments = () if target.retry else (_expose_errors,)
    settings = Settings(policies, (device.type,), report=False, instruments=instruments, builtin=target.builtin)
    session.apply(settings if target.shim else None)
    return device


@functools.cache
def _working_device(name: str | None) -> torch.device:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Turn TF32 off, since its deliberate rounding would look like a fault.
    backend = discovery.load(name)
    try:
        device = backend.device()
        if index := (name or "").partition(":")[2]:
            device = torch.device(f"{device.type}:{index}")
        torch.ones(1).to(device).cpu()
    except Exception as error:
        raise AutoshimError(f"the device {name or backend} cannot be used: {_first_line(error)}") from None
    return device


def backend_of(target: Target) -> Backend:
    """The backend's identity as a plain `Backend`, which the parent can unpickle without importing the backend."""
    backend = discovery.load(target.device)
    identity = Backend(backend.name, backend.device_type, backend.key)
    identity.version = backend.version
    return identity


class _KernelError(AutoshimError):
    """A kernel's error, wrapped in an `AutoshimError` so that the router does not retry the call."""

    def __init__(self, call: CallSpec, error: Exception) -> None:
        self.call, self.reason = call, _first_line(error)
        super().__init__(self.reason)


def _expose_errors(installation: Installation) -> None:
    def expose(op: ops.Op, args: Any, kwargs: Any, error: Exception) -> None:
        raise _KernelError(CallSpec.of(op, args, kwargs), error) from error

    for op in installation.table.own:
        if not op.is_memory_op:
            installation.hook(op, advice.on_error(expose), Level.NATIVE)


def _attempt(target: Target, packed: bytes) -> Outcome:
    case: Runnable = pickle.loads(packed)
    device = open_device(target)
    status, reason, report = _run_once(case, device)
    if not target.shim:
        return Outcome(status, reason)
    if status == "right":  # Run it again, since a call with a cached plan takes another path.
        status, reason, warm = _run_once(case, device)
        reason, report = reason and f"{reason}, on a second call", report + warm
    return Outcome(
        status,
        reason,
        on_device=not (report.cpu_calls or report.bytes_to_host),
        routes=sorted({f"{row.op} {row.route}" for row in report.rows}),
        retried=sorted({f"{row.op}: {row.reason}" for row in report.rows if row.rule == RETRIED}),
    )


def _run_once(case: Runnable, device: torch.device) -> tuple[Status, str, Report]:
    try:
        with Profile(session.ledger, None, None) as profile:
            actual = case.run(device)
        difference = case.judge(actual, device)
    except Exception as error:
        return "raised", _first_line(error), profile.report
    return "wrong" if difference else "right", str(difference or ""), profile.report


def _trace(target: Target, packed: bytes, folder: str) -> str:
    case: Runnable = pickle.loads(packed)
    device = open_device(target)
    found: list[tuple[CallSpec, Status, str]] = []

    def note(mismatch: Mismatch) -> None:
        found.append((mismatch.call, "wrong", str(mismatch.difference)))

    # The inner verifier reports first, so a kernel is blamed before the rewrite that called it.
    verifiers: list[Callable[[Installation], None]] = [
        Verifier(note, level=level).install for level in (Level.NATIVE, Level.ROUTER)
    ]
    with contextlib.closing(recorder.Recorder(folder)) as calls, session.instrumented(*verifiers, calls.install):
        try:
            for _ in range(2):  # Run with an empty plan cache, and then with cached plans.
                case.run(device)
        except Exception as error:
            if isinstance(error, _KernelError):
                found.append((error.call, "raised", error.reason))
    return spec.dumps(found)


def _first_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:200]
    return text if isinstance(error, _KernelError) else f"{type(error).__name__}: {text}"


def _responds(target: Target) -> bool:
    try:
        ones = torch.ones(2).to(open_device(target))
        return (ones + ones).cpu().tolist() == [2, 2]
    except Exception:
        return False
