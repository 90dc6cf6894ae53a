"""Serving a call by another call of the same op, which the backend gets right."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from autoshim._torch.dispatch import Kernel
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.routing.routes import meta, results

#: Another call that computes the same, and how to turn its results into the original's.
Variant = tuple[Call, Callable[[Any], Any]]


def plan(call: Call, rule: Rule, variants: Callable[[Call], Iterable[Variant]]) -> Kernel:
    """Plan the first variant of the functional call that the rule does not match, and so is free of the fault."""
    functional = call.as_functional()
    if functional is None:
        raise Unservable("the op has no functional form")
    backend, op, needs_grad, chosen = call.backend, functional.op, call.needs_grad, None

    def escapes(variant: Call) -> bool:
        # A copy made below autograd loses `requires_grad`. Keep it, so that the rule still matches.
        variant.needs_grad = needs_grad
        return not (rule.conditions and rule.matches(variant))

    def compute(*args: Any, **kwargs: Any) -> Any:
        nonlocal chosen
        for position, (variant, restore) in enumerate(variants(Call(backend, op, args, kwargs))):
            if position == chosen or (chosen is None and escapes(variant)):
                chosen = position
                return restore(variant.run())
        raise Unservable("no equivalent call escapes the rule")

    return results.through_functional(call, meta.in_result_dtypes(functional, compute))
