"""Finding which calls of one op fail, by trying variations of some that did."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import torch

from autoshim import ops
from autoshim.backends.base import Backend
from autoshim.call import Call
from autoshim.diagnosis import spec
from autoshim.diagnosis.infer import clues, variants
from autoshim.diagnosis.infer.fit import Cause, Evidence, bits
from autoshim.diagnosis.infer.replay import Replay, cpu_accepts, fair_trial
from autoshim.diagnosis.spec import CallSpec, TensorSpec
from autoshim.diagnosis.trial import DEATHS, Fault, Outcome, Target, attempt
from autoshim.diagnosis.worker import Died, Worker

_BATCH = 120
_MOST_BATCHES = 5
_DATA_SEEDS = 3


@dataclass(eq=False)
class Specimen:
    """A call, and what became of it."""

    replay: Replay
    outcome: Outcome | None = None  #: None until it is tried. `untried` means that it is presumed to be fatal.
    is_original: bool = False  #: Seen in a real run, as opposed to made up here.
    needs_its_data: bool = False  #: It failed there, and made-up values cannot show that.

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome.status != "right"

    @cached_property
    def outline(self) -> Call:
        """The call with hollow tensors, which is enough for a rule's conditions."""

        def hollow(value: Any) -> Any:
            if not isinstance(value, TensorSpec):
                return list(map(hollow, value)) if isinstance(value, list) else value
            place = "meta" if value.on_device else "cpu"
            return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=place)

        call = self.replay.call
        arguments = {name: hollow(value) for name, value in call.arguments.items()}
        return Call(Backend("meta", "meta", "Meta"), ops.get(call.op), (), arguments)

    def attempt(self, worker: Worker, target: Target) -> Outcome:
        return attempt(worker, target, pickle.dumps(self.replay))


class Study:
    """All that is known about one op. With `thorough`, other faults that turn up on the way are pursued too."""

    def __init__(self, label: str, thorough: bool) -> None:
        self.label = label
        self.specimens: list[Specimen] = []
        self._thorough = thorough
        self._random = Random(label)
        self._drawn: set[str] = set()
        self._deaths = 0
        self._most_deaths = 10 if thorough else 3  # Each costs the seconds that a new process takes to start.

    def add(self, faults: Iterable[Fault], worker: Worker, target: Target) -> None:
        """Take in calls that failed, and explore around them until the explanation stops being surprised."""
        for fault in faults:
            self._add_original(fault, worker, target)
        self._deaths = 0
        causes: list[Cause] = []
        for _ in range(_MOST_BATCHES):
            self._try_batch(causes, worker, target)
            evidence = self.evidence()
            explained = evidence.union(causes)
            causes = evidence.explain(self._wanted(evidence))
            if not self._wanted(evidence) & ~explained:
                return

    def causes(self) -> tuple[list[Cause], list[Cause]]:
        """The causes to write rules for, and those of the other failures that turned up."""
        evidence = self.evidence()
        found = evidence.explain(self._wanted(evidence))
        # Where the values matter, variations say nothing, and the dtype is the only condition that can be trusted.
        for specimen in self.specimens:
            if specimen.needs_its_data and not any(matches(cause, specimen) for cause in found):
                found.append(frozenset(clues.dtypes_of(specimen.outline)[:1]))
        evidence.failed &= ~evidence.union(found)
        return found, evidence.explain(evidence.failed)

    def evidence(self) -> Evidence:
        suggested = dict.fromkeys(clue for s in self.specimens for clue in clues.suggested_by(s.outline))
        return Evidence(
            {clue: bits(clue.holds(s.outline) for s in self.specimens) for clue in suggested},
            failed=bits(s.failed and not s.needs_its_data for s in self.specimens),
            passed=bits(s.outcome and not s.failed for s in self.specimens),
        )

    def _wanted(self, evidence: Evidence) -> int:
        return evidence.failed & bits(self._thorough or specimen.is_original for specimen in self.specimens)

    def _add_original(self, fault: Fault, worker: Worker, target: Target) -> None:
        text = spec.dumps(fault.call)
        specimen = Specimen(Replay(text), Outcome(fault.status, fault.reason), is_original=True)
        if not worker.call(cpu_accepts, specimen.replay):
            if fault.status == "raised" and not self._thorough:
                return  # The program's own mistake.
            specimen.needs_its_data = True
        elif fault.status not in DEATHS:
            again = (Specimen(Replay(text, seed)) for seed in range(_DATA_SEEDS))
            failing = next((other for other in again if other.attempt(worker, target).status != "right"), None)
            specimen.replay, specimen.needs_its_data = (failing or specimen).replay, failing is None
        self.specimens.append(specimen)

    def _draw(self, causes: list[Cause]) -> list[Specimen]:
        """New variations. Once there is an explanation, mostly of failures, and just outside what it covers."""
        parents = [s for s in self.specimens if not s.needs_its_data]
        families = [[s for s in parents if s.failed and matches(cause, s)] for cause in causes]
        families = [*filter(None, families)] or [[s] for s in parents if s.is_original]
        passing = [s for s in parents if not s.failed]
        drawn: list[Specimen] = []
        for _ in range(10 * _BATCH if families else 0):
            family = passing if passing and self._random.random() < 0.35 else self._random.choice(families)
            call: CallSpec | None = variants.vary(self._random.choice(family).replay.call, self._random)
            if call is None or (text := spec.dumps(call)) in self._drawn:
                continue
            specimen = Specimen(Replay(text, self._random.randrange(1 << 16)))
            if not _is_describable(specimen):
                continue
            if not any(matches(cause, specimen) for cause in causes) or self._random.random() < 0.2:
                self._drawn.add(text)
                drawn.append(specimen)
            if len(drawn) == _BATCH:
                break
        return drawn

    def _try_batch(self, causes: list[Cause], worker: Worker, target: Target) -> None:
        """Try the calls least like any fatal one first. Each that passes clears some suspects, at little cost."""
        known = len(self.specimens)
        self.specimens += self._draw(causes)
        evidence = self.evidence()
        fatal = [i for i, s in enumerate(self.specimens) if s.outcome and s.outcome.status in DEATHS]
        waiting = set(range(known, len(self.specimens)))
        while waiting:
            suspects = [found for found in map(evidence.suspects, fatal) if found]
            risk, position = min((_risk(position, suspects), position) for position in waiting)
            waiting.remove(position)
            specimen = self.specimens[position]
            if self._deaths >= self._most_deaths and (0 < risk < 1 or self._deaths >= 2 * self._most_deaths):
                continue
            if not self._prepare(specimen, worker, target):
                continue
            specimen.outcome = Outcome("untried") if risk == 1 else specimen.attempt(worker, target)
            if specimen.outcome.status in DEATHS:
                self._deaths += 1
                fatal.append(position)
            evidence.passed |= (not specimen.failed) << position
        self.specimens = [specimen for specimen in self.specimens if specimen.outcome]

    def _prepare(self, specimen: Specimen, worker: Worker, target: Target) -> bool:
        try:
            replay = worker.call(fair_trial, target, specimen.replay)
        except Died:
            self._deaths += 1
            return False
        if replay is not None:
            specimen.replay = replay
            del specimen.outline
        return replay is not None


def matches(cause: Cause, specimen: Specimen) -> bool:
    return all(clue.holds(specimen.outline) for clue in cause)


def _is_describable(specimen: Specimen) -> bool:
    try:
        return specimen.outline is not None
    except RuntimeError:
        return False


def _risk(position: int, suspects: list[list[int]]) -> float:
    """The largest share of any death's suspects that hold for this call too."""
    return max((sum(calls >> position & 1 for calls in found) / len(found) for found in suspects), default=0)
