"""The table of rewrites.

A rewrite takes its op's arguments as the schema orders them, defaults filled in, and returns new tensors. The route
has checked the call, casts the results to the right dtype, and derives the in-place and `out=` forms. A rewrite that
is registered for an in-place overload writes by itself, and last. One that cannot serve a call raises `Unservable`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from autoshim._torch.dispatch import Kernel

REWRITES: dict[str, Kernel] = {}

F = TypeVar("F", bound=Kernel)


def rewrite(*overloads: str) -> Callable[[F], F]:
    """Register a function for overloads such as `lerp.Scalar` or `roll`."""

    def register(function: F) -> F:
        for overload in overloads:
            name = overload if "::" in overload else f"aten::{overload}"
            if REWRITES.setdefault(name, function) is not function:
                raise ValueError(f"{name} has two rewrites")
        return function

    return register
