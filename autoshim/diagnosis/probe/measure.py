"""Runs the chosen samples, each on the CPU in one worker and on the device in another."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import queue
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch

from autoshim._torch import opinfo
from autoshim.diagnosis.case import Case
from autoshim.diagnosis.probe import oracle
from autoshim.diagnosis.probe.columns import COLUMNS
from autoshim.diagnosis.probe.results import Result, Results
from autoshim.diagnosis.trial import Outcome, Target, attempt
from autoshim.diagnosis.worker import Died, Worker
from autoshim.errors import AutoshimError

T = TypeVar("T")
R = TypeVar("R")

_DEATHS = ("aborted", "hung")
_PATIENCE = 8  # an op that opens a column with this many deaths is not tried further there
_PRELOAD = (opinfo.MODULE, __name__)


@dataclass(frozen=True)
class Selection:
    """Which samples to run."""

    ops: Sequence[str] = ()
    columns: Sequence[str] = tuple(COLUMNS)
    samples: int | None = None  # at most so many per op and column
    share: float = 1  # of the pairs of op and column
    seed: int = 0


class Bench:
    """A CPU worker and a device worker."""

    def __init__(self, target: Target, seed: int, seconds: float) -> None:
        self.target, self.seed = target, seed
        self.cpu = Worker(oracle.catalogue, seconds=seconds, preload=_PRELOAD)
        self.device = target.worker(seconds, _PRELOAD)

    def solve(self, op: str, column: str, index: int) -> tuple[str, bytes] | None:
        try:
            return self.cpu.call(oracle.solve, op, column, self.seed, index)
        except Died:  # the CPU has no answer either
            return None

    def close(self) -> None:
        self.cpu.close()
        self.device.close()


class Benches:
    """Shares work among several benches."""

    def __init__(self, target: Target, seed: int, jobs: int, seconds: float) -> None:
        self.all = [Bench(target, seed, seconds) for _ in range(jobs)]

    def map(self, function: Callable[[Bench, T], R], items: Sequence[T]) -> Iterator[R]:
        idle: queue.SimpleQueue[Bench] = queue.SimpleQueue()
        for bench in self.all:
            idle.put(bench)

        def serve(item: T) -> R:
            bench = idle.get()
            try:
                return function(bench, item)
            finally:
                idle.put(bench)

        threads = ThreadPoolExecutor(len(self.all))
        try:
            yield from threads.map(serve, items)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        for bench in self.all:
            bench.close()


def plan(benches: Benches, selection: Selection) -> list[tuple[str, str]]:
    """The pairs of op and column to run."""
    catalogue = benches.all[0].cpu.call(oracle.catalogue)
    ops = [op for pattern in selection.ops for op in _matching(pattern, catalogue)] or catalogue
    return [
        (op, column)
        for op in dict.fromkeys(ops)
        for column in selection.columns
        if random.Random(f"{selection.seed} {op} {column}").random() < selection.share
    ]


def _matching(pattern: str, catalogue: dict[str, str]) -> list[str]:
    wanted = pattern.lower().removeprefix("torch.").removeprefix("aten::")
    spellings = {op: {op, function, function.removeprefix("nn.functional.")} for op, function in catalogue.items()}
    found = [op for op, names in spellings.items() if fnmatch.filter([name.lower() for name in names], wanted)]
    if not found:
        close = difflib.get_close_matches(wanted, set().union(*spellings.values()))
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise AutoshimError(f"PyTorch has no samples for an op named {pattern!r}.{hint}")
    return found


def measure(
    benches: Benches, pairs: Sequence[tuple[str, str]], cap: int | None, results: Results, retry: bool = False
) -> Iterator[list[Result]]:
    """The results for each pair in turn. Known ones are reused, except, with `retry`, those that failed."""
    dtypes = {COLUMNS[column].dtype for _, column in pairs}
    fatal = {dtype: reason for dtype in dtypes if (reason := _fatal(benches.all[0], dtype))}

    def run(bench: Bench, pair: tuple[str, str]) -> list[Result]:
        op, column = pair
        hopeless = fatal.get(COLUMNS[column].dtype)
        found: list[Result] = []
        for index in _order(bench, op, column):
            result = results.known.get((op, column, index))
            if result is None or (retry and (result.failed or result.outcome.retried)):
                if not (solved := bench.solve(op, column, index)):
                    continue
                inputs, case = solved
                outcome = Outcome("untried", hopeless) if hopeless else attempt(bench.device, bench.target, case)
                results.add(result := Result(op, column, index, inputs, outcome))
            found.append(result)
            if len(found) == cap:
                break
            if len(found) == _PATIENCE and all(result.outcome.status in _DEATHS for result in found):
                hopeless = f"the first {_PATIENCE} samples all killed the process"
        return found

    return benches.map(run, pairs)


def _order(bench: Bench, op: str, column: str) -> list[int]:
    """Shuffled, so that the first few are a fair choice."""
    with contextlib.suppress(Died):
        count = bench.cpu.call(oracle.count, op, column, bench.seed)
        return random.Random(f"{bench.seed} {op} {column}").sample(range(count), count)
    return []


def _fatal(bench: Bench, dtype: torch.dtype) -> str | None:
    """Why no sample of this dtype is worth a process, if merely moving a tensor to the device kills it."""
    ones = torch.ones(2, dtype=dtype)
    outcome = attempt(bench.device, bench.target, Case(torch.detach, (ones,), {}, expected=ones).pack())
    return f"any {dtype} tensor kills the process ({outcome.reason})" if outcome.status in _DEATHS else None
