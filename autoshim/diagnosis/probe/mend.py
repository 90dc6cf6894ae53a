"""Measure, trace the failures to kernels, learn rules for them, and measure again, until nothing more can be mended."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from autoshim.diagnosis.learn import infer
from autoshim.diagnosis.probe.measure import Bench, Survey
from autoshim.diagnosis.probe.results import Key, Result, Results
from autoshim.diagnosis.trial import Fault, Target, trace

_MOST_ROUNDS = 12
_MOST_TRACES = 3  # Of one sample, which can hold several faults.
_TRACES_PER_KIND = 2  # In one round, for one op. The rules that these yield mend most of the others.
_FRUITLESS_PER_KIND = 4


class Mender:
    def __init__(self, survey: Survey, target: Target) -> None:
        self._survey = survey
        self._target = target
        self._stand_ins: list[str] = []
        self._studies: dict[str, infer.Study] = {}
        self._rules: dict[str, list[str]] = {}
        self._traces: Counter[Key] = Counter()
        self._fruitless: Counter[tuple[str, str]] = Counter()

    @property
    def entries(self) -> list[str]:
        """What has been learned so far, as TOML."""
        return [*self._stand_ins, *(rule for label in sorted(self._rules) for rule in self._rules[label])]

    def run(self, known: Results) -> list[Result]:
        """Learn the entries, and return every sample's result with all of them in force."""
        survey = self._survey
        # A death costs seconds and one rule prevents most, so an op is put off after its first few.
        results = survey.run(self._target, known, deaths_per_op=1)
        self._stand_ins = list(infer.stand_ins_for(survey.round_trips(self._target), "probed").values())
        known = known.copy()
        checked: list[str] = []  # The entries with which every sample was last run.
        for number in range(_MOST_ROUNDS):
            if suspects := self._suspects(results):
                self._learn(suspects)
                results = survey.run(self._drafted(), known, self._is_open, deaths_per_op=2**number)
                continue
            if self.entries != checked:  # A rule can also spoil what was right.
                known, checked = Results(), self.entries
            results = survey.run(self._drafted(), known)
            if not self._suspects(results):
                return results
        return survey.run(self._drafted(), Results())

    def _drafted(self, without: str = "") -> Target:
        left_out = self._rules.get(without, [])
        return dataclasses.replace(self._target, draft="".join(e for e in self.entries if e not in left_out))

    def _is_open(self, result: Result) -> bool:
        """Whether a result shows a fault that may yet be mended."""
        is_hopeless = self._fruitless[result.op, result.kind] >= _FRUITLESS_PER_KIND
        return result.shows_fault and self._traces[result.key] < _MOST_TRACES and not is_hopeless

    def _suspects(self, results: Sequence[Result]) -> list[Result]:
        kinds = defaultdict(list)
        for result in filter(self._is_open, results):
            kinds[result.op, result.kind].append(result)
        # A death has the same cause more often than a wrong value does, and costs more to trace.
        return [r for alike in kinds.values() for r in alike[: 1 if alike[0].died else _TRACES_PER_KIND]]

    def _learn(self, suspects: Sequence[Result]) -> None:
        benches, target = self._survey.benches, self._drafted()

        def blame(bench: Bench, result: Result) -> Fault | None:
            solved = bench.solve(*result.key)
            return trace(bench.device, target, solved[1]) if solved else None

        faults = benches.map(blame, suspects, "Tracing")
        groups = infer.by_op(filter(None, faults))
        learned = dict(zip(groups, benches.map(self._study, list(groups.items()), "Learning"), strict=True))
        fruitful = [
            fault for label in groups if learned[label] != self._rules.get(label, []) for fault in groups[label]
        ]
        self._rules |= learned
        for result, fault in zip(suspects, faults, strict=True):
            self._traces[result.key] += 1 if fault in fruitful else _MOST_TRACES
            self._fruitless[result.op, result.kind] += fault not in fruitful

    def _study(self, bench: Bench, group: tuple[str, list[Fault]]) -> list[str]:
        label, faults = group
        study = self._studies.setdefault(label, infer.Study(label, thorough=True))
        target = dataclasses.replace(self._drafted(without=label), retry=False)
        study.add(faults, bench.device, target)
        return infer.rules_for(study, bench.device, target, "probed")
