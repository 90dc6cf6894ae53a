"""The ledger of a process that is part of a job."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable

from autoshim.dispatch.reroute import Reroute
from autoshim.launch import mapped
from autoshim.launch.journal import Journal
from autoshim.reporting.ledger import Item, Ledger, spent
from autoshim.reporting.sites import Site


class JobLedger(Ledger):
    """Books that also copy each entry to the job's journal."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self._begin()
        mapped.after_fork(self._begin)

    def _begin(self) -> None:
        self._lock = threading.RLock()  # After a fork, the old one may belong to a thread that is gone.
        self._journal = Journal(self._folder)
        self._began = time.perf_counter(), self.device_calls

    def describe(self, backend: str, policies: Iterable[str]) -> None:
        policies = tuple(policies)
        super().describe(backend, policies)
        with self._lock:
            self._journal.amounts("backend", backend, *policies)

    def record(self, item: Item, seconds: float, reroute: Reroute, site: Site | None) -> None:
        super().record(item, seconds, reroute, site)
        with self._lock:
            cost = self._journal.amounts("row", item, site)
            for position, amount in enumerate((1, *spent(seconds, reroute))):
                cost[position] += amount
            self.note_progress()

    def hold(self, dtype: str, store: str, extra_bytes: int) -> None:
        with self._lock:
            super().hold(dtype, store, extra_bytes)
            peak = self._journal.amounts("storage", dtype, store)
            peak[0] = max(peak[0], self._extra_bytes[dtype, store])

    def note_progress(self) -> None:
        """Bring the process's totals up to date. They change too often to be copied at each change."""
        with self._lock:
            totals = self._journal.amounts("process")
            totals[0], totals[1] = time.perf_counter() - self._began[0], self.device_calls - self._began[1]
