"""From calls that failed to the narrowest rules that mend them.

A `Study` tries `variants` of the calls in a worker, `fit` finds the `clues` that set the failures apart, and `remedy`
gives each such cause a route and checks it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from autoshim import ops
from autoshim.diagnosis.learn.remedy import rules_for, stand_ins_for
from autoshim.diagnosis.learn.study import Study
from autoshim.diagnosis.trial import Fault, Target, round_trip

__all__ = ["Fault", "Study", "by_op", "learn", "rules_for", "stand_ins_for"]

_HELD_BY_ANY_DEVICE = {torch.float32, torch.int64, torch.bool}
# Of the plumbing, a route can serve only those that make a new tensor from one other.
_ROUTABLE_PLUMBING = ("clone", "_to_copy")


def learn(faults: Sequence[Fault], target: Target) -> list[str]:
    """Policy entries, as TOML and in order, that were seen to mend these faults. Empty if nothing does."""
    target = dataclasses.replace(target, retry=False)
    with target.worker() as worker:
        unusual = {dtype for fault in faults for dtype in _dtypes(fault)} - _HELD_BY_ANY_DEVICE
        unheld = stand_ins_for({d: round_trip(d, worker, target) for d in sorted(unusual, key=str)}, "learned")
        entries = list(unheld.values())
        for label, group in by_op(fault for fault in faults if unheld.keys().isdisjoint(_dtypes(fault))).items():
            study = Study(label, thorough=False)
            study.add(group, worker, target)
            entries += rules_for(study, worker, target, "learned")
    return entries


def by_op(faults: Iterable[Fault]) -> dict[str, list[Fault]]:
    """The faults that a rule could mend, by the name that such a rule would give their op."""
    groups = defaultdict(list)
    for fault in faults:
        op = ops.find(fault.call.op) if fault.call.op.startswith("aten::") else None  # Workers load no other library.
        if op and (not op.is_plumbing or op.family in _ROUTABLE_PLUMBING):
            groups[op.label].append(fault)
    return groups


def _dtypes(fault: Fault) -> set[torch.dtype]:
    named = {value for value in fault.call.arguments.values() if isinstance(value, torch.dtype)}
    return named | {tensor.dtype for tensor in fault.call.tensors}
