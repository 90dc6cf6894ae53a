"""Measure, trace the failures to kernels, learn rules for them, and measure again, until nothing more can be fixed."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from autoshim.diagnosis.isolation.trial import Fault, Target, trace
from autoshim.diagnosis.learn.learner import by_op
from autoshim.diagnosis.learn.rules import rules_for, stand_ins_for
from autoshim.diagnosis.learn.search import Search
from autoshim.diagnosis.probe.measure import Suite, WorkerPair
from autoshim.diagnosis.probe.results import Key, Result, Results

_MAX_ROUNDS = 12
_MAX_TRACES = 3  # The most traces of one sample, which can hit several faults.
_TRACES_PER_KIND = 2  # Traces for each op and kind of failure in a round. Their rules fix most similar failures.
_FAILED_TRACES_PER_KIND = 4


class RuleFinder:
    def __init__(self, suite: Suite, target: Target) -> None:
        self._suite = suite
        self._target = target
        self._stand_ins: list[str] = []
        self._searches: dict[str, Search] = {}
        self._rules: dict[str, list[str]] = {}
        self._traces: Counter[Key] = Counter()
        self._failed_traces: Counter[tuple[str, str]] = Counter()

    @property
    def entries(self) -> list[str]:
        """What has been learned so far, as TOML."""
        return [*self._stand_ins, *(rule for label in sorted(self._rules) for rule in self._rules[label])]

    def run(self, known: Results) -> list[Result]:
        """Learn the entries, and return every sample's result with all of them in force."""
        suite = self._suite
        # Skip an op's remaining samples after a few crashes: each costs seconds, and one rule prevents most.
        results = suite.run(self._target, known, crashes_per_op=1)
        self._stand_ins = list(stand_ins_for(suite.round_trips(self._target), "probed").values())
        known = known.copy()
        checked: list[str] = []  # The entries with which every sample was last run.
        for number in range(_MAX_ROUNDS):
            if suspects := self._to_trace(results):
                self._learn(suspects)
                results = suite.run(self._drafted(), known, self._is_open, crashes_per_op=2**number)
                continue
            if self.entries != checked:  # Run every sample again: a new rule can break one that passed.
                known, checked = Results(), self.entries
            results = suite.run(self._drafted(), known)
            if not self._to_trace(results):
                return results
        return suite.run(self._drafted(), Results())

    def _drafted(self, without: str = "") -> Target:
        left_out = self._rules.get(without, [])
        return dataclasses.replace(self._target, draft="".join(e for e in self.entries if e not in left_out))

    def _is_open(self, result: Result) -> bool:
        """Whether a result shows a fault that may yet be fixed."""
        has_given_up = self._failed_traces[result.op, result.kind] >= _FAILED_TRACES_PER_KIND
        return result.shows_fault and self._traces[result.key] < _MAX_TRACES and not has_given_up

    def _to_trace(self, results: Sequence[Result]) -> list[Result]:
        kinds = defaultdict(list)
        for result in filter(self._is_open, results):
            kinds[result.op, result.kind].append(result)
        # Trace only one crash of each kind: crashes often share a cause, and cost more to trace than wrong values.
        return [r for alike in kinds.values() for r in alike[: 1 if alike[0].crashed else _TRACES_PER_KIND]]

    def _learn(self, suspects: Sequence[Result]) -> None:
        pool, target = self._suite.pool, self._drafted()

        def blame(workers: WorkerPair, result: Result) -> Fault | None:
            solved = workers.solve(*result.key)
            return trace(workers.device, target, solved[1]) if solved else None

        faults = pool.map(blame, suspects, "Tracing")
        groups = by_op(filter(None, faults))
        learned = dict(zip(groups, pool.map(self._search, list(groups.items()), "Learning"), strict=True))
        learned_from = [
            fault for label in groups if learned[label] != self._rules.get(label, []) for fault in groups[label]
        ]
        self._rules |= learned
        for result, fault in zip(suspects, faults, strict=True):
            self._traces[result.key] += 1 if fault in learned_from else _MAX_TRACES
            self._failed_traces[result.op, result.kind] += fault not in learned_from

    def _search(self, workers: WorkerPair, group: tuple[str, list[Fault]]) -> list[str]:
        label, faults = group
        search = self._searches.setdefault(label, Search(label, thorough=True))
        target = dataclasses.replace(self._drafted(without=label), retry=False)
        search.add(faults, workers.device, target)
        return rules_for(search, workers.device, target, "probed")
