"""A recorded call, made again with made-up values. This runs in a worker."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from autoshim import ops
from autoshim._torch.subclass import nested_tensors
from autoshim.backends.base import Backend
from autoshim.diagnosis.comparison.compare import CPU, Difference, compare, compare_call
from autoshim.diagnosis.isolation import spec
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.isolation.trial import Target, open_device
from autoshim.diagnosis.learn.variants import shaped, with_extreme_values
from autoshim.ops.call import Call, tensors_in
from autoshim.routing.routes.cpu import run_on_host


@dataclass(frozen=True)
class Replay:
    """A call to repeat. It is held as JSON, since the parent process has not loaded the backend's device type."""

    text: str
    seed: int = 0
    extreme: bool = False  #: Whether to repeat it with extreme values, which expose a loss of precision.

    @property
    def call(self) -> CallSpec:
        return spec.loads(self.text)

    def run(self, device: torch.device) -> list[Any]:
        built = (call.build(device, self.seed) for call in self.calls())
        return [ops.get(self.call.op)(*args, **kwargs) for args, kwargs in built]

    def judge(self, actual: list[Any], device: torch.device) -> Difference | None:
        for call, result in zip(self.calls(), actual, strict=True):
            expected = run_on_host(_on_host(call, self.seed))
            if found := compare_call(ops.get(call.op).overload, *call.build(CPU, self.seed), result, expected):
                return found if call == self.call else Difference(found.kind, f"{found.detail}, for extreme inputs")
        return None

    def calls(self) -> list[CallSpec]:
        return [self.call, *(with_extreme_values(self.call) if self.extreme else ())]


def cpu_accepts(replay: Replay) -> bool:
    try:
        run_on_host(_on_host(replay.call, replay.seed))
    except Exception:
        return False
    return True


def validated(target: Target, replay: Replay) -> Replay | None:
    """Return the replay with its `out=` tensors fitted to the results.

    Returns None if the CPU refuses the call or gives unstable results, or if the inputs do not reach the device intact.
    """
    device, seed = open_device(target), replay.seed
    try:
        call = _with_outs(replay.call, seed)
        results = tensors_in([run_on_host(_on_host(call, seed))])
        replay = Replay(spec.dumps(call), seed, extreme=_is_exact(call, results))
        # Check that the CPU repeats its answer. Some CPU kernels accept invalid arguments and return uninitialized
        # memory.
        if replay.judge([run_on_host(_on_host(each, seed)) for each in replay.calls()], CPU):
            return None
        arrived = compare(nested_tensors(call.build(device, seed)), nested_tensors(call.build(CPU, seed))) is None
    except Exception:
        return None
    return replay if arrived else None


def _on_host(call: CallSpec, seed: int) -> Call:
    return Call(Backend("cpu", "cpu", "CPU"), ops.get(call.op), *call.build(CPU, seed))


def _is_exact(call: CallSpec, results: list[torch.Tensor]) -> bool:
    """Whether the results are integers, so extreme inputs can be judged. Data-dependent shapes are left out."""
    if ops.get(call.op).has_tag(torch.Tag.dynamic_output_shape):
        return False
    return not any(result.is_floating_point() or result.is_complex() for result in results)


def _with_outs(call: CallSpec, seed: int) -> CallSpec:
    on_host = _on_host(call, seed)
    functional = on_host.as_functional() if on_host.op.outs else None
    if functional is None:
        return call
    arguments = dict(call.arguments)
    for name, result in zip(on_host.op.outs, tensors_in([run_on_host(functional)]), strict=True):
        out = arguments[name]
        shape = out.shape if out.shape == (0,) else result.shape  # Keep an empty `out=` empty, to test resizing.
        arguments[name] = dataclasses.replace(shaped(out, shape), dtype=result.dtype, bounds=None)
    return CallSpec(call.op, arguments)
