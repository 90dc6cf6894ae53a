"""From the causes of an op's failures to rules: each gets the route that mends it and stays on the device the most."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from autoshim import ops, rewrites
from autoshim.call import dtype_name
from autoshim.diagnosis.infer.clues import as_when, dtypes_of
from autoshim.diagnosis.infer.fit import Cause
from autoshim.diagnosis.infer.study import Specimen, Study, matches
from autoshim.diagnosis.trial import Outcome, Target
from autoshim.diagnosis.worker import Worker
from autoshim.policy import to_toml
from autoshim.policy.values import listed

Table = dict[str, Any]

_MOST_CHECKS = 100
_MOST_UNFIT_DTYPES = 4
_OPENINGS = {"aborted": "Aborts: ", "hung": "Hangs: ", "raised": "Raises ", "wrong": "Gives a "}


class _Merit(NamedTuple):
    on_device: float  #: The share of the calls that a route keeps there.
    unfit: list[str]  #: The dtypes that it gets wrong, which must go to the CPU instead.


def rules_for(study: Study, worker: Worker, target: Target, evidence: str) -> list[str]:
    """The op's rules as TOML, in order: those for the CPU first, as they are right for whatever else is wrong too."""
    causes, others = study.causes()
    covered = {cause: [s for s in study.specimens if matches(cause, s)] for cause in causes}
    on_cpu = {cause: _table(study.label, cause, specimens, evidence) for cause, specimens in covered.items()}
    exceptions: list[Table] = []
    on_device: list[Table] = []

    def with_rule(table: Table) -> Target:
        """A rule is checked in the place that it will have, so that it answers for the calls which it shares."""
        tables = [*on_cpu.values(), *exceptions, *_placed(table, on_device)]
        return dataclasses.replace(target, draft="".join(map(to_toml, tables)) + target.draft)

    for cause, specimens in covered.items():
        table = on_cpu.pop(cause)
        specimens.sort(key=lambda specimen: (not specimen.is_original, not specimen.failed))
        # A call that has another fault as well says nothing about this one's route.
        checks = [s for s in specimens if s.is_original or not any(matches(c, s) for c in (*on_cpu, *others))]
        is_checkable = not any(specimen.needs_its_data for specimen in specimens)
        best, merit = "cpu", _Merit(0, [])
        for route in _routes(study.label) if is_checkable else ():
            found = _merit(checks[:_MOST_CHECKS], worker, with_rule(table | {"route": route}), route)
            if found.on_device > merit.on_device:
                best, merit = route, found
            if merit.on_device > 0.9:
                break
        if best != "cpu":
            on_device = _placed(table | {"route": best}, on_device)
            if merit.unfit:
                reason = f"{table['reason']} The {best} route is wrong for this dtype."
                exceptions.append(table | {"when": table["when"] | {"dtype": merit.unfit}, "reason": reason})
        # If not even the CPU mends it, the fault lies in the copies or the views.
        elif not is_checkable or specimens[0].attempt(worker, with_rule(table)).status == "right":
            on_cpu[cause] = table
    return [to_toml(table) for table in _with_dtypes_merged([*on_cpu.values(), *exceptions, *on_device])]


def stand_ins_for(round_trips: Mapping[torch.dtype, Outcome], evidence: str) -> dict[torch.dtype, str]:
    """An entry for each dtype that did not survive the way to the device and back."""
    entries = {}
    for dtype, outcome in round_trips.items():
        if outcome.status != "right":
            store = "float32" if dtype.is_floating_point and dtype.itemsize < 4 else "host"
            reason = f"The device cannot hold it. {_symptom(outcome)}"
            table = {"dtype": dtype_name(dtype), "store": store, "reason": reason, "evidence": evidence}
            entries[dtype] = to_toml(table, "stand_in")
    return entries


def _symptom(outcome: Outcome) -> str:
    return f"{_OPENINGS[outcome.status]}{outcome.reason.rstrip('.')}."


def _placed(table: Table, others: list[Table]) -> list[Table]:
    """A rewrite goes last, so that it gets a call only once the other rules have made it an ordinary one."""
    return [*others, table] if table["route"] == "rewrite" else [table, *others]


def _routes(label: str) -> list[str]:
    """A rewrite is tried last, as it leans on kernels other than the one that was studied."""
    return ["reshape", "cast", *(["rewrite"] if rewrites.find(ops.get(label)) else [])]


def _merit(checks: list[Specimen], worker: Worker, target: Target, route: str) -> _Merit:
    unfit: list[str] = []
    kept = []
    for specimen in checks:
        dtypes = [clue.value for clue in dtypes_of(specimen.outline)]
        if not set(unfit).isdisjoint(dtypes):
            continue
        outcome = specimen.attempt(worker, target)
        if outcome.status != "right":
            unusual = [dtype for dtype in dtypes if dtype != "float32"]
            if not unusual or len(unfit) == _MOST_UNFIT_DTYPES:
                return _Merit(0, [])
            unfit.append(unusual[0])
        elif outcome.on_device and any(served.endswith(f" {route}") for served in outcome.routes):
            kept.append(dtypes)
    return _Merit(sum(set(unfit).isdisjoint(dtypes) for dtypes in kept) / max(len(checks), 1), unfit)


def _table(label: str, cause: Cause, specimens: list[Specimen], evidence: str) -> Table:
    seen = [(s, s.outcome) for s in specimens if s.outcome and s.outcome.status in _OPENINGS]
    reason = "Like other calls that kill the process."
    if seen:
        counts = Counter(s.outcome.status for s in specimens if s.outcome)
        counts["aborted"] += counts["untried"]
        example, outcome = min(
            seen, key=lambda pair: (-counts[pair[1].status], not pair[0].is_original, len(str(pair[0].replay.call)))
        )
        call = str(example.replay.call).removeprefix("aten::")
        reason = f"{_OPENINGS[outcome.status]}{outcome.reason.rstrip('.')}. Seen in {call}."
    return {"op": label, "when": as_when(cause), "route": "cpu", "reason": reason, "evidence": evidence}


def _with_dtypes_merged(tables: list[Table]) -> list[Table]:
    """One rule for all those that differ only in their dtype."""
    merged: dict[str, Table] = {}
    for table in tables:
        when = table["when"]
        first = merged.setdefault(repr((table["route"], sorted({**when, "dtype": "dtype" in when}.items()))), table)
        if first is not table and "dtype" in when:
            first["when"]["dtype"] = sorted({*listed(first["when"]["dtype"]), *listed(when["dtype"])})
    return list(merged.values())
