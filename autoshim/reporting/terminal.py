"""Drawing with rich. Text from users and files is always a `Text`, so it is never read as markup."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import IO, TypeVar

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from autoshim.errors import AutoshimError
from autoshim.reporting import wording
from autoshim.reporting.wording import AMOUNT_HEADERS, AMOUNTS, Data

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SITES_SHOWN = 3
_OPS_SHOWN = 3
_OPS_PER_LINE = 40
_CAUSES_SHOWN = 20
_ROWS_SHOWN = 300  # More than a real program has, and few enough for rich to lay out at once.

T = TypeVar("T")


def show(renderable: RenderableType, file: IO[str], wrap: bool = True) -> None:
    """Print, with an escape for each character that the stream's encoding lacks."""
    console = Console(file=file, highlight=False, soft_wrap=not wrap)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    if console.encoding.startswith("utf"):
        console.print(renderable)
        return
    with console.capture() as captured:
        console.print(renderable)
    escaped = captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text.from_ansi(escaped.removesuffix("\n")), soft_wrap=True)


def as_text(renderable: RenderableType) -> str:
    """Render as plain text with ASCII table borders, which any console can print."""
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    console = Console(file=stream, width=120, color_system=None, force_jupyter=False, highlight=False)
    with console.capture() as captured:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def plain(text: str, style: str = "") -> Text:
    printable = _CONTROL_CHARACTERS.sub(" ", text).encode("utf-8", "backslashreplace").decode("utf-8")
    return Text(printable, style)


def route(name: str) -> Text:
    return plain(name, "bold red" if name in (*wording.OFF_DEVICE, "error") else "green")


def table(*headers: str) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        numeric = header in AMOUNT_HEADERS
        grid.add_column(header, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    return grid


def summary(data: Data) -> Text:
    """The verdict, and then each cause of a fallback to the CPU, with its most costly ops and what to do about it."""
    lines = [_verdict(data)]
    causes = wording.causes(data)
    for rows in causes[:_CAUSES_SHOWN]:
        lines.append(Text())
        for row in rows[:_OPS_SHOWN]:
            where: list[str | Text] = [" at ", plain(wording.places(row), "cyan")] if row["sites"] else []
            lines.append(Text.assemble("  ", plain(wording.op_name(row), "bold"), *where, f": {wording.cost([row])}"))
        if rest := rows[_OPS_SHOWN:]:
            lines.append(plain(f"  and {wording.counted(len(rest), 'more op')}: {wording.cost(rest)}"))
        lines.append(plain(f"    Why: {wording.why(rows[0])}"))
        advice, *entry = wording.advice(rows[0]).rstrip().splitlines()
        lines += [plain(f"    {line}".rstrip(), "yellow") for line in (f"To do: {advice}", *entry)]
    if rest := [row for rows in causes[_CAUSES_SHOWN:] for row in rows]:
        lines.append(plain(f"\n  and {wording.counted(len(rest), 'more op')}, for other reasons: {wording.cost(rest)}"))
    if data["cpu_calls"]:
        lines.append(plain("\nFor every rerouted op: autoshim run --full-report, or enable(full_report=True).", "dim"))
    return _stacked(lines)


def _verdict(data: Data) -> Text:
    return Text.assemble(("autoshim: ", "bold"), plain(wording.headline(data)))


def report(data: Data, by: str) -> RenderableType:
    if by not in ("op", "line"):
        raise AutoshimError(f"a report is grouped by 'op' or by 'line', not by {by!r}")
    parts: list[RenderableType] = [_verdict(data)]
    if data["rows"]:
        parts.append(_by_op(data) if by == "op" else _by_line(data))
    return Group(*parts, *(plain(note, "dim") for note in wording.footnotes(data)))


def _by_op(data: Data) -> Table:
    grid = table("Op", "Route", *AMOUNT_HEADERS, "Why and where")
    for row in _top(data["rows"], grid):
        lines = [plain(row["reason"])]
        if row["remedy"]:
            lines.append(plain(row["remedy"].rstrip(), "yellow"))
        lines += [plain(f"{wording.place(s)} ({s['calls']:,}x)", "cyan") for s in row["sites"][:_SITES_SHOWN]]
        if len(row["sites"]) > _SITES_SHOWN:
            lines.append(plain(f"and {len(row['sites']) - _SITES_SHOWN} more", "dim"))
        grid.add_row(plain(wording.op_name(row), "bold"), route(row["route"]), *wording.amounts(row), _stacked(lines))
    return grid


def _by_line(data: Data) -> Table:
    grid = table("Line", *AMOUNT_HEADERS, "Ops")
    for total in _top(wording.by_line(data), grid):
        ops = total["ops"][:_OPS_PER_LINE] + ["..."] * (len(total["ops"]) > _OPS_PER_LINE)
        grid.add_row(plain(total["place"], "cyan"), *wording.amounts(total), plain(", ".join(ops)))
    return grid


def _top(rows: list[T], grid: Table) -> list[T]:
    """The first rows of a sorted list. The table's caption counts the others."""
    if len(rows) > _ROWS_SHOWN:
        more = wording.counted(len(rows) - _ROWS_SHOWN, "smaller row")
        grid.caption = plain(f"and {more}. A report that is saved as .html or .json has them all.")
    return rows[:_ROWS_SHOWN]


def _stacked(lines: Iterable[Text]) -> Text:
    return Text("\n").join(lines)


def changes(before: Data, after: Data) -> RenderableType:
    """What differs between two reports, op by op, the largest change in time first."""
    old, new = _per_op(before), _per_op(after)
    nothing = {"routes": [], **dict.fromkeys(AMOUNTS, 0)}
    pairs = [(name, old.get(name, nothing), new.get(name, nothing)) for name in old | new]
    grid = table("Op", "Route", *AMOUNT_HEADERS)
    changed = [(name, was, now) for name, was, now in pairs if was != now]
    for name, was, now in _top(sorted(changed, key=lambda pair: -abs(pair[2]["seconds"] - pair[1]["seconds"])), grid):
        cells = [[", ".join(entry["routes"]) or "none", *wording.amounts(entry)] for entry in (was, now)]
        style = "red" if now["bytes_to_host"] > was["bytes_to_host"] else "green"
        shown = (plain(a) if a == b else plain(f"{a} -> {b}", style) for a, b in zip(*cells, strict=True))
        grid.add_row(plain(name, "bold"), *shown)
    headlines = [plain(f"Before: {wording.headline(before)}"), plain(f"After:  {wording.headline(after)}")]
    return Group(*headlines, grid if grid.row_count else plain("No op changed."))


def _per_op(data: Data) -> dict[str, Data]:
    totals: dict[str, Data] = {}
    for row in data["rows"]:
        total = totals.setdefault(wording.op_name(row), {"routes": [], **dict.fromkeys(AMOUNTS, 0)})
        total["routes"] = sorted({*total["routes"], row["route"]})
        for name in AMOUNTS:
            total[name] += row[name]
    return totals
