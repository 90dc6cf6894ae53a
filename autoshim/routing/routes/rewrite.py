"""The rewrite route: the same result from other ops that the device does have."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoshim import rewrites
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.implementations import Implementation
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing.routes import empties, meta, results


def plan(call: Call, formulas: Sequence[Implementation]) -> Kernel:
    """Plan a call by a formula for its own overload, or else by one for its functional variant."""
    op, functional, is_empty = call.op, call.as_functional(), call.has_empty_operand
    if call.in_place_form and not is_empty and (in_place := _in_place(call, call.in_place_form)):
        return in_place
    direct = None if functional is call or is_empty else _as_one_kernel(op, formulas)
    if direct is not None and op.outs:  # A factory, whose formula learns its dtype and device from `out=`.
        return functools.partial(_into_out, direct)
    if direct is not None:
        meta.result_dtypes(call)
        return direct
    if functional is None:
        raise Unservable
    if (compute := empties.plan(functional) if is_empty else _as_one_kernel(functional.op, formulas)) is None:
        raise Unservable
    return results.through_functional(call, meta.in_result_dtypes(functional, compute))


def _in_place(call: Call, op: Op) -> Kernel | None:
    """The in-place formula for an `out=` call made by an in-place op, or None. It saves a copy."""
    arguments = {name: value for name, value in call.arguments.items() if name not in call.op.outs}
    formula = _as_one_kernel(op, rewrites.find(Call(call.backend, op, (), arguments)))
    if formula is None:
        return None
    (out,) = call.op.outs
    return lambda *args, **kwargs: formula(*args, **{name: value for name, value in kwargs.items() if name != out})


def _into_out(formula: Kernel, /, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    results.deliver([out], [formula(*args, out=out, **kwargs).to(out.dtype)])
    return out


def _as_one_kernel(op: Op, formulas: Sequence[Implementation]) -> Kernel | None:
    """A kernel that tries an overload's formulas in turn."""
    if not (kernels := [each.kernel for each in formulas if each.op == op.name]):
        return None
    *preferred, last = kernels

    def kernel(*args: Any, **kwargs: Any) -> Any:
        for formula in preferred:
            with contextlib.suppress(Unservable):
                return formula(*args, **kwargs)
        return last(*args, **kwargs)

    return op.with_defaults(kernel if preferred else last)
