"""Running the chosen samples, each on the CPU in one worker and on the device in another."""

from __future__ import annotations

import difflib
import fnmatch
import queue
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from autoshim.diagnosis.isolation.trial import Outcome, Target, attempt, round_trip
from autoshim.diagnosis.isolation.worker import Crashed, Worker
from autoshim.diagnosis.probe import oracle
from autoshim.diagnosis.probe.columns import COLUMNS
from autoshim.diagnosis.probe.results import Key, Result, Results
from autoshim.errors import AutoshimError

T = TypeVar("T")
R = TypeVar("R")

#: A progress bar: it takes the items, a label and their count, and yields the items.
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]

_ORACLE_SECONDS = 300
_MAX_FIRST_CRASHES = 5  # If an op's first samples in a column all crash, the rest are skipped.


@dataclass(frozen=True)
class Selection:
    """Which samples to run."""

    ops: Sequence[str] = ()
    columns: Sequence[str] = tuple(COLUMNS)
    samples: int | None = None  #: The most samples for each op and column.
    share: float = 1  #: The fraction of the (op, column) pairs to run.


class WorkerPair:
    """A CPU worker and a device worker."""

    def __init__(self, target: Target, seed: int, seconds: float) -> None:
        self.seed = seed
        self.cpu = Worker(oracle.catalogue, seconds=_ORACLE_SECONDS)
        self.device = target.worker(seconds)

    def order(self, op: str, column: str) -> list[int]:
        """The indices of an op's samples, shuffled so that the first few are a random subset."""
        try:
            count = self.cpu.call(oracle.count, op, column, self.seed)
        except Crashed as crash:
            raise AutoshimError(f"PyTorch died while making the {column} samples of {op} ({crash})") from None
        return random.Random(f"{self.seed} {op} {column}").sample(range(count), count)

    def solve(self, op: str, column: str, index: int) -> tuple[str, bytes] | None:
        try:
            return self.cpu.call(oracle.solve, op, column, self.seed, index)
        except Crashed:  # The sample crashes the CPU's kernel, so skip it.
            return None


class WorkerPool:
    """Shares work among several pairs of workers."""

    def __init__(self, target: Target, seed: int, jobs: int, seconds: float, progress: Progress) -> None:
        self._all = [WorkerPair(target, seed, seconds) for _ in range(jobs)]
        self._progress = progress
        self.first = self._all[0]

    def map(self, function: Callable[[WorkerPair, T], R], items: Sequence[T], label: str) -> list[R]:
        idle: queue.SimpleQueue[WorkerPair] = queue.SimpleQueue()
        for workers in self._all:
            idle.put(workers)

        def serve(item: T) -> R:
            workers = idle.get()
            try:
                return function(workers, item)
            finally:
                idle.put(workers)

        threads = ThreadPoolExecutor(len(self._all))
        try:
            return list(self._progress(threads.map(serve, items), label, len(items)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        for workers in self._all:
            workers.cpu.close()
            workers.device.close()


class Suite:
    """A selection of samples, which can be run with one target after another."""

    def __init__(self, pool: WorkerPool, selection: Selection) -> None:
        self.pool = pool
        self._cap = selection.samples
        self._round_trips: dict[Target, dict[torch.dtype, Outcome]] = {}
        catalogue = pool.first.cpu.call(oracle.catalogue)
        ops = [op for pattern in selection.ops for op in _matching(pattern, catalogue)] or catalogue
        self._pairs = [
            (op, column)
            for op in dict.fromkeys(ops)
            for column in selection.columns
            if random.Random(f"{pool.first.seed} {op} {column}").random() < selection.share
        ]

    def round_trips(self, target: Target) -> dict[torch.dtype, Outcome]:
        """For each selected dtype, the outcome of copying such a tensor to the device and back."""
        if target not in self._round_trips:
            dtypes = dict.fromkeys(COLUMNS[column].dtype for _, column in self._pairs)
            self._round_trips[target] = {d: round_trip(d, self.pool.first.device, target) for d in dtypes}
        return self._round_trips[target]

    def run(
        self,
        target: Target,
        known: Results,
        redo: Callable[[Result], bool] = lambda result: False,
        crashes_per_op: float = float("inf"),
    ) -> list[Result]:
        """Every sample's result. A result in `known` is reused, unless `redo` picks it or it was never tried."""
        fatal = {dtype: trip.reason for dtype, trip in self.round_trips(target).items() if trip.crashed}
        crashes: Counter[str] = Counter()

        def skip_reason(op: str, column: str, found: list[Result]) -> str | None:
            if (dtype := COLUMNS[column].dtype) in fatal:
                return f"any {dtype} tensor kills the process ({fatal[dtype]})"
            if len(found) >= _MAX_FIRST_CRASHES and all(result.crashed for result in found[:_MAX_FIRST_CRASHES]):
                return f"the first {_MAX_FIRST_CRASHES} samples all killed the process"
            return "put off after other samples killed the process" if crashes[op] >= crashes_per_op else None

        def run_pair(workers: WorkerPair, pair: tuple[str, str]) -> list[Result]:
            found: list[Result] = []
            for index in workers.order(*pair):
                key: Key = (*pair, index)
                result = known.get(key)
                if result is None or result.outcome.status == "untried" or redo(result):
                    if not (solved := workers.solve(*key)):
                        continue
                    inputs, case = solved
                    why = skip_reason(*pair, found)
                    outcome = Outcome("untried", why) if why else attempt(workers.device, target, case)
                    result = Result(*key, inputs, outcome)
                    crashes[result.op] += result.crashed
                    known.add(result)
                found.append(result)
                if len(found) == self._cap:
                    break
            return found

        return [result for batch in self.pool.map(run_pair, self._pairs, "Measuring") for result in batch]


def _matching(pattern: str, catalogue: dict[str, str]) -> list[str]:
    wanted = pattern.lower().removeprefix("torch.").removeprefix("aten::")
    spellings = {op: {op, function, function.removeprefix("nn.functional.")} for op, function in catalogue.items()}
    found = [op for op, names in spellings.items() if fnmatch.filter([name.lower() for name in names], wanted)]
    if not found:
        close = difflib.get_close_matches(wanted, set().union(*spellings.values()))
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise AutoshimError(f"PyTorch has no samples for an op named {pattern!r}.{hint}")
    return found
