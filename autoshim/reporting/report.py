"""The report as data, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from autoshim import files
from autoshim.errors import AutoshimError
from autoshim.reporting import html
from autoshim.reporting.wording import OFF_DEVICE, ON_DEVICE

FORMAT = 1
MAX_BYTES = 32 << 20
MAX_NESTING = 16


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    calls: int
    seconds: float = 0.0
    bytes_to_host: int = 0
    bytes_to_device: int = 0


@dataclass(frozen=True)
class Row:
    op: str
    route: str
    reason: str
    calls: int
    seconds: float
    bytes_to_host: int
    bytes_to_device: int
    sites: tuple[Site, ...]
    waited_seconds: float = 0.0
    rule: str = ""
    remedy: str = ""


@dataclass(frozen=True)
class Storage:
    """The peak extra memory of the stand-ins for one dtype, beyond what the dtype itself would take."""

    dtype: str
    store: str
    peak_extra_bytes: int


class Report:
    """What reroutes have cost: a row for each op, route and rule, the most costly first."""

    def __init__(
        self,
        rows: Iterable[Row] = (),
        *,
        wall_seconds: float = 0.0,
        device_calls: int = 0,
        backends: Iterable[str] = (),
        policies: Iterable[str] = (),
        storage: Iterable[Storage] = (),
        adapters: Iterable[str] = (),
    ) -> None:
        self.rows = _totals(rows, lambda row: (row.op, row.route, row.reason, row.rule))
        self.wall_seconds = wall_seconds
        self.device_calls = device_calls
        self.backends = tuple(dict.fromkeys(backends))
        self.policies = tuple(dict.fromkeys(policies))
        self.storage = tuple(storage)
        self.adapters = tuple(dict.fromkeys(adapters))

    @property
    def cpu_calls(self) -> int:
        return sum(row.calls for row in self.rows if row.route in OFF_DEVICE)

    @property
    def cpu_seconds(self) -> float:
        return sum(row.seconds for row in self.rows if row.route in OFF_DEVICE)

    @property
    def bytes_to_host(self) -> int:
        return sum(row.bytes_to_host for row in self.rows)

    @property
    def bytes_to_device(self) -> int:
        return sum(row.bytes_to_device for row in self.rows)

    @property
    def share_of_calls(self) -> float:
        """Of the kernel calls that autoshim saw, the share that ran on the CPU."""
        return self.cpu_calls / ((self.cpu_calls + self.device_calls) or 1)

    @property
    def share_of_time(self) -> float:
        """The share of wall time spent in calls that ran on the CPU, copies included."""
        return min(self.cpu_seconds / self.wall_seconds, 1.0) if self.wall_seconds else 0.0

    def __add__(self, other: Report) -> Report:
        """The report of two processes that ran side by side."""
        return Report(
            self.rows + other.rows,
            wall_seconds=max(self.wall_seconds, other.wall_seconds),
            device_calls=self.device_calls + other.device_calls,
            backends=self.backends + other.backends,
            policies=self.policies + other.policies,
            storage=_totals(self.storage + other.storage, lambda entry: (entry.dtype, entry.store)),
            adapters=self.adapters + other.adapters,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "backends": list(self.backends),
            "adapters": list(self.adapters),
            "policies": list(self.policies),
            "wall_seconds": self.wall_seconds,
            "device_calls": self.device_calls,
            "cpu_calls": self.cpu_calls,
            "share_of_calls": self.share_of_calls,
            "share_of_time": self.share_of_time,
            "bytes_to_host": self.bytes_to_host,
            "bytes_to_device": self.bytes_to_device,
            "storage": [dataclasses.asdict(entry) for entry in self.storage],
            "rows": [vars(row) | {"sites": [dict(vars(site)) for site in row.sites]} for row in self.rows],
        }

    def save(self, path: files.StrPath) -> None:
        """Write one self-contained page if the name ends in `.html`, and JSON otherwise."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        files.write_text(path, html.page(self.to_dict()) if is_page else json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: files.StrPath) -> Report:
        """Read a report that was saved as JSON."""
        try:
            document = json.loads(files.read_text(path, MAX_BYTES))
            if files.nesting(document) > MAX_NESTING:
                raise RecursionError
            return cls._from_dict(document)
        except RecursionError:
            raise AutoshimError(f"{path}: is nested more deeply than the limit of {MAX_NESTING} levels") from None
        except (ValueError, OverflowError) as error:
            raise AutoshimError(f"{path}: is not an autoshim report in JSON: {error}") from None

    @classmethod
    def _from_dict(cls, document: Any) -> Report:
        if _field(document, "format", int) != FORMAT:
            raise ValueError(f"it has format {document['format']}, and this autoshim reads format {FORMAT}")
        rows = [_read(Row, row) for row in _field(document, "rows", list)]
        for row in rows:
            if row.route not in ON_DEVICE + OFF_DEVICE:
                known = ", ".join(ON_DEVICE + OFF_DEVICE)
                raise ValueError(f"the route of {row.op[:40]!r} is {row.route[:40]!r}, which is none of {known}")
        return cls(
            rows,
            wall_seconds=_field(document, "wall_seconds", float, 0.0),
            device_calls=_field(document, "device_calls", int, 0),
            backends=map(str, _field(document, "backends", list, [])),
            policies=map(str, _field(document, "policies", list, [])),
            storage=[_read(Storage, entry) for entry in _field(document, "storage", list, [])],
            adapters=map(str, _field(document, "adapters", list, [])),
        )

    def print(self, by: str = "op", file: IO[str] | None = None, *, full: bool = True) -> None:
        """Draw the table, with a row for each `"op"` or `"line"`. Unless `full`, only sum up what left the device."""
        from autoshim.reporting import terminal  # rich is slow to import, and most of a run does not need it.

        if full:
            terminal.show(terminal.report(self.to_dict(), by), file or sys.stdout)
        else:
            terminal.show(terminal.summary(self.to_dict()), file or sys.stdout, wrap=False)

    def __str__(self) -> str:
        from autoshim.reporting import terminal

        return terminal.as_text(terminal.report(self.to_dict(), "op"))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.fragment(self.to_dict())


Entry = TypeVar("Entry", Row, Site, Storage)


def _totals(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> tuple[Entry, ...]:
    """Add up the entries that have the same key, and put the most costly first."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    totals = []
    for group in groups.values():
        if len(group) == 1 and len(getattr(group[0], "sites", ())) < 2:
            totals.append(group[0])
            continue
        amounts = [name for name, value in vars(group[0]).items() if isinstance(value, int | float) and name != "line"]
        changes: dict[str, Any] = {name: sum(getattr(entry, name) for entry in group) for name in amounts}
        if isinstance(group[0], Row):
            changes["sites"] = _totals([site for row in group for site in row.sites], lambda s: (s.file, s.line))  # type: ignore[attr-defined]
        totals.append(dataclasses.replace(group[0], **changes))
    return tuple(sorted(totals, key=lambda entry: -getattr(entry, "seconds", 0)))


def _read(kind: type[Entry], table: Any) -> Entry:
    values = {}
    for field in dataclasses.fields(kind):
        if field.name == "sites":
            values["sites"] = tuple(_read(Site, site) for site in _field(table, "sites", list))
        else:
            wanted = {"str": str, "int": int, "float": float}[str(field.type)]
            values[field.name] = _field(table, field.name, wanted, field.default)
    return kind(**values)  # type: ignore[arg-type]


def _field(table: Any, name: str, wanted: type, default: Any = dataclasses.MISSING) -> Any:
    value = table.get(name, default) if isinstance(table, dict) else dataclasses.MISSING
    if value is dataclasses.MISSING:
        raise ValueError(f"{name!r} is missing")
    if wanted in (int, float) and type(value) in (int, wanted) and 0 <= value < 2**63:
        return wanted(value)
    if wanted in (int, float) or not isinstance(value, wanted):
        raise ValueError(f"{name!r} is {str(value)[:40]!r}, not a valid {wanted.__name__}")
    return value
