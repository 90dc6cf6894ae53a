"""Calls on trial, and the order in which to try them so that few kill the process."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from autoshim import ops
from autoshim.backend import Backend
from autoshim.diagnosis.learn import clues
from autoshim.diagnosis.learn.clues import Clue
from autoshim.diagnosis.learn.fit import Cause, Evidence, bits
from autoshim.diagnosis.learn.replay import Replay
from autoshim.diagnosis.spec import TensorSpec
from autoshim.diagnosis.trial import Outcome, Target, attempt
from autoshim.diagnosis.worker import Worker
from autoshim.ops.call import Call


class Specimen:
    """A call with made-up values. An original was seen to fail in a real run."""

    def __init__(self, replay: Replay, is_original: bool = False) -> None:
        self.replay = replay
        self.is_original = is_original
        self._holds: dict[Clue, bool] = {}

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

    @cached_property
    def suggestions(self) -> list[Clue]:
        return list(clues.suggested_by(self.outline))

    @cached_property
    def hazards(self) -> set[Clue]:
        return set(filter(self.holds, clues.HAZARDS))

    @cached_property
    def is_common(self) -> bool:
        """Whether it is the kind of call that programs make all the time."""
        return not self.hazards and all(tensor.dtype == torch.float32 for tensor in self.outline.operands)

    @cached_property
    def is_empty(self) -> bool:
        """With no element, even a faulty kernel is likely to be right."""
        return any(tensor.numel() == 0 for tensor in self.outline.inputs)

    def holds(self, clue: Clue) -> bool:
        if clue not in self._holds:
            self._holds[clue] = clue.holds(self.outline)
        return self._holds[clue]

    def matches(self, cause: Cause) -> bool:
        return all(map(self.holds, cause))

    def attempt(self, worker: Worker, target: Target) -> Outcome:
        return attempt(worker, target, pickle.dumps(self.replay))


#: An `untried` call is one that is presumed to be fatal.
Outcomes = dict[Specimen, Outcome]
_Verdict = Callable[[Outcome], bool]


def causes_in(outcomes: Outcomes, is_wanted: Callable[[Specimen], bool]) -> list[Cause]:
    """The simplest causes that between them cover the wanted failures. A death is a fault apart from the others."""
    wanted = bits(map(is_wanted, outcomes))
    deaths = _evidence(list(outcomes), outcomes, _is_fatal, _survives)
    others = _evidence(list(outcomes), outcomes, lambda outcome: outcome.status in ("wrong", "raised"), _is_sound)
    causes = deaths.explain(wanted)
    others.failed &= ~others.union(causes)
    return list(dict.fromkeys(causes + others.explain(wanted)))


def try_safely(new: Sequence[Specimen], known: Outcomes, worker: Worker, target: Target, most_deaths: int) -> Outcomes:
    """Try the ordinary calls first, and of those the least like any fatal one.

    Each that survives clears some suspects. A call for which all the remaining suspects of a death hold is not tried,
    since a death costs the seconds that a new process takes to start.
    """
    specimens = [*known, *new]
    evidence = _evidence(specimens, known, _is_fatal, _survives)
    fatal = [position for position, outcome in enumerate(known.values()) if outcome.died]
    most_fatal = len(fatal) + most_deaths
    waiting = set(range(len(known), len(specimens)))
    outcomes: Outcomes = {}
    while waiting:
        suspects = [evidence.suspects(position, specimens[position].hazards) for position in fatal]
        _, risk, position = min((len(specimens[i].hazards), _risk(i, suspects), i) for i in waiting)
        waiting.remove(position)
        specimen = specimens[position]
        if risk == 1:
            outcomes[specimen] = Outcome("untried")
        elif len(fatal) < most_fatal:
            outcome = outcomes[specimen] = specimen.attempt(worker, target)
            fatal += [position] * outcome.died
            evidence.passed |= (_survives(outcome) and not specimen.is_empty) << position
    return outcomes


def _evidence(specimens: Sequence[Specimen], outcomes: Outcomes, fails: _Verdict, passes: _Verdict) -> Evidence:
    suggested = dict.fromkeys(clue for specimen in specimens for clue in specimen.suggestions)
    return Evidence(
        {clue: bits(specimen.holds(clue) for specimen in specimens) for clue in suggested},
        failed=bits(s in outcomes and fails(outcomes[s]) for s in specimens),
        passed=bits(s in outcomes and passes(outcomes[s]) and not s.is_empty for s in specimens),
        common=bits(specimen.is_common for specimen in specimens),
    )


def _is_fatal(outcome: Outcome) -> bool:
    return outcome.died or outcome.status == "untried"


def _survives(outcome: Outcome) -> bool:
    """Whether the kernel ran to its end."""
    return outcome.status in ("right", "wrong") and bool(outcome.on_device)


def _is_sound(outcome: Outcome) -> bool:
    return outcome.status == "right" and bool(outcome.on_device)


def _risk(position: int, suspects: list[list[int]]) -> float:
    """The largest share of any death's suspects that hold for this call too."""
    return max((sum(calls >> position & 1 for calls in found) / len(found) for found in suspects if found), default=0)
