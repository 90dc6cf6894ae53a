"""The rewrite route: the same result from other ops that the device does have."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from autoshim import rewrites
from autoshim._torch.dispatch import Kernel
from autoshim.call import Call
from autoshim.detour import Detour
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.policy import Rule
from autoshim.routes import empties
from autoshim.routes.forms import in_dtypes, serve_with
from autoshim.routes.outline import outline


class _Plan(NamedTuple):
    direct: Kernel | None  #: A rewrite of this very in-place or `out=` form.
    formula: Kernel | None  #: The rewrite of the functional form.
    #: The arguments in which a formula expects elements. An optional one may be empty just because it is unused.
    operands: list[str]


@functools.cache
def _plan(op: Op) -> _Plan:
    return _Plan(
        direct=None if op.functional is op else rewrites.find(op),
        formula=op.functional and rewrites.find(op.functional),
        operands=[p.name for p in op.parameters if (p.type == "Tensor" or p.name == "indices") and not p.is_out],
    )


def serve(call: Call, rule: Rule, detour: Detour) -> Any:
    op = call.op
    direct, formula, operands = _plan(op)
    if _has_no_elements(call, operands):
        return serve_with(empties.result, call, detour)
    if direct is None:
        if formula is None:
            raise Unservable
        return serve_with(lambda functional: functional.apply(formula), call, detour)
    if not op.outs:
        outline(call)
        return call.apply(direct)
    (out,) = call.tensors(op.outs)
    detour.write(out, call.apply(direct).to(out.dtype))
    return out


def prepared(call: Call, count: int, keywords: Collection[str]) -> Kernel | None:
    """What is left of `serve` for the calls with this one's fingerprint, or None if it is more than a formula.

    It takes the arguments as the dispatcher gave them: the first `count`, and the `keywords`.
    """
    op = call.op
    direct, formula, operands = _plan(op)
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
