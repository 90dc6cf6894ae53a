"""Finding which calls of one op fail, by trying variations of some that did."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from random import Random

from autoshim import rewrites
from autoshim.backends import descriptors, discovery
from autoshim.diagnosis.isolation import spec
from autoshim.diagnosis.isolation.trial import Fault, Outcome, Target
from autoshim.diagnosis.isolation.worker import Crashed, Worker
from autoshim.diagnosis.learn import variants
from autoshim.diagnosis.learn.fit import Cause
from autoshim.diagnosis.learn.replay import Replay, cpu_accepts, validated
from autoshim.diagnosis.learn.samples import Outcomes, Sample, causes_in, try_safely
from autoshim.dispatch.implementations import Kind

_BATCH = 80
_MAX_DRAWS = 12 * _BATCH
_MAX_BATCHES = 4
_DATA_SEEDS = 3


class Search:
    """The outcomes of the calls tried for one op. With `thorough`, it also looks for faults beyond those given."""

    def __init__(self, label: str, thorough: bool) -> None:
        self.label = label
        self.thorough = thorough
        self.has_rewrite = any(
            formula.kind in (Kind.CORRECTION, Kind.FORMULA)
            for descriptor in descriptors.DESCRIPTORS
            for formula in rewrites.table(discovery.backend_class(descriptor)).get(label, ())
        )
        self.max_crashes = 6 if thorough else 3  #: The most crashes allowed in one batch.
        self.outcomes: Outcomes = {}
        #: Calls that failed with the program's data, and could not be reproduced with made-up values.
        self.irreproducible: Outcomes = {}
        self._random = Random(label)
        self._drawn: set[str] = set()

    def add(self, faults: Iterable[Fault], worker: Worker, target: Target) -> None:
        """Add calls that failed, and run random variations of them until the fitted causes stop changing."""
        for fault in faults:
            self._add_original(fault, worker, target)
        causes: list[Cause] = []
        for _ in range(_MAX_BATCHES):
            batch = self._batch(causes, worker, target)
            self.outcomes |= try_safely(batch, self.outcomes, worker, target, self.max_crashes)
            earlier, causes = causes, causes_in(self.outcomes, self._is_wanted)
            if set(causes) == set(earlier):
                return

    def causes(self) -> list[Cause]:
        """The causes to write rules for."""
        causes = causes_in(self.outcomes, self._is_wanted)
        by_option = [cause for cause in causes if {predicate.path[0] for predicate in cause} == {"arg"}]
        # If two different options fail, assume that untried ones do too, and write one rule with no conditions.
        if len(by_option) > 1 and self.has_rewrite:
            return [*(cause for cause in causes if cause and cause not in by_option), frozenset()]
        return causes

    def _is_wanted(self, sample: Sample) -> bool:
        return self.thorough or sample.is_original

    def _add_original(self, fault: Fault, worker: Worker, target: Target) -> None:
        text, outcome = spec.dumps(fault.call), Outcome(fault.status, fault.reason)
        replicas = [Sample(Replay(text, seed), is_original=True) for seed in range(_DATA_SEEDS)]
        if worker.call(cpu_accepts, replicas[0].replay):
            for replica in replicas:
                if outcome.crashed or replica.attempt(worker, target).status != "right":
                    self.outcomes[replica] = outcome
                    return
        elif fault.status == "raised" and not self.thorough:
            return  # The CPU refuses the call too, so the program is at fault.
        self.irreproducible[replicas[0]] = outcome

    def _batch(self, causes: list[Cause], worker: Worker, target: Target) -> list[Sample]:
        """A batch of new variations that the CPU accepts."""
        batch: list[Sample] = []
        crashes = 0
        for draft in self._drafts(causes):
            try:
                if replay := worker.call(validated, target, draft.replay):
                    batch.append(Sample(replay))
            except Crashed:  # Some CPU kernels crash on invalid arguments.
                crashes += 1
            if len(batch) == _BATCH or crashes == self.max_crashes:
                break
        return batch

    def _drafts(self, causes: list[Cause]) -> Iterator[Sample]:
        """Random variations of the failures. Once causes are known, most are chosen to test those causes' limits."""
        random = self._random
        failures = [sample for sample, outcome in self.outcomes.items() if outcome.status != "right"]
        originals = [sample for sample in failures if sample.is_original]
        families = [[sample for sample in failures if sample.matches(cause)] for cause in causes]
        families = families or [[sample] for sample in originals]
        passing = [sample for sample, outcome in self.outcomes.items() if outcome.status == "right"]
        edge_cases_met = {edge_case for sample in originals for edge_case in sample.edge_cases}
        for _ in range(_MAX_DRAWS if families else 0):
            family = passing if passing and random.random() < 0.35 else random.choice(families)
            call = variants.vary(random.choice(family).replay.call, random)
            if call is None or (text := spec.dumps(call)) in self._drawn:
                continue
            draft = Sample(Replay(text, random.randrange(1 << 16)))
            is_relevant = self.thorough or draft.edge_cases <= edge_cases_met
            if is_relevant and (draft.is_common or not any(map(draft.matches, causes)) or random.random() < 0.2):
                self._drawn.add(text)
                yield draft
