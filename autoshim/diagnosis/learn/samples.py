"""The calls that a search runs, and the order in which to try them so that few kill the process."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from autoshim.diagnosis.isolation.trial import Outcome, Target, attempt
from autoshim.diagnosis.isolation.worker import Worker
from autoshim.diagnosis.learn import predicates
from autoshim.diagnosis.learn.fit import Cause, Evidence, bits
from autoshim.diagnosis.learn.predicates import Predicate
from autoshim.diagnosis.learn.replay import Replay
from autoshim.ops.call import Call


class Sample:
    """A call with made-up values. `is_original` marks a call that failed in a real run, as opposed to a variation."""

    def __init__(self, replay: Replay, is_original: bool = False) -> None:
        self.replay = replay
        self.is_original = is_original
        self._holds: dict[Predicate, bool] = {}

    @cached_property
    def on_meta(self) -> Call:
        return self.replay.call.on_meta()

    @cached_property
    def candidates(self) -> list[Predicate]:
        return list(predicates.candidates_for(self.on_meta))

    @cached_property
    def edge_cases(self) -> set[Predicate]:
        return set(filter(self.holds, predicates.EDGE_CASES))

    @cached_property
    def is_common(self) -> bool:
        """Whether this is an ordinary call: all float32, with no edge case."""
        return not self.edge_cases and all(tensor.dtype == torch.float32 for tensor in self.on_meta.operands)

    @cached_property
    def is_empty(self) -> bool:
        """Whether an input is empty. Passing then proves little, since even a faulty kernel usually does."""
        return any(tensor.numel() == 0 for tensor in self.on_meta.inputs)

    def holds(self, predicate: Predicate) -> bool:
        if predicate not in self._holds:
            self._holds[predicate] = predicate.holds(self.on_meta)
        return self._holds[predicate]

    def matches(self, cause: Cause) -> bool:
        return all(map(self.holds, cause))

    def attempt(self, worker: Worker, target: Target) -> Outcome:
        return attempt(worker, target, pickle.dumps(self.replay))


#: Each sample's outcome. A sample is `untried` if it was skipped because it was expected to crash.
Outcomes = dict[Sample, Outcome]
_Verdict = Callable[[Outcome], bool]


def causes_in(outcomes: Outcomes, is_wanted: Callable[[Sample], bool]) -> list[Cause]:
    """The simplest causes that between them cover the wanted failures.

    Crashes and other failures are explained separately.
    """
    wanted = bits(map(is_wanted, outcomes))
    crashes = _evidence(list(outcomes), outcomes, _is_fatal, _survives)
    others = _evidence(list(outcomes), outcomes, lambda outcome: outcome.status in ("wrong", "raised"), _is_sound)
    causes = crashes.explain(wanted)
    others.failed &= ~others.union(causes)
    return list(dict.fromkeys(causes + others.explain(wanted)))


def try_safely(new: Sequence[Sample], known: Outcomes, worker: Worker, target: Target, max_crashes: int) -> Outcomes:
    """Run the `new` samples in an order that causes few crashes, and return their outcomes.

    Calls with the fewest edge cases go first, and among those the least like any call that crashed. Each call that
    survives rules out some suspected causes. A call that matches all the remaining suspects of a crash is skipped,
    since restarting the worker takes seconds.
    """
    samples = [*known, *new]
    evidence = _evidence(samples, known, _is_fatal, _survives)
    fatal = [position for position, outcome in enumerate(known.values()) if outcome.crashed]
    max_fatal = len(fatal) + max_crashes
    waiting = set(range(len(known), len(samples)))
    outcomes: Outcomes = {}
    while waiting:
        suspects = [evidence.suspects(position, samples[position].edge_cases) for position in fatal]
        _, risk, position = min((len(samples[i].edge_cases), _risk(i, suspects), i) for i in waiting)
        waiting.remove(position)
        sample = samples[position]
        if risk == 1:
            outcomes[sample] = Outcome("untried")
        elif len(fatal) < max_fatal:
            outcome = outcomes[sample] = sample.attempt(worker, target)
            fatal += [position] * outcome.crashed
            evidence.passed |= (_survives(outcome) and not sample.is_empty) << position
    return outcomes


def _evidence(samples: Sequence[Sample], outcomes: Outcomes, fails: _Verdict, passes: _Verdict) -> Evidence:
    candidates = dict.fromkeys(predicate for sample in samples for predicate in sample.candidates)
    return Evidence(
        {predicate: bits(sample.holds(predicate) for sample in samples) for predicate in candidates},
        failed=bits(s in outcomes and fails(outcomes[s]) for s in samples),
        passed=bits(s in outcomes and passes(outcomes[s]) and not s.is_empty for s in samples),
        common=bits(sample.is_common for sample in samples),
    )


def _is_fatal(outcome: Outcome) -> bool:
    return outcome.crashed or outcome.status == "untried"


def _survives(outcome: Outcome) -> bool:
    """Whether the kernel ran to its end."""
    return outcome.status in ("right", "wrong") and bool(outcome.on_device)


def _is_sound(outcome: Outcome) -> bool:
    return outcome.status == "right" and bool(outcome.on_device)


def _risk(position: int, suspects: list[list[int]]) -> float:
    """Estimate how likely a call is to crash: the largest share of one crash's suspected causes that it matches."""
    return max((sum(calls >> position & 1 for calls in found) / len(found) for found in suspects if found), default=0)
