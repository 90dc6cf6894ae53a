"""Combo kernels: one launch for several that do not depend on each other, such as a layer's three projections.

A driver takes about as long to enqueue a kernel as a GPU takes to run a small one. Each subkernel gets its own range of
work-groups. In a recording, every offset and number is fixed, so the struct is packed only once.
"""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from autoshim.backends.dlprim.kernels.subkernels import Subkernel, enqueuer
from autoshim.errors import Unservable
from autoshim.recording.steps import Kind, Step, Value

_MOST_SUBKERNELS = 4
_MOST_WAITING = 3  # A launch may join one of this many earlier kernels.
_LARGE_BYTES = 1 << 20  # A launch with so large a result does not move, since that would raise the peak memory.


class Member(NamedTuple):
    step: Step
    subkernel: Subkernel
    used: set[Value]  #: The owners of its operands.
    written: set[Value]

    def commutes_with(self, other: Member) -> bool:
        return self.written.isdisjoint(other.used) and self.used.isdisjoint(other.written)


def combine(steps: Iterable[Step]) -> Iterator[Step]:
    """Move each launch up to the earliest combo kernel that it can join. Allocations and views wait until needed."""
    waiting: list[list[Member]] = []
    allocations: dict[Value, Step] = {}
    views: list[Step] = []

    def postponed() -> Iterator[Step]:
        yield from (*allocations.values(), *views)
        allocations.clear()
        views.clear()

    def launches(kept: int) -> Iterator[Step]:
        while len(waiting) > kept:
            members = waiting.pop(0)
            try:
                launch = _launch(members)
            except Unservable:  # The device cannot run so large a kernel.
                yield from (*postponed(), *(member.step for member in members))
            else:
                yield from (*(allocations.pop(each) for each in launch.operands if each in allocations), launch)

    for step in steps:
        if member := _member(step):
            passed = itertools.takewhile(lambda combo: all(map(member.commutes_with, combo)), reversed(waiting))
            if roomy := [combo for combo in passed if _fit([*combo, member])]:
                roomy[-1].append(member)
            else:
                waiting.append([member])
            yield from launches(_MOST_WAITING)
        elif step.kind == Kind.VIEW:
            views.append(step)
        elif _is_a_small_allocation(step):
            allocations[step.results] = step
        else:
            yield from (*launches(0), *postponed(), step)
    yield from (*launches(0), *postponed())


def _member(step: Step) -> Member | None:
    subkernel: Subkernel | None = getattr(step.kernel, "subkernel", None)
    # The result of an ordinary call may share memory with anything, at any offset.
    if subkernel is None or any(each.owner.kind == Kind.CALL for each in step.operands):
        return None
    used, written = ({step.args[at].owner for at in places} for places in (subkernel.tensors, subkernel.written))
    return Member(step, subkernel, used, written)


def _is_a_small_allocation(step: Step) -> bool:
    layout = step.results.layout if step.kind == Kind.ALLOCATION else None
    return layout is not None and layout.shape.numel() * layout.dtype.itemsize < _LARGE_BYTES


def _fit(members: list[Member]) -> bool:
    parts = [member.subkernel for member in members]
    # Barriers in two branches are valid OpenCL, but PoCL 3.1 compiles them wrongly.
    if len({part.code for part in parts if part.code.has_barriers}) > 1 or len({part.queue for part in parts}) > 1:
        return False
    size = sum(8 * (part.code.buffers + part.code.slots + 1) for part in parts)
    return len(parts) <= _MOST_SUBKERNELS and size <= parts[0].queue.max_argument_bytes


def _launch(members: list[Member]) -> Step:
    members = sorted(members, key=lambda member: member.subkernel.code)  # The code with barriers comes last.
    parts = [member.subkernel for member in members]
    queue, may_fail = parts[0].queue, any(part.code.may_fail for part in parts)
    *starts, groups = itertools.accumulate(part.groups for part in parts)
    # Pass each view's base, so that a replay need not make the view. Pass it once, as each buffer slows the driver.
    used = [step.args[at].owner for step, part, *_ in members for at in part.tensors]
    owners = tuple(dict.fromkeys(used))
    enqueue = enqueuer(queue, tuple(part.code for part in parts), tuple(map(owners.index, used)), groups)
    offsets = [owner.layout.offset * owner.layout.dtype.itemsize for owner in owners]
    slots = b"".join(
        part.pack(*(each.layout.offset if type(each) is Value else each for each in step.args))
        for step, part, *_ in members
    )
    address, rest = (
        queue.address,
        (*[queue.failure.int_ptr] * may_fail, slots + struct.pack(f"<{len(starts)}q", *starts)),
    )

    def launch(*tensors: Tensor) -> None:
        enqueue(*map(operator.sub, map(address, tensors), offsets), *rest)
        if may_fail:
            queue.may_have_failed = True

    return Step(Kind.LAUNCH, launch, owners, {}, None)
