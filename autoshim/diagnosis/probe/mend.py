"""Measure, trace the failures to kernels, learn rules for them, and measure again, until nothing more can be mended."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from autoshim.diagnosis import infer
from autoshim.diagnosis.probe.measure import Bench, Key, Survey
from autoshim.diagnosis.probe.results import Result, Results
from autoshim.diagnosis.trial import Fault, Target, trace

_MOST_ROUNDS = 12
_TRACES_PER_KIND = 2  # In one round, for one op. The rules that these yield mend most of the others.
_FRUITLESS_PER_KIND = 4


class Mender:
    def __init__(self, survey: Survey, target: Target) -> None:
        self.survey = survey
        self.results: list[Result] = []  #: The latest, which after `rounds` are those with all the rules in force.
        self._target = target
        self._stand_ins: list[str] = []
        self._studies: dict[str, infer.Study] = {}
        self._rules: dict[str, list[str]] = {}
        self._traces: Counter[Key] = Counter()
        self._fruitless: Counter[tuple[str, str]] = Counter()

    @property
    def entries(self) -> list[str]:
        return [*self._stand_ins, *(rule for label in sorted(self._rules) for rule in self._rules[label])]

    def rounds(self, known: Results) -> Iterator[None]:
        """Do the work, and pause each time that `entries` may have changed."""
        # A death costs seconds and one rule prevents most, so an op is put off after its first few.
        self.results = self.survey.run(self._target, known, deaths_per_op=1)
        self._stand_ins = list(infer.stand_ins_for(self.survey.round_trips(self._target), "probed").values())
        known = known.copy()
        checked: list[str] = []  # The entries with which every sample was last run.
        for number in range(1, _MOST_ROUNDS + 1):
            suspects = self._suspects()
            if not suspects and self.entries == checked and number > 1:
                break
            self._learn(suspects)
            yield
            if suspects or number == 1:
                self.results = self.survey.run(self._drafted(), known, self._is_open, deaths_per_op=2 ** (number - 1))
            else:  # A rule can also spoil what was right, so check everything.
                known, checked = Results(), self.entries
                self.results = self.survey.run(self._drafted(), known)
        else:
            self.results = self.survey.run(self._drafted(), Results())

    def _drafted(self, without: str = "") -> Target:
        left_out = self._rules.get(without, [])
        return dataclasses.replace(self._target, draft="".join(e for e in self.entries if e not in left_out))

    def _is_open(self, result: Result) -> bool:
        """Whether a result shows a fault that may yet be mended. One sample can hold several."""
        hopeless = self._traces[result.key] > 2 or self._fruitless[result.op, result.kind] >= _FRUITLESS_PER_KIND
        return result.shows_fault and not hopeless

    def _suspects(self) -> list[Result]:
        kinds = defaultdict(list)
        for result in filter(self._is_open, self.results):
            kinds[result.op, result.kind].append(result)
        # A death has the same cause more often than a wrong value does, and costs more to trace.
        return [r for alike in kinds.values() for r in alike[: 1 if alike[0].died else _TRACES_PER_KIND]]

    def _learn(self, suspects: Sequence[Result]) -> None:
        benches, target = self.survey.benches, self._drafted()

        def blame(bench: Bench, result: Result) -> Fault | None:
            solved = bench.solve(*result.key)
            return trace(bench.device, target, solved[1]) if solved else None

        faults = benches.map(blame, suspects, "Tracing")
        before = dict(self._rules)
        groups = infer.by_op(filter(None, faults))
        self._rules |= dict(zip(groups, benches.map(self._study, list(groups.items()), "Learning"), strict=True))
        for result, fault in zip(suspects, faults, strict=True):
            self._traces[result.key] += 1
            if not any(self._rules[label] != before.get(label, []) for label in infer.by_op(filter(None, [fault]))):
                self._traces[result.key] += 2
                self._fruitless[result.op, result.kind] += 1

    def _study(self, bench: Bench, group: tuple[str, list[Fault]]) -> list[str]:
        label, faults = group
        study = self._studies.setdefault(label, infer.Study(label, thorough=True))
        target = dataclasses.replace(self._drafted(without=label), retry=False)
        study.add(faults, bench.device, target)
        return infer.rules_for(study, bench.device, target, "probed")
