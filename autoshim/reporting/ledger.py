"""Counting reroutes as they happen, from any thread. The ledger keeps numbers and text, and never a tensor."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from autoshim.reporting import mapped, sites
from autoshim.reporting.journal import Journal, Key, as_report
from autoshim.reporting.report import Report


class Item(NamedTuple):
    """The identity of a row of the report."""

    op: str
    route: str
    reason: str
    rule: str
    remedy: str


#: Calls, seconds of work, seconds of waiting for the device, bytes to the host and bytes to the device. The last
#: three may be left out.
Cost = tuple[float, ...]


class Totals:
    """The counts since the process or a profiled region began."""

    def __init__(self, journal: Journal, device_calls: int, epoch: int) -> None:
        self.journal = journal
        self.epoch = epoch
        self.started = time.perf_counter()
        self.device_calls_before = device_calls


class Ledger:
    """Keeps one `Totals` for the whole process, and one for each open profiled region.

    If `folder` is given, the process's totals are stored in files there.
    """

    def __init__(self, folder: str = "") -> None:
        self.device_calls = 0  #: Hooked calls that ran on the backend's own kernel.
        self.epoch = 0  #: How many regions have begun.
        self._folder = folder
        self._totals: list[Totals] = []
        self._rows: dict[tuple[Item, sites.Site | None], list[Any]] = {}  # Each row's amounts in every `Totals`.
        self._extra_bytes: Counter[tuple[str, str]] = Counter()
        self._facts: dict[Key, None] = {}  #: Backends and adapters, which every report names.
        self._begin()
        if folder:
            mapped.after_fork(self._begin)

    def _begin(self) -> None:
        # The lock is reentrant, since a tensor's finalizer may record its memory while this thread holds it. A forked
        # child gets a new lock, since the thread that held the old one may be gone.
        self._lock = threading.RLock()
        self._totals[:1] = [Totals(Journal(self._folder), self.device_calls, 0)]
        self._rows.clear()

    def describe(self, backend: str, policies: Iterable[str]) -> None:
        """Record a backend and its policies, so that even a report with no rows says what was checked."""
        self._note("backend", backend, *policies)

    def name_adapter(self, name: str) -> None:
        """Note the GPU that was chosen for a program, which may not be the one that its user expects."""
        self._note("adapter", name)

    def _note(self, *key: str) -> None:
        with self._lock:
            self._facts[key] = None
            self._totals[0].journal.amounts(*key)

    def record(self, item: Item, site: sites.Site | None, cost: Cost) -> None:
        """Add to a row. It takes no lock, since CPython does not switch threads inside an addition of floats."""
        for amounts in self._rows.get((item, site)) or self._new_row(item, site):
            amounts[0] += cost[0]
            amounts[1] += cost[1]
            if len(cost) > 2:
                amounts[2] += cost[2]
                amounts[3] += cost[3]
                amounts[4] += cost[4]
        if self._folder:
            self.flush()

    def _new_row(self, item: Item, site: sites.Site | None) -> list[Any]:
        with self._lock:
            amounts = self._rows[item, site] = [each.journal.amounts("row", item, site) for each in self._totals]
        return amounts

    def refund(self, item: Item, site: sites.Site | None, epoch: int, seconds: float) -> None:
        """Subtract time from a call that is already recorded, in the regions that were open at `epoch`."""
        with self._lock:
            for totals in self._totals:
                if totals.epoch <= epoch:
                    amounts = totals.journal.amounts("row", item, site)
                    refunded = min(seconds, amounts[1])  # Threads may switch at a call, so not within the next line.
                    amounts[1] -= refunded

    def flush(self) -> None:
        """Bring the wall time and the count of device calls up to date."""
        with self._lock:
            for totals in self._totals:
                amounts = totals.journal.amounts("process")
                amounts[0] = time.perf_counter() - totals.started
                amounts[1] = self.device_calls - totals.device_calls_before

    def hold(self, key: tuple[str, str], extra_bytes: int) -> None:
        """Record the extra memory of a stand-in, beyond what its dtype would take.

        `key` is (dtype, store), and `extra_bytes` is negative when the memory is freed.
        """
        with self._lock:
            now = self._extra_bytes[key] = self._extra_bytes[key] + extra_bytes
            for totals in self._totals if extra_bytes > 0 else ():
                peak = totals.journal.amounts("storage", *key)
                if now > peak[0]:
                    peak[0] = now

    def held(self) -> dict[tuple[str, str], int]:
        """The extra bytes that stand-ins hold now, beyond what their dtypes would take, by (dtype, store)."""
        with self._lock:
            return dict(+self._extra_bytes)

    def open(self) -> Totals:
        with self._lock:
            self.epoch += 1
            totals = Totals(Journal(), self.device_calls, self.epoch)
            for key, extra_bytes in self.held().items():
                totals.journal.amounts("storage", *key)[0] = extra_bytes
            self._totals.append(totals)
            self._rows.clear()
        return totals

    def close(self, totals: Totals) -> None:
        with self._lock:
            self.flush()
            self._totals.remove(totals)
            self._rows.clear()

    def report(self, totals: Totals | None = None) -> Report:
        with self._lock:
            self.flush()
            entries = {key: [0.0] for key in self._facts} | dict((totals or self._totals[0]).journal.entries())
        return as_report(list(entries.items()))
