"""Finding the simplest conditions that cover every failed call, given calls that failed and calls that passed.

A faulty kernel can pass by luck, as when a wrong divisor stays within tolerance. Conditions that exclude every passing
call would therefore be too narrow. So the search minimizes a cost instead: each rule, each condition, and each passing
call that a rule covers adds to it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

from autoshim.diagnosis.learn.predicates import Predicate

Cause = frozenset[Predicate]

_RULE_COST = 3
_NEEDLESS_COST = 0.8
_MISSED_COST = 1
_MAX_PREDICATES = 3
_BEAM = 12


def bits(flags: Iterable[object]) -> int:
    """Encode a set of calls as a bit mask: bit i is set if `flags[i]` is true."""
    return sum(1 << position for position, flag in enumerate(flags) if flag)


class Evidence:
    """Which predicates hold for which calls, and which calls failed and passed."""

    def __init__(self, holds: dict[Predicate, int], failed: int, passed: int, common: int = 0) -> None:
        self.holds, self.failed, self.passed = holds, failed, passed
        self.common = common  #: A bit mask of the ordinary float32 calls, which a rule should avoid matching.

    def suspects(self, position: int, edge_cases: Collection[Predicate]) -> list[int]:
        """For each smallest cause that could explain the crash of call `position`, a bit mask of the calls it covers.

        A cause is ruled out if it covers a passing call. If the crashed call has edge cases, one of them is assumed to
        be part of the cause.
        """
        alike = self.union([frozenset([edge_case]) for edge_case in edge_cases]) or -1
        predicates = {calls for calls in self.holds.values() if calls >> position & 1}
        alone = [calls for calls in predicates if not calls & self.passed]
        pairs = (a & b for a, b in itertools.combinations(predicates, 2) if not a & b & self.passed)
        return [calls & alike for calls in alone or pairs]

    def explain(self, wanted: int) -> list[Cause]:
        """Causes that between them cover the failures among the `wanted` calls."""
        wanted &= self.failed
        causes: list[Cause] = []
        left = self.failed
        while left & wanted:
            causes.append(self._best(left, wanted))
            left &= ~self._covered(causes[-1])
        while True:
            simpler = min(self._simplifications(causes, wanted), key=self._total_cost, default=causes)
            if self._total_cost(simpler) >= self._total_cost(causes):
                return causes
            causes = simpler

    def _total_cost(self, causes: Sequence[Cause]) -> float:
        """The rules' cost, plus a penalty for each failing variation that they miss: the program may hit it next."""
        return self._cost(causes) + _MISSED_COST * (self.failed & ~self.union(causes)).bit_count()

    def _cost(self, causes: Sequence[Cause]) -> float:
        needless = self.union(causes) & self.passed
        wording = sum(_RULE_COST + sum(predicate.cost for predicate in cause) for cause in causes)
        return wording + _NEEDLESS_COST * (needless.bit_count() + 2 * (needless & self.common).bit_count())

    def _covered(self, cause: Collection[Predicate]) -> int:
        return functools.reduce(operator.and_, (self.holds[predicate] for predicate in cause), -1)

    def union(self, causes: Iterable[Cause]) -> int:
        return functools.reduce(operator.or_, map(self._covered, causes), 0)

    def _best(self, left: int, wanted: int) -> Cause:
        """A beam search for the cause that costs least for each failure that it newly covers."""

        def price(cause: Cause) -> float:
            return self._cost([cause]) / (self._covered(cause) & left).bit_count()

        beam: list[Cause] = [frozenset()]
        found = list(beam)
        for _ in range(_MAX_PREDICATES):
            longer = dict.fromkeys(
                cause | {predicate}
                for cause in beam
                for predicate, calls in self.holds.items()
                if calls & self._covered(cause) & left & wanted and all(predicate.path != other.path for other in cause)
            )
            beam = sorted(longer, key=price)[:_BEAM]
            found += beam
        return min(found, key=price)

    def _simplifications(self, causes: list[Cause], wanted: int) -> Iterator[list[Cause]]:
        """Yield simpler lists of causes.

        Each widens one cause, or merges several, and drops the causes made redundant.
        """
        wider = [cause - {predicate} for cause in causes for predicate in sorted(cause, key=repr)]
        wider += [a & b for a, b in itertools.combinations(causes, 2)]
        failures = [self._covered(cause) & wanted for cause in causes]
        wider += [frozenset([c]) for c, calls in self.holds.items() if sum(not each & ~calls for each in failures) > 1]
        for cause in [*causes, *wider]:
            kept = [cause, *causes]
            for other in reversed(causes):
                without = kept[::-1]
                without.remove(other)
                if not wanted & ~self.union(without):
                    kept = without[::-1]
            yield kept
