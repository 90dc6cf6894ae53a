"""The decorator of formulas and corrections."""

from __future__ import annotations

from collections.abc import Callable

from autoshim.dispatch.implementations import Condition, F, Kind, implements


def rewrite(
    *overloads: str, when: Condition | None = None, backend: str | None = None, fault: str = ""
) -> Callable[[F], F]:
    kind = Kind.COMPLEX_FORMULA if getattr(when, "__name__", "") == "is_complex" else None
    return implements(*overloads, backend=backend, when=when, reason=fault, kind=kind)
