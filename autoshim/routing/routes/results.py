"""Delivering a call's results. Routes compute new tensors, from which the in-place and `out=` forms are made here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, observing
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import this_thread
from autoshim.errors import Unservable
from autoshim.ops import validity
from autoshim.ops.call import Call, needs_grad, tensors_in

# PyTorch has no derivative formula for these, so it accepts `out=` with inputs that require grad.
_WITHOUT_A_DERIVATIVE = ("floor_divide", "softmax", "log_softmax", "diag", "_stack", "_chunk_cat")


class _DoesNotFit(Unservable, RuntimeError):
    """A result does not fit its destination, which is usually the program's mistake.

    A route treats it as `Unservable` and lets the CPU decide, since there `addbmm_` resizes its operand.
    """


def through_functional(call: Call, functional: Kernel) -> Kernel:
    """Build the kernel of an in-place or `out=` variant from the kernel of the functional variant."""
    op, accumulation = call.op, call.accumulation
    if not op.outs and not op.is_in_place:
        return functional
    may_replace, keeps_shapes = call.has_new_outs and len(op.outs) == 1, op.is_in_place or op.is_pointwise

    def kernel(*args: Any, **kwargs: Any) -> Any:
        written = [kwargs.pop(name) for name in op.outs] or args[:1]
        result = functional(*args, **kwargs | accumulation)
        if may_replace and _stands_for(result, written[0]):
            return result
        deliver(tensors_in(written), tensors_in([result]), args if keeps_shapes else ())
        return None if not op.returned else tuple(written) if len(written) > 1 else written[0]

    return kernel


def _stands_for(result: Tensor, out: Tensor) -> bool:
    """Whether a result can be returned in place of a new `out=` tensor, which saves copying it there."""
    is_alike = (type(result), result.dtype, result.shape) == (type(out), out.dtype, out.shape)
    return is_alike and result.device == out.device and result.is_contiguous() and out.is_contiguous()


def into_outs(call: Call) -> Any:
    """Serve an `out=` call by dispatching its functional form."""
    outs = call.tensors(call.op.outs)
    call.require_one_device()
    functional = call.as_functional()
    assert functional is not None
    is_recorded = torch.is_grad_enabled() and dispatch.is_above_autograd()
    joins_graph = is_recorded and call.op.family in _WITHOUT_A_DERIVATIVE and needs_grad(outs + call.inputs)
    # Autocast leaves `out=` calls alone, so it must not cast the functional one.
    with observing.no_autocast(), contextlib.nullcontext() if joins_graph else dispatch.below_autograd():
        sources = tensors_in([functional.run()])
    # PyTorch refuses `out=` under autograd only for a differentiable op, so not for integer results.
    differentiable = outs + call.inputs if sources[0].is_floating_point() or sources[0].is_complex() else outs
    if is_recorded and not joins_graph and needs_grad(differentiable):
        raise RuntimeError(
            f"{call.op.family}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    for out, source in zip(outs, sources, strict=True):
        if out.dtype != source.dtype and validity.looks_invalid(call):
            raise RuntimeError(f"Expected out tensor to have dtype {source.dtype}, but got {out.dtype} instead")
    with dispatch.below_autograd():  # Autograd would refuse to resize an `out=` that requires grad.
        deliver(outs, sources, call.inputs if call.op.is_pointwise else ())
    if joins_graph:
        outs[0].copy_(sources[0])
    return tuple(outs) if len(outs) > 1 else outs[0]


def deliver(destinations: Sequence[Tensor], sources: Sequence[Tensor], operands: Sequence[Any] = ()) -> None:
    """Write each result to its destination. If one does not fit, raise as PyTorch does before any is written.

    A destination is resized, unless it is among the `operands`, as in `x.add_(y)` and `torch.add(x, y, out=x)`.
    """
    for destination, source in zip(destinations, sources, strict=True):
        if not torch.can_cast(source.dtype, destination.dtype):
            names = (each.new_empty(0, device="cpu").type()[6:-6] for each in (source, destination))
            raise _DoesNotFit("result type {} can't be cast to the desired output type {}".format(*names))
        if destination.shape != source.shape and any(destination is each for each in tensors_in(operands)):
            shapes = list(destination.shape), list(source.shape)
            raise _DoesNotFit("output with shape {} doesn't match the broadcast shape {}".format(*shapes))
    reroute = this_thread.reroute
    for destination, source in zip(destinations, sources, strict=True):
        if reroute is not None and type(destination) in (Tensor, torch.nn.Parameter):
            reroute.write(destination, source if source.dtype == destination.dtype else source.to(destination.dtype))
        else:
            (destination if destination.shape == source.shape else destination.resize_(source.shape)).copy_(source)


def returned(call: Call, result: Any, convert: Callable[[Any, int], Any] = lambda value, position: value) -> Any:
    """What a call returns: the caller's own tensor for each that it wrote, and `convert` of the other results."""
    owners = call.op.returned
    values = zip(owners, result if len(owners) > 1 else (result,), strict=False)
    results = [call.arguments[owner] if owner else convert(value, i) for i, (owner, value) in enumerate(values)]
    return tuple(results) if len(owners) > 1 else next(iter(results), None)
