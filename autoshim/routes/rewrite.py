"""The rewrite route: the same result from other ops that the device does have."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from autoshim import kinds, rewrites
from autoshim._torch.dispatch import Kernel
from autoshim.call import Call
from autoshim.detour import Detour
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.policy import Rule
from autoshim.routes.forms import serve_with
from autoshim.routes.outline import outline


class _Plan(NamedTuple):
    direct: Kernel | None  #: A rewrite of this very in-place or `out=` form.
    formula: Kernel | None  #: The rewrite of the functional form.
    #: The arguments that must have elements. An optional one may be empty just because it is unused.
    operands: list[str]


@functools.cache
def _plan(op: Op) -> _Plan:
    return _Plan(
        direct=None if op.functional is op else rewrites.find(op),
        formula=op.functional and rewrites.find(op.functional),
        operands=[
            p.name for p in op.parameters if p.type == "Tensor" and not p.is_out and p.name not in kinds.SELECTORS
        ],
    )


def serve(call: Call, rule: Rule, detour: Detour) -> Any:
    op = call.op
    direct, formula, operands = _plan(op)
    if direct is None and formula is None:
        raise Unservable
    for name in operands:
        operand = call.arguments[name]
        if isinstance(operand, Tensor) and not operand.numel():
            raise Unservable("an input is empty")
    if direct is None:
        return serve_with(lambda functional: functional.apply(formula), call, detour)
    if not op.outs:
        outline(call)
        return call.apply(direct)
    (out,) = call.tensors(op.outs)
    detour.write(out, call.apply(direct).to(out.dtype))
    return out
