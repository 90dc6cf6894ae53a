"""The table of autoshim's implementations of ops.

Every kind is registered with `@implements`, and takes its op's arguments in the schema's order, defaults filled in. It
raises `Unservable` to decline a call, and then the next candidate is tried. Any other exception reaches the program.
"""

from __future__ import annotations

import bisect
import enum
import functools
import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import Call

F = TypeVar("F", bound=Kernel)

#: A test of a call. Its result is cached with the plan, so it may not depend on a tensor's data. `explain` prints its
#: docstring.
Condition = Callable[[Call], bool]


class Kind(enum.IntEnum):
    """The kinds of implementation, in order of priority."""

    #: A device kernel of autoshim's own. It comes before the shipped rules, since it has none of the faults that they
    #: avoid.
    KERNEL = enum.auto()
    #: A formula for one backend, which may call that backend's faulty kernel through `natively`.
    CORRECTION = enum.auto()
    #: A formula from other ops, for any backend. It returns new tensors, from which the route derives the in-place and
    #: `out=` variants. A formula for an in-place overload must write its operand last.
    FORMULA = enum.auto()
    #: A formula for calls with complex numbers. Other formulas are never given such calls.
    COMPLEX_FORMULA = enum.auto()
    #: A replacement for the backend's own kernel, such as a view that aliases correctly. It cannot decline.
    OVERRIDE = enum.auto()


@dataclass(frozen=True, eq=False)
class Implementation:
    op: str  #: An overload, such as `aten::lerp.Scalar`.
    kernel: Kernel
    kind: Kind
    backend: str | None = None  #: The name of the backend that it is for, or None for any.
    when: Condition | None = None
    #: What is wrong with the backend's kernel. A correction that gives a reason needs no rule in a policy.
    reason: str = ""

    @property
    def source(self) -> str:
        """The file that defines it, within the package."""
        function = getattr(self.kernel, "func", self.kernel)
        return function.__module__.removeprefix("autoshim.").removeprefix("backends.").replace(".", "/") + ".py"

    @property
    def condition(self) -> str:
        """`when` in words. Empty if there is none."""
        if self.when is None:
            return ""
        name = getattr(self.when, "__name__", "<lambda>").replace("<lambda>", "some calls").replace("_", " ").strip()
        summary = inspect.getdoc(self.when) if inspect.isfunction(self.when) else None
        return summary.partition("\n")[0].rstrip(".") if summary else name

    def accepts(self, call: Call) -> bool:
        """Whether this implementation applies to a call of its op, or of an in-place or `out=` variant."""
        if call.op.name != self.op:
            call = call.as_functional() or call
        is_for_its_numbers = (self.kind == Kind.COMPLEX_FORMULA) == call.is_complex
        return is_for_its_numbers and (self.when is None or self.when(call))


#: By overload, in order of `Kind`. Within a kind, one with a condition precedes one without.
TABLE: defaultdict[str, list[Implementation]] = defaultdict(list)


def implements(
    *overloads: str,
    backend: str | None = None,
    when: Condition | None = None,
    reason: str = "",
    kind: Kind | None = None,
) -> Callable[[F], F]:
    """Register a function for overloads such as `lerp.Scalar` or `roll`. By default it is a formula or a correction."""
    kind = kind or (Kind.CORRECTION if backend else Kind.FORMULA)

    def register(function: F) -> F:
        for overload in overloads:
            op = (overload if "::" in overload else f"aten::{overload}").removesuffix(".default")
            if any((other.kind, other.backend, other.when) == (kind, backend, when) for other in TABLE[op]):
                raise ValueError(f"{overload} has two implementations for the same calls: give one a `when`")
            new = Implementation(op, function, kind, backend, when, reason)
            bisect.insort(TABLE[op], new, key=lambda each: (each.kind, each.when is None))
        return function

    return register


@functools.cache
def load(package: ModuleType) -> None:
    """Import a package's modules, which runs their decorators. It is called at first use, to keep `enable()` quick."""
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
