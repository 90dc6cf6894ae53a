"""From a program's failed calls to the narrowest policy entries that fix them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from autoshim import ops
from autoshim.diagnosis.isolation.trial import Fault, Target, round_trip
from autoshim.diagnosis.isolation.worker import Crashed, WorkerError
from autoshim.diagnosis.learn.rules import rules_for, stand_ins_for
from autoshim.diagnosis.learn.search import Search
from autoshim.policy import to_toml
from autoshim.reporting import progress
from autoshim.routing import retry

_HELD_BY_ANY_DEVICE = {torch.float32, torch.int64, torch.bool}
# The only memory ops that a route can serve: each makes a new tensor from one other.
_ROUTABLE_MEMORY_OPS = ("clone", "_to_copy")


class Learner:
    """Proposes the narrowest entries for a fault. If the fault recurs in a later run, it proposes a `cpu` rule."""

    def __init__(self) -> None:
        self.searched: set[str] = set()  #: The calls for which a search has already run.

    def entries(self, faults: Sequence[Fault], target: Target) -> list[str]:
        """Policy entries as TOML, in order."""
        new = [fault for fault in faults if str(fault.call) not in self.searched]
        self.searched.update(str(fault.call) for fault in new)
        narrowest = []
        if new:
            # Ignore a crash of the search, since a call can crash the CPU's kernel too.
            with contextlib.suppress(Crashed, WorkerError), progress.waiting("Trying similar calls"):
                narrowest = learn(new, target)
        # Give each unfixed fault a `cpu` rule, except one that raised: that may be the program's own mistake.
        unfixed = [fault for fault in faults if fault.status != "raised" and not (narrowest and fault in new)]
        return narrowest + list(filter(None, map(_cpu_rule, unfixed)))


def learn(faults: Sequence[Fault], target: Target) -> list[str]:
    """Policy entries, as TOML and in order, that were seen to fix these faults. Empty if nothing does."""
    target = dataclasses.replace(target, retry=False)
    with target.worker() as worker:
        unusual = {dtype for fault in faults for dtype in _dtypes(fault)} - _HELD_BY_ANY_DEVICE
        unheld = stand_ins_for({d: round_trip(d, worker, target) for d in sorted(unusual, key=str)}, "learned")
        entries = list(unheld.values())
        for label, group in by_op(fault for fault in faults if unheld.keys().isdisjoint(_dtypes(fault))).items():
            search = Search(label, thorough=False)
            search.add(group, worker, target)
            entries += rules_for(search, worker, target, "learned")
    return entries


def by_op(faults: Iterable[Fault]) -> dict[str, list[Fault]]:
    """Group the faults that a rule could fix by their op's label."""
    groups = defaultdict(list)
    for fault in faults:
        # Only ATen ops can be searched, since workers import no other library.
        op = ops.find(fault.call.op) if fault.call.op.startswith("aten::") else None
        if op and (not op.is_memory_op or op.family in _ROUTABLE_MEMORY_OPS):
            groups[op.label].append(fault)
    return groups


def _dtypes(fault: Fault) -> set[torch.dtype]:
    named = {value for value in fault.call.arguments.values() if isinstance(value, torch.dtype)}
    return named | {tensor.dtype for tensor in fault.call.tensors}


def _cpu_rule(fault: Fault) -> str | None:
    """A `cpu` rule for a fault that the search could not reproduce or fix. None for an op that cannot be rerouted."""
    call = fault.call.on_meta()
    if call.op.is_view or call.op.family.startswith("empty"):  # No route can replace these.
        return None
    reason = f"{'Avoids a wrong result' if fault.status == 'wrong' else 'Avoids a crash'}: {fault.reason}"
    return to_toml(retry.cpu_entry(call, reason))
