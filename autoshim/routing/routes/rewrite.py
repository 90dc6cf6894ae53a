"""The rewrite route: the same result from other ops that the device does have."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

from torch import Tensor

from autoshim import rewrites
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Reroute
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.routing.routes import empties
from autoshim.routing.routes.forms import in_dtypes, serve_with
from autoshim.routing.routes.outline import outline


def _plan(call: Call) -> tuple[Kernel | None, Kernel | None, list[str]]:
    op, functional = call.op, call.as_functional()
    return (
        None if op.functional is op else _first_that_serves(rewrites.find(call)),
        _first_that_serves(rewrites.find(functional)) if functional else None,
        [p.name for p in op.parameters if (p.type == "Tensor" or p.name == "indices") and not p.is_out],
    )


def _first_that_serves(formulas: list[Kernel]) -> Kernel | None:
    def formula(*args: Any, **kwargs: Any) -> Any:
        for each in formulas[:-1]:
            with contextlib.suppress(Unservable):
                return each(*args, **kwargs)
        return formulas[-1](*args, **kwargs)

    return formula if formulas[1:] else next(iter(formulas), None)


def serve(call: Call, rule: Rule, reroute: Reroute) -> Any:
    op = call.op
    direct, formula, operands = _plan(call)
    if _has_no_elements(call, operands):
        return serve_with(empties.result, call, reroute)
    if direct is None:
        if formula is None:
            raise Unservable
        return serve_with(lambda functional: functional.apply(formula), call, reroute)
    if not op.outs:
        outline(call)
        return call.apply(direct)
    (out,) = call.tensors(op.outs)
    reroute.write(out, call.apply(direct).to(out.dtype))
    return out


def prepared(call: Call, count: int, keywords: Collection[str]) -> Kernel | None:
    """What is left of `serve` for the calls with this one's fingerprint, or None if it is more than a formula.

    It takes the arguments as the dispatcher gave them: the first `count`, and the `keywords`.
    """
    op = call.op
    direct, formula, operands = _plan(call)
    if op.functional is not op:
        formula = direct
    if formula is None or op.outs or _has_no_elements(call, operands):
        return None
    call.require_one_device()
    try:
        dtypes = outline(call)
    except Unservable:
        return None
    rest = [op.defaults[name] for name in op.positional[count:]]
    unnamed = {p.name: p.default for p in op.parameters if p.keyword_only and p.name not in keywords}
    if direct is None:
        return lambda *args, **kwargs: in_dtypes(formula(*args, *rest, **kwargs, **unnamed), dtypes)
    return (lambda *args, **kwargs: formula(*args, *rest, **kwargs, **unnamed)) if rest or unnamed else formula


def _has_no_elements(call: Call, operands: list[str]) -> bool:
    return not all(map(Tensor.numel, call.tensors(operands)))
