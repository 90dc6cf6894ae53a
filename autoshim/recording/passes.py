"""Passes that drop the steps of a recording which a replay can do without."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from autoshim.recording.steps import Kind, Step, Value, values_in


def checking_once(steps: list[Step]) -> Iterator[Step]:
    """Drop the repeated checks of a tensor that has not been written in between, such as a position in a cache."""
    checks: list[Step] = []
    for step in steps:
        if step.kind == Kind.CHECK:
            if step in checks:
                continue
            checks.append(step)
        elif step.kind == Kind.CALL and step.writes is None:
            checks = []
        elif step.kind == Kind.LAUNCH:
            written = {each.layout.buffer for each in (step.operands if step.writes is None else step.writes)}
            checks = [each for each in checks if written.isdisjoint(value.layout.buffer for value in each.operands)]
        yield step


def needed(steps: list[Step], results: list[Value]) -> list[Step]:
    """Drop the steps that only make or write what nothing reads, such as a norm's statistics in inference."""
    used, kept = set(results), []
    read = {value.owner for value in results}
    # The result of an ordinary call may be a view of its operand, and so show what is written there later.
    read.update(value.owner for step in steps if step.kind == Kind.CALL for value in step.operands)
    for step in reversed(steps):
        made = list(values_in([step.results]))
        has_effect = step.kind in (Kind.LAUNCH, Kind.CHECK, Kind.CALL) and (
            step.writes is None
            or any(each.owner in read or each.owner.kind in (Kind.INPUT, Kind.CALL) for each in step.writes)
        )
        if has_effect or not used.isdisjoint(made):
            kept.append(step)
            used.update(operands := step.operands)
            read.update(value.owner for value in operands)
    return kept[::-1]


def without_copies(steps: list[Step], results: list[Value]) -> list[Step]:
    """Drop the copy that ends an in-place formula such as `relu_`, if nothing else can see the overwritten tensor.

    The launch before the copy then gives its result the destination's name.
    """
    uses = Counter([*results, *(value for step in steps for value in step.operands)])
    aliased: set[Value] = set()
    kept: list[Step] = []
    for step in steps:
        if step.kind in (Kind.VIEW, Kind.CALL):
            aliased.update(value.owner for value in step.operands)
        elif step.is_copy and kept and kept[-1].results is step.args[0]:
            source, destination = step.args[:2]
            if uses[source] == 1 and destination not in aliased and _can_replace(source, destination):
                kept[-1] = kept[-1]._replace(results=destination)
                continue
        kept.append(step)
    return kept


def _can_replace(new: Value, old: Value) -> bool:
    """Whether both are tensors that a kernel allocated, with one layout."""
    is_alike = type(old) is Value and new.layout._replace(buffer=None) == old.layout._replace(buffer=None)
    return is_alike and new.kind == old.kind == Kind.LAUNCH and new.device == old.device
