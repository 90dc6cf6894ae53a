"""The store of a ledger's counts.

Under `autoshim run` the store is a memory-mapped file, so it is always up to date on disk. Writing at exit would lose
the counts of a killed worker or an aborted process.
"""

from __future__ import annotations

import json
import mmap
import struct
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from autoshim.reporting import mapped
from autoshim.reporting.report import Report, Row, Site, Storage

_SUFFIX = ".costs"
_FIRST_PAGE_BYTES = 1 << 12  # A DataLoader may start thousands of processes, each with a row or two.
#: An entry is the length of its key, five amounts, and the key as JSON, padded to keep the amounts aligned.
_HEAD = struct.Struct("q5d")

Key = tuple[Any, ...]
Entry = tuple[Key, list[float]]


class Journal:
    """Maps each key to five amounts, in files in `folder`, or in memory if there is no folder.

    `as_report` defines the keys.
    """

    def __init__(self, folder: str = "") -> None:
        self._folder = folder
        self._amounts: dict[Key, Any] = {}
        self._page: mmap.mmap | None = None

    def amounts(self, *key: Hashable) -> Any:
        """The five amounts of a key, initially zero. The caller updates them in place."""
        return self._amounts.get(key) or self._amounts.setdefault(key, self._append(key))

    def entries(self) -> list[Entry]:
        return [(key, list(amounts)) for key, amounts in self._amounts.copy().items()]

    def _append(self, key: Key) -> Any:
        if not self._folder:
            return [0.0] * 5
        text = json.dumps(key).encode()
        text += b" " * (-len(text) % 8)
        size = _HEAD.size + len(text)
        if self._page is None or self._page.tell() + size > len(self._page):
            grown = _FIRST_PAGE_BYTES if self._page is None else 2 * len(self._page)
            self._page = mapped.create(self._folder, _SUFFIX, max(size, grown))
        start = self._page.tell()
        self._page.write(bytes(_HEAD.size) + text)
        _HEAD.pack_into(self._page, start, len(text), 0, 0, 0, 0, 0)  # Written last: readers stop at length 0.
        return memoryview(self._page)[start + 8 : start + _HEAD.size].cast("d")


def read(folder: Path) -> Report | None:
    """The costs of all the processes together, or None if none of them imported torch."""
    entries = [entry for path in sorted(folder.glob(f"*{_SUFFIX}")) for entry in _entries(path.read_bytes())]
    return as_report(entries) if entries else None


def _entries(page: bytes) -> Iterator[Entry]:
    start = 0
    while start + _HEAD.size <= len(page):
        length, *amounts = _HEAD.unpack_from(page, start)
        if not length:
            return
        start += _HEAD.size + length
        yield json.loads(page[start - length : start]), amounts


def as_report(entries: list[Entry]) -> Report:
    rows, others = [], Report()
    for (kind, *key), amounts in entries:
        if kind == "row":
            rows.append(_row(*key, *amounts))
        elif kind == "process":
            others += Report(wall_seconds=amounts[0], device_calls=int(amounts[1]))
        elif kind == "storage":
            others += Report(storage=[Storage(key[0], key[1], int(amounts[0]))])
        elif kind == "adapter":
            others += Report(adapters=key)
        else:
            others += Report(backends=key[:1], policies=key[1:])
    return Report(rows) + others


def _row(item: list[str], place: list[Any] | None, *amounts: float) -> Row:
    op, route, reason, rule, remedy = item
    calls, seconds, waited, to_host, to_device = amounts
    cost = int(calls), seconds, int(to_host), int(to_device)
    return Row(op, route, reason, *cost, (Site(place[0], place[1], *cost),) if place else (), waited, rule, remedy)
