"""The rewrite route: the same result from other ops that the device does have."""

from __future__ import annotations

from typing import Any

from autoshim import rewrites
from autoshim.call import Call
from autoshim.detour import Detour
from autoshim.errors import Unservable
from autoshim.policy import Rule
from autoshim.routes.forms import serve_with
from autoshim.routes.outline import outline


def serve(call: Call, rule: Rule, detour: Detour) -> Any:
    op = call.op
    if not all(tensor.numel() for tensor in call.operands):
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
