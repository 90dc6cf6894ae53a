"""Turning the causes of an op's failures into rules. Each gets the route that fixes most calls on the device."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autoshim.diagnosis.isolation.trial import Outcome, Target
from autoshim.diagnosis.isolation.worker import Worker
from autoshim.diagnosis.learn.fit import Cause
from autoshim.diagnosis.learn.predicates import as_when, dtypes_of
from autoshim.diagnosis.learn.samples import Outcomes, Sample, causes_in, try_safely
from autoshim.diagnosis.learn.search import Search
from autoshim.ops.call import dtype_name
from autoshim.policy import to_toml
from autoshim.policy.values import listed

_MAX_PASSES = 4
_CALLS_SCORED = 10  # How many failing calls are run to choose a route.
_MAX_CHECKS = 100  # The most calls on which the chosen route is then checked.
_OPENINGS = {"aborted": "Avoids a crash: ", "hung": "Avoids a hang: ", "raised": "Avoids ", "wrong": "Avoids a "}
# The order of rules by route. `cpu` is always right, so it is first. `rewrite` is last, after any reshape or cast.
_ROUTE_ORDER = {"cpu": 0, "reshape": 1, "cast": 1, "rewrite": 2}


class _Rule(NamedTuple):
    cause: Cause
    route: str
    reason: str = ""


def rules_for(search: Search, worker: Worker, target: Target, evidence: str) -> list[str]:
    """The op's rules as TOML, in order. Each was checked, except for faults that made-up values cannot reproduce."""
    rule_set = _RuleSet(search, worker, target)
    for sample, outcome in search.irreproducible.items():
        # This fault depends on the data, so variations with made-up values cannot narrow it beyond the dtype.
        rule_set.add(_Rule(frozenset(dtypes_of(sample.on_meta)[:1]), "cpu", _reason({sample: outcome})))
    causes, preface = search.causes(), ""
    for _ in range(_MAX_PASSES):
        if not [cause for i, cause in enumerate(causes) if rule_set.add_for(cause, causes[i + 1 :], preface)]:
            break
        # A route can fail too, as when a rewrite calls another faulty kernel. Look for those failures' causes.
        causes, preface = rule_set.remaining_causes(), "The later rules do not fix this. "
    tables = _with_dtypes_merged([_table(search.label, rule) for rule in rule_set.rules])
    return [to_toml(table | {"evidence": evidence}) for table in tables]


def stand_ins_for(round_trips: Mapping[torch.dtype, Outcome], evidence: str) -> dict[torch.dtype, str]:
    """A `stand_in` entry for each dtype whose copy to the device and back failed."""
    entries = {}
    for dtype, outcome in round_trips.items():
        if outcome.status != "right":
            store = "float32" if dtype.is_floating_point and dtype.itemsize < 4 else "host"
            reason = f"The device cannot hold it. {_symptom(outcome)}"
            table = {"dtype": dtype_name(dtype), "store": store, "reason": reason, "evidence": evidence}
            entries[dtype] = to_toml(table, "stand_in")
    return entries


class _RuleSet:
    """The rules found so far, and the outcome of each of the search's calls under those rules."""

    def __init__(self, search: Search, worker: Worker, target: Target) -> None:
        self.rules: list[_Rule] = []
        self._search, self._worker, self._target = search, worker, target
        self._outcomes = dict(search.outcomes)

    def add_for(self, cause: Cause, later: Sequence[Cause], preface: str) -> bool:
        """Add a rule for a cause, if any route fixes it. Calls that match a `later` cause are left for that rule."""
        covered = [s for s in self._outcomes if s.matches(cause) and not any(map(s.matches, later))]
        failures = {s: self._outcomes[s] for s in covered if self._outcomes[s].status != "right"}
        plainest = sorted(failures, key=lambda s: (len(s.edge_cases), not s.is_original))
        route = self._best_route(cause, plainest[:_CALLS_SCORED]) if failures else None
        if route is not None:
            self.add(_Rule(cause, route, preface + _reason(failures)), covered)
        return route is not None

    def add(self, rule: _Rule, covered: Sequence[Sample] = ()) -> None:
        """Add a rule, and rerun the `covered` calls under it to update their outcomes."""
        self.rules = self._with(rule)
        if rule.route == "cpu":
            self._outcomes = {s: outcome for s, outcome in self._outcomes.items() if not s.matches(rule.cause)}
            return
        for sample in covered:
            del self._outcomes[sample]
        checks = sorted(filter(self._is_wanted, covered), key=lambda s: not s.is_original)[:_MAX_CHECKS]
        passed = {s: outcome for s, outcome in self._outcomes.items() if outcome.status == "right"}
        self._outcomes |= try_safely(checks, passed, self._worker, self._under(self.rules), self._search.max_crashes)

    def remaining_causes(self) -> list[Cause]:
        return causes_in(self._outcomes, self._is_wanted)

    def _is_wanted(self, sample: Sample) -> bool:
        """Whether the rules must get a sample right. That includes every sample that passed without them."""
        return self._search.thorough or sample.is_original or self._search.outcomes[sample].status == "right"

    def _best_route(self, cause: Cause, failures: Sequence[Sample]) -> str | None:
        best, most = None, 0
        for route in ("reshape", "cast", "rewrite") if self._search.has_rewrite else ("reshape", "cast"):
            if not any((other.cause, other.route) == (cause, route) for other in self.rules):
                if (kept := self._score(_Rule(cause, route), failures)) > most:
                    best, most = route, kept
                if most == len(failures):
                    break
        # Fall back to `cpu` if that fixes the call. If it does not, the fault is in a copy or a view.
        if not best and failures[0].attempt(self._worker, self._under([_Rule(cause, "cpu")])).status == "right":
            return "cpu"
        return best

    def _score(self, rule: _Rule, failures: Sequence[Sample]) -> int:
        """How many of the failures the rule fixes on the device; 0 if it leaves most of them failing."""
        target = self._under(self._with(rule))
        kept = unfixed = 0
        for sample in failures:
            outcome = sample.attempt(self._worker, target)
            served = any(route.endswith(f" {rule.route}") for route in outcome.routes)  # A route may decline.
            kept += outcome.status == "right" and bool(outcome.on_device) and served
            unfixed += outcome.status != "right"
            if 2 * unfixed > len(failures):
                return 0
            if outcome.crashed:
                break
        return kept

    def _with(self, rule: _Rule) -> list[_Rule]:
        """The rules in order with a new one added, less those that it makes unreachable."""
        others = [other for other in self.rules if not (rule.route == "cpu" and rule.cause <= other.cause)]
        return sorted([rule, *others], key=lambda each: _ROUTE_ORDER[each.route])

    def _under(self, rules: Sequence[_Rule]) -> Target:
        drafts = [to_toml(_table(self._search.label, rule)) for rule in rules]
        return dataclasses.replace(self._target, draft="".join(drafts) + self._target.draft)


def _table(label: str, rule: _Rule) -> dict[str, Any]:
    return {"op": label, "when": as_when(rule.cause), "route": rule.route, "reason": rule.reason}


def _symptom(outcome: Outcome) -> str:
    return f"{_OPENINGS[outcome.status]}{outcome.reason.rstrip('.')}."


def _reason(failures: Outcomes) -> str:
    """The commonest symptom, with the simplest call that showed it."""
    counts = Counter[str]("aborted" if outcome.status == "untried" else outcome.status for outcome in failures.values())
    seen = [sample for sample, outcome in failures.items() if outcome.status != "untried"]
    if not seen:
        return "Avoids calls like others that kill the process."

    def plainness(sample: Sample) -> tuple[int, ...]:
        rarity = -counts[failures[sample].status]
        return rarity, len(sample.edge_cases), not sample.is_original, len(str(sample.replay.call))

    example = min(seen, key=plainness)
    return f"{_symptom(failures[example])} Seen in {str(example.replay.call).removeprefix('aten::')}."


def _with_dtypes_merged(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One rule for all those that differ only in their dtype."""
    merged: dict[str, dict[str, Any]] = {}
    for table in tables:
        when = table["when"]
        first = merged.setdefault(repr((table["route"], sorted({**when, "dtype": "dtype" in when}.items()))), table)
        if first is not table and "dtype" in when:
            first["when"]["dtype"] = sorted({*listed(first["when"]["dtype"]), *listed(when["dtype"])})
    return list(merged.values())
