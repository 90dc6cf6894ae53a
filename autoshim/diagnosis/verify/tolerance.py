"""Accepting differences between the device and the CPU that rounding can explain."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.ops.call import Call

#: Makes the call again on the CPU, with a function applied to each of its tensors, and returns the results.
Rerun = Callable[[Callable[[Tensor], Tensor]], list[Tensor]]

# The error allowed in a kernel, in multiples of the dtype's epsilon. A long sum accumulates many roundings, except that
# 16-bit floats are summed in float32.
_ROUNDINGS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 128, torch.float64: 128}
_JITTERED_RUNS = 4


def without_rounding(call: Call, actual: list[Tensor], expected: list[Tensor], rerun: Rerun) -> list[Tensor]:
    """The device's results, with the CPU's value put in wherever rounding explains the difference.

    All tensors are on the CPU.
    """
    is_as_good: Callable[[Tensor, Tensor, Tensor], Tensor]
    if call.op.is_memory_op:
        runs, is_as_good = [[call.inputs[-1]]], _is_undefined
    elif call.op.is_pointwise:
        runs, is_as_good = [rerun(_nudging(call.inputs[0], steps)) for steps in (-2, 2)], _is_next_to_a_step
    else:
        jitter = _jittering(torch.Generator().manual_seed(0))
        runs, is_as_good = [rerun(jitter) for _ in range(_JITTERED_RUNS)], _is_ill_conditioned
    results = list(actual)
    for position, (got, wanted, *others) in enumerate(zip(actual, expected, *runs, strict=False)):
        if got.dtype == wanted.dtype and all(each.shape == got.shape for each in (wanted, *others)):
            results[position] = torch.where(is_as_good(got, wanted, torch.stack(others)), wanted, got)
    return results


def _is_undefined(got: Tensor, wanted: Tensor, sources: Tensor) -> Tensor:
    """Marks the floats that an integer dtype cannot hold, whose conversion C++ leaves undefined."""
    if not sources.is_floating_point() or got.is_floating_point() or got.is_complex() or got.dtype == torch.bool:
        return got == wanted
    limits, source = torch.iinfo(got.dtype), sources[0].double().trunc()
    return ~((source >= float(limits.min)) & (source <= float(limits.max)))


def _is_next_to_a_step(got: Tensor, wanted: Tensor, nudged: Tensor) -> Tensor:
    """Marks the results that lie at a discontinuity, where rounding picks the side, as in `x % 0.1`."""
    if not got.is_floating_point():
        return got == wanted
    step = (nudged - wanted).abs().nan_to_num(0, 0)
    return ((got == nudged) | ((got - nudged).abs() < step / 2)).any(0)


def _is_ill_conditioned(got: Tensor, wanted: Tensor, jittered: Tensor) -> Tensor:
    """Marks the results that differ from the CPU's by no more than a few roundings of the inputs would cause."""
    if got.dtype not in _ROUNDINGS:
        return got == wanted
    return (got - wanted).abs() <= 4 * (jittered - wanted).abs().amax(0).nan_to_num(0, 0)


def _nudging(target: Tensor, steps: int) -> Callable[[Tensor], Tensor]:
    def nudge(tensor: Tensor) -> Tensor:
        if tensor is not target or tensor.dtype not in _ROUNDINGS:
            return tensor
        # Integers and halves are exact in floating point, so no error is allowed at those.
        return torch.where((2 * tensor).frac() == 0, tensor, tensor * (1 + steps * torch.finfo(tensor.dtype).eps))

    return nudge


def _jittering(generator: torch.Generator) -> Callable[[Tensor], Tensor]:
    def jitter(tensor: Tensor) -> Tensor:
        if tensor.dtype not in _ROUNDINGS:
            return tensor
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
        return (tensor * (1 + noise * _ROUNDINGS[tensor.dtype] * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)

    return jitter
