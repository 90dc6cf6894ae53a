"""Runs cases on the device, inside a worker."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

import autoshim
from autoshim import backends
from autoshim.diagnosis.case import Case
from autoshim.diagnosis.worker import Died, Worker, WorkerError

Status = Literal["right", "wrong", "raised", "aborted", "hung", "untried"]


@dataclass(frozen=True)
class Target:
    """What is on trial: a device, and the shim's settings."""

    device: str | None = None
    shim: bool = True
    policy: tuple[str, ...] = ()
    builtin: bool = True

    def worker(self, seconds: float = 60, preload: Sequence[str] = ()) -> Worker:
        return Worker(functools.partial(open_device, self), seconds=seconds, preload=preload)


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str = ""
    on_device: bool | None = None  # only the shim can tell
    routes: list[str] = field(default_factory=list)  # "aten::lerp.Scalar rewrite"
    retried: list[str] = field(default_factory=list)  # errors that no rule foresaw, which the CPU then made good


def attempt(worker: Worker, target: Target, packed: bytes) -> Outcome:
    """Run a packed case in one of the target's workers, and leave that worker fit for the next."""
    try:
        outcome = worker.call(_attempt, target, packed)
    except Died as death:
        return Outcome("hung" if death.hung else "aborted", str(death))
    if outcome.status == "raised":
        with contextlib.suppress(Died):
            if not worker.call(_responds, target):
                worker.restart()
    return outcome


@functools.cache
def open_device(target: Target) -> torch.device:
    """Load the backend, and turn the shim on for the rest of this process."""
    try:
        device = backends.load(target.device).device()
        if index := (target.device or "").partition(":")[2]:
            device = torch.device(f"{device.type}:{index}")
        if target.shim:
            autoshim.enable(policy=list(target.policy), builtin=target.builtin, devices=[device.type], report=False)
    except Exception as error:
        raise WorkerError(str(error)) from error
    return device


def _attempt(target: Target, packed: bytes) -> Outcome:
    case: Case = pickle.loads(packed)
    device = open_device(target)
    region: Any = autoshim.profile() if target.shim else contextlib.nullcontext()
    status: Status
    try:
        with region as profile:
            actual = case.run(device)
        difference = case.judge(actual, device)
        status, reason = ("wrong", str(difference)) if difference else ("right", "")
    except Exception as error:
        status, reason = "raised", first_line(error)
    if not target.shim:
        return Outcome(status, reason)
    report = profile.report
    return Outcome(
        status,
        reason,
        on_device=not (report.cpu_calls or report.bytes_to_host),
        routes=sorted({f"{row.op} {row.route}" for row in report.rows}),
        retried=sorted({f"{row.op}: {row.reason}" for row in report.rows if row.rule == "learned from an error"}),
    )


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _responds(target: Target) -> bool:
    """An error can leave a device lost, after which every call would fail through no fault of its own."""
    try:
        ones = torch.ones(2).to(open_device(target))
        return (ones + ones).cpu().tolist() == [2, 2]
    except Exception:
        return False
