"""The table of formulas.

A formula takes its op's arguments as the schema orders them, defaults filled in, and returns new tensors. The route
has checked the call, casts the results to the right dtype, and derives the in-place and `out=` forms. A formula that
is registered for an in-place overload writes to its operand, as its last step. One that cannot serve a call raises
`Unservable`, and the next is tried. Any other exception is a bug, and reaches the program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call

F = TypeVar("F", bound=Kernel)


class Formula(NamedTuple):
    function: Kernel
    #: Whether it is for a call. The answer is cached with the call's plan, so it may not depend on a tensor's data.
    when: Callable[[Call], bool] | None
    #: The folder of the backend whose kernel it corrects, or None for a formula that suits any backend.
    backend: str | None
    #: What is wrong with that kernel. A correction that says so needs no rule: it takes the calls that `when` is for.
    fault: str = ""


#: By overload, in the order in which they are tried: corrections first, and then those with a condition.
FORMULAS: defaultdict[str, list[Formula]] = defaultdict(list)


def rewrite(
    *overloads: str, when: Callable[[Call], bool] | None = None, backend: str | None = None, fault: str = ""
) -> Callable[[F], F]:
    """Register a formula for overloads such as `lerp.Scalar` or `roll`."""

    def register(function: F) -> F:
        for overload in overloads:
            formulas = FORMULAS[(overload if "::" in overload else f"aten::{overload}").removesuffix(".default")]
            if any((other.when, other.backend) == (when, backend) for other in formulas):
                raise ValueError(f"{overload} has two formulas for the same calls: give one a `when`")
            formulas.append(Formula(function, when, backend, fault))
            formulas.sort(key=lambda formula: (formula.backend is None, formula.when is None))
        return function

    return register
