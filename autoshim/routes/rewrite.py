"""The rewrite route: the same result from other ops that the device does have."""

from __future__ import annotations

import functools
from typing import Any

from autoshim import kinds, rewrites
from autoshim.call import Call
from autoshim.detour import Detour
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.policy import Rule
from autoshim.routes.forms import serve_with
from autoshim.routes.outline import outline


@functools.cache
def _required_operands(op: Op) -> list[str]:
    """An optional tensor may be empty just because it is unused, as the statistics of batch norm are."""
    return [p.name for p in op.parameters if p.name in op.tensor_inputs and "Optional" not in p.type and p.name not in kinds.SELECTORS]


def serve(call: Call, rule: Rule, detour: Detour) -> Any:
    op = call.op
    if not all(tensor.numel() for tensor in call.tensors(_required_operands(op))):
        raise Unservable("an input is empty")
    direct = rewrites.find(op) if op.functional is not op else None
    if direct is not None and op.outs:
        (out,) = call.tensors(op.outs)
        detour.write(out, call.apply(direct).to(out.dtype))
        return out
    if direct is not None:
        outline(call)
        return call.apply(direct)
    formula = rewrites.find(op.functional) if op.functional else None
    if formula is None:
        raise Unservable
    return serve_with(lambda functional: functional.apply(formula), call, detour)
