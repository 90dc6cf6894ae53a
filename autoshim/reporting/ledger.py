"""Counting reroutes as they happen, from any thread. It keeps numbers and text, and never a tensor."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from autoshim.dispatch.reroute import Reroute
from autoshim.reporting import sites
from autoshim.reporting.report import Report, Row, Site, Storage


class Item(NamedTuple):
    """What a row of the report is about."""

    op: str
    route: str
    reason: str
    rule: str
    remedy: str


Key = tuple[Item, sites.Site | None]

_BATCH = 64


def spent(seconds: float, reroute: Reroute) -> tuple[float, float, int, int]:
    """One call's seconds of work, seconds of waiting, bytes to the host and bytes to the device."""
    waited = reroute.waited or 0.0
    return seconds - waited, waited, reroute.bytes_to_host, reroute.bytes_to_device


class Totals:
    """The counts since one moment."""

    def __init__(self, device_calls: int) -> None:
        self.started = time.perf_counter()
        self.device_calls_before = device_calls
        #: Calls, seconds, seconds of waiting, bytes to the host and bytes to the device.
        self.costs: dict[Key, list[float]] = {}
        self.peak_extra_bytes: Counter[tuple[str, str]] = Counter()


class Ledger:
    """The process's totals, and one more for each region being profiled."""

    def __init__(self) -> None:
        self.device_calls = 0  #: Hooked calls that ran on the backend's own kernel.
        self._lock = threading.RLock()  # A tensor's finalizer may book its memory while this thread holds the lock.
        self._totals = [Totals(0)]
        self._unposted: deque[tuple[Item, sites.Site | None, float, Reroute]] = deque()
        self._extra_bytes: Counter[tuple[str, str]] = Counter()
        self._backends: dict[str, None] = {}
        self._policies: dict[str, None] = {}

    def describe(self, backend: str, policies: Iterable[str]) -> None:
        """Note what is being served, so that even a report with no rows says what was checked."""
        self._backends[backend] = None
        self._policies.update(dict.fromkeys(policies))

    def record(self, item: Item, seconds: float, reroute: Reroute, site: sites.Site | None) -> None:
        self._unposted.append((item, site, seconds, reroute))
        if len(self._unposted) > _BATCH:
            self._post()

    def _post(self) -> None:
        """Enter the recorded calls in the ledgers. Between two ops the CPU's caches are cold, so it pays to wait."""
        with self._lock:
            while self._unposted:
                item, site, seconds, reroute = self._unposted.popleft()
                key, (working, waited, to_host, to_device) = (item, site), spent(seconds, reroute)
                for totals in self._totals:
                    cost = totals.costs.get(key) or totals.costs.setdefault(key, [0, 0.0, 0.0, 0, 0])
                    cost[0] += 1
                    cost[1] += working
                    cost[2] += waited
                    cost[3] += to_host
                    cost[4] += to_device

    def hold(self, dtype: str, store: str, extra_bytes: int) -> None:
        """Book the memory that a stand-in takes beyond what its dtype would on the device. A release is negative."""
        key = dtype, store
        with self._lock:
            self._extra_bytes[key] += extra_bytes
            for totals in self._totals:
                totals.peak_extra_bytes[key] = max(totals.peak_extra_bytes[key], self._extra_bytes[key])

    def open(self) -> Totals:
        totals = Totals(self.device_calls)
        with self._lock:
            self._post()
            totals.peak_extra_bytes += self._extra_bytes
            self._totals.append(totals)
        return totals

    def close(self, totals: Totals) -> None:
        with self._lock:
            self._post()
            self._totals.remove(totals)

    def report(self, totals: Totals | None = None) -> Report:
        totals = totals or self._totals[0]
        with self._lock:
            self._post()
            costs = [(item, site, tuple(cost)) for (item, site), cost in totals.costs.items()]
            storage = [Storage(*key, peak) for key, peak in totals.peak_extra_bytes.copy().items()]
        rows = []
        for item, site, (calls, seconds, waited, to_host, to_device) in costs:
            cost = {"calls": calls, "seconds": seconds, "bytes_to_host": to_host, "bytes_to_device": to_device}
            lines = (Site(*site, **cost),) if site else ()  # type: ignore[arg-type]
            rows.append(Row(**item._asdict(), **cost, waited_seconds=waited, sites=lines))  # type: ignore[arg-type]
        return Report(
            rows,
            wall_seconds=time.perf_counter() - totals.started,
            device_calls=self.device_calls - totals.device_calls_before,
            backends=self._backends,
            policies=self._policies,
            storage=storage,
        )
