"""A recorded call, made again with made-up values. This runs in a worker."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from autoshim import backends, ops
from autoshim.call import Call, tensors_in
from autoshim.diagnosis import spec
from autoshim.diagnosis.case import CPU, all_tensors
from autoshim.diagnosis.compare import Difference, compare, compare_call
from autoshim.diagnosis.infer.variants import shaped
from autoshim.diagnosis.spec import CallSpec
from autoshim.diagnosis.trial import Target, open_device
from autoshim.routes.cpu import run_on_host


@dataclass(frozen=True)
class Replay:
    """It holds the call as JSON, since the parent process cannot name the device."""

    text: str
    seed: int = 0

    @property
    def call(self) -> CallSpec:
        return spec.loads(self.text)

    def run(self, device: torch.device) -> Any:
        args, kwargs = self.call.build(device, self.seed)
        return ops.get(self.call.op)(*args, **kwargs)

    def judge(self, actual: Any, device: torch.device) -> Difference | None:
        op = ops.get(self.call.op)
        return compare_call(op.overload, *self.call.build(CPU, self.seed), actual, run_on_host(self.on_host()))

    def tensors(self, device: torch.device) -> list[torch.Tensor]:
        return all_tensors(self.call.build(device, self.seed))

    def on_host(self) -> Call:
        return Call(backends.Backend("cpu", "cpu", "CPU"), ops.get(self.call.op), *self.call.build(CPU, self.seed))


def cpu_accepts(replay: Replay) -> bool:
    try:
        run_on_host(replay.on_host())
    except Exception:
        return False
    return True


def fair_trial(target: Target, replay: Replay) -> Replay | None:
    """The call with `out=` tensors that suit it, or None if a failure would not be the kernel's fault."""
    device = open_device(target)
    try:
        replay = Replay(spec.dumps(_with_outs(replay)), replay.seed)
        # Some CPU kernels take arguments that make no sense, and return whatever was in memory.
        if replay.judge(run_on_host(replay.on_host()), CPU):
            return None
        arrived = compare(replay.tensors(device), replay.tensors(CPU)) is None
    except Exception:
        return None
    return replay if arrived else None


def _with_outs(replay: Replay) -> CallSpec:
    call, on_host = replay.call, replay.on_host()
    functional = on_host.as_functional() if on_host.op.outs else None
    if functional is None:
        return call
    arguments = dict(call.arguments)
    for name, result in zip(on_host.op.outs, tensors_in([run_on_host(functional)]), strict=True):
        out = arguments[name]
        shape = out.shape if out.shape == (0,) else result.shape  # An empty one is there to be resized.
        arguments[name] = dataclasses.replace(shaped(out, shape), dtype=result.dtype, bounds=None)
    return CallSpec(call.op, arguments)
