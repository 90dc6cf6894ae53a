"""On-device routes compute new tensors. This derives the in-place and `out=` forms from that, once for all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.reroute import Reroute
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.routing.routes.outline import Dtypes, outline

#: Another call that computes the same, and how to turn its results into the original's.
Variant = tuple[Call, Callable[[Any], Any]]


def serve_with(compute: Callable[[Call], Any], call: Call, reroute: Reroute) -> Any:
    """Serve any form of an op by a function of its functional form."""
    functional = call.as_functional()
    if functional is None:
        raise Unservable("the op has no functional form")
    dtypes = outline(functional)
    result = in_dtypes(compute(functional), dtypes)
    return result if functional is call else _deliver(call, result, reroute)


def in_dtypes(result: Any, dtypes: Dtypes) -> Any:
    """An op's results in the dtypes of its outline."""
    if dtypes and isinstance(result, Tensor):
        return _as(result, dtypes[0])
    if dtypes and isinstance(result, tuple):
        return tuple(_as(item, dtype) for item, dtype in zip(result, dtypes, strict=True))
    return result


def first_that_escapes(rule: Rule, variants: Iterable[Variant]) -> Any:
    """Run the first variant of a call that the rule does not match, since the fault is what the rule matches."""
    for variant, restore in variants:
        if not rule.conditions or not rule.matches(variant):
            return restore(variant.run())
    raise Unservable("no equivalent call escapes the rule")


def _as(value: Any, dtype: torch.dtype | None) -> Any:
    return value.to(dtype) if dtype is not None and value is not None and value.dtype != dtype else value


def _deliver(call: Call, result: Any, reroute: Reroute) -> Any:
    op = call.op
    destinations = call.tensors(op.outs or op.positional[:1])
    sources = [result] if isinstance(result, Tensor) else list(result)
    # The CPU route raises PyTorch's own error for these mistakes. Nothing may be written before they are found.
    for destination, source in zip(destinations, sources, strict=True):
        if not torch.can_cast(source.dtype, destination.dtype):
            raise Unservable("the result cannot be cast to the destination's dtype")
        if not op.outs and source.shape != destination.shape:
            raise Unservable("the result does not have the destination's shape")
    for destination, source in zip(destinations, sources, strict=True):
        reroute.write(destination, _as(source, destination.dtype))
    returned = [call.arguments[name] for name in op.returned if name]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)
