"""The single conditions from which a rule's `when` can be built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from autoshim.ops.call import Call, dtype_name
from autoshim.policy import conditions

# The flags that are true of most calls. A flag's usual value rarely explains a fault, so it gets a high cost.
_ORDINARILY_TRUE = ("contiguous", "contiguous_out")
_ALL_RANKS = range(10)


@dataclass(frozen=True)
class Predicate:
    """One condition: `("min_rank",), 6` or `("arg", "keepdim", "is"), True`."""

    path: tuple[str, ...]
    value: Any
    cost: float  #: The higher it is, the less likely the condition is to be a fault's real cause.

    def holds(self, call: Call) -> bool:
        try:
            return self._condition(call)
        # A random variation may have invalid arguments.
        except (ArithmeticError, LookupError, RuntimeError, ValueError):
            return False

    @cached_property
    def _condition(self) -> conditions.Condition:
        return conditions.parse(as_when([self]))[0]


#: The edge cases in which kernels tend to crash the process.
EDGE_CASES = (
    Predicate(("min_rank",), 6, 2),
    *(Predicate((name,), True, 2) for name in ("zero_dim", "empty", "empty_out", "negative_dim", "scalar_first")),
)


def as_when(predicates: Iterable[Predicate]) -> dict[str, Any]:
    """The `when` table under which all the predicates hold."""
    when: dict[str, Any] = {}
    for predicate in sorted(predicates, key=lambda predicate: (predicate.path[0] == "arg", predicate.path)):
        table = when
        for key in predicate.path[:-1]:
            table = table.setdefault(key, {})
        table[predicate.path[-1]] = predicate.value
    for name, tests in when.get("arg", {}).items():
        if tests.keys() == {"is"}:
            when["arg"][name] = tests["is"]
    return when


def candidates_for(call: Call) -> Iterator[Predicate]:
    """The conditions that might set this call apart from others of its op. Not all of them hold for it."""
    for rank in _ALL_RANKS:
        yield Predicate(("min_rank",), rank + 1, 6 if rank == 0 else 4 if rank < 4 else 2)
        yield Predicate(("max_rank",), rank, 2 if rank == 0 else 4)
    for name in conditions.FLAGS:
        for value in (True, False):
            if value or name != "empty":  # `empty = false` would fit nearly every fault.
                yield Predicate((name,), value, 6 if value == (name in _ORDINARILY_TRUE) else 2)
    yield from dtypes_of(call)
    yield from (Predicate(("dtype",), group, 2.5) for group in ("floating", "integer", "complex"))
    for parameter in call.op.parameters:
        if not parameter.is_out:
            for test, value in _tests_of(parameter.name, call):
                yield Predicate(("arg", parameter.name, test), value, 3)


def dtypes_of(call: Call) -> list[Predicate]:
    tensors = [tensor for tensor in call.operands if not tensor.is_cpu] or call.tensors(call.op.outs)
    return [Predicate(("dtype",), dtype_name(tensor.dtype), 2) for tensor in tensors]


def _tests_of(name: str, call: Call) -> Iterator[tuple[str, Any]]:
    value = call.arguments[name]
    yield from (("given", True), ("given", False))
    if isinstance(value, Tensor):
        if len(call.inputs) > 1:
            yield from (("dtype", dtype_name(value.dtype)), ("min_rank", value.dim()), ("max_rank", value.dim()))
    elif isinstance(value, bool | str):
        yield "is", value
    elif isinstance(value, int | float | list) and name not in ("dim", "dims", "output_size", "input_size"):
        # Test only 0 and 1, which often select a code path. A rule on any other number would overfit one sample.
        yield from (("is", 0), ("is", 1), ("not", 0), ("not", 1), ("below", 0), ("above", 1))
