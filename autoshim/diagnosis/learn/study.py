"""Finding which calls of one op fail, by trying variations of some that did."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from random import Random

from autoshim import backends, rewrites
from autoshim.diagnosis import spec
from autoshim.diagnosis.learn import variants
from autoshim.diagnosis.learn.fit import Cause
from autoshim.diagnosis.learn.replay import Replay, cpu_accepts, fair_trial
from autoshim.diagnosis.learn.specimen import Outcomes, Specimen, causes_in, try_safely
from autoshim.diagnosis.trial import Fault, Outcome, Target
from autoshim.diagnosis.worker import Died, Worker

_BATCH = 80
_MOST_DRAWS = 12 * _BATCH
_MOST_BATCHES = 4
_DATA_SEEDS = 3


class Study:
    """All that is known about one op's kernel. With `thorough`, other faults than those given are sought too."""

    def __init__(self, label: str, thorough: bool) -> None:
        self.label = label
        self.thorough = thorough
        self.has_rewrite = any(label in rewrites.table(folder) for folder in backends.MODULES.values())
        self.most_deaths = 6 if thorough else 3  #: In one batch.
        self.outcomes: Outcomes = {}
        self.irreproducible: Outcomes = {}  #: Calls that failed with their own values, and do not with made-up ones.
        self._random = Random(label)
        self._drawn: set[str] = set()

    def add(self, faults: Iterable[Fault], worker: Worker, target: Target) -> None:
        """Take in calls that failed, and explore around them until the explanation stops changing."""
        for fault in faults:
            self._add_original(fault, worker, target)
        causes: list[Cause] = []
        for _ in range(_MOST_BATCHES):
            batch = self._batch(causes, worker, target)
            self.outcomes |= try_safely(batch, self.outcomes, worker, target, self.most_deaths)
            earlier, causes = causes, causes_in(self.outcomes, self._is_wanted)
            if set(causes) == set(earlier):
                return

    def causes(self) -> list[Cause]:
        """Those to write rules for."""
        causes = causes_in(self.outcomes, self._is_wanted)
        by_option = [cause for cause in causes if {clue.path[0] for clue in cause} == {"arg"}]
        # A kernel that mishandles its options in two ways is likely to in a third, which no variation has shown.
        if len(by_option) > 1 and self.has_rewrite:
            return [*(cause for cause in causes if cause and cause not in by_option), frozenset()]
        return causes

    def _is_wanted(self, specimen: Specimen) -> bool:
        return self.thorough or specimen.is_original

    def _add_original(self, fault: Fault, worker: Worker, target: Target) -> None:
        text, outcome = spec.dumps(fault.call), Outcome(fault.status, fault.reason)
        replicas = [Specimen(Replay(text, seed), is_original=True) for seed in range(_DATA_SEEDS)]
        if worker.call(cpu_accepts, replicas[0].replay):
            for replica in replicas:
                if outcome.died or replica.attempt(worker, target).status != "right":
                    self.outcomes[replica] = outcome
                    return
        elif fault.status == "raised" and not self.thorough:
            return  # The program's own mistake.
        self.irreproducible[replicas[0]] = outcome

    def _batch(self, causes: list[Cause], worker: Worker, target: Target) -> list[Specimen]:
        """New variations that make sense."""
        batch: list[Specimen] = []
        deaths = 0
        for draft in self._drafts(causes):
            try:
                if replay := worker.call(fair_trial, target, draft.replay):
                    batch.append(Specimen(replay))
            except Died:  # Some CPU kernels crash on arguments that make no sense.
                deaths += 1
            if len(batch) == _BATCH or deaths == self.most_deaths:
                break
        return batch

    def _drafts(self, causes: list[Cause]) -> Iterator[Specimen]:
        """Once there is an explanation, variations are mostly those that could widen or narrow it."""
        random = self._random
        failures = [specimen for specimen, outcome in self.outcomes.items() if outcome.status != "right"]
        originals = [specimen for specimen in failures if specimen.is_original]
        families = [[specimen for specimen in failures if specimen.matches(cause)] for cause in causes]
        families = families or [[specimen] for specimen in originals]
        passing = [specimen for specimen, outcome in self.outcomes.items() if outcome.status == "right"]
        hazards_met = {hazard for specimen in originals for hazard in specimen.hazards}
        for _ in range(_MOST_DRAWS if families else 0):
            family = passing if passing and random.random() < 0.35 else random.choice(families)
            call = variants.vary(random.choice(family).replay.call, random)
            if call is None or (text := spec.dumps(call)) in self._drawn:
                continue
            draft = Specimen(Replay(text, random.randrange(1 << 16)))
            is_relevant = self.thorough or draft.hazards <= hazards_met
            if is_relevant and (draft.is_common or not any(map(draft.matches, causes)) or random.random() < 0.2):
                self._drawn.add(text)
                yield draft
