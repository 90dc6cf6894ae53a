"""The score and the list of failures, for a terminal."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from autoshim.diagnosis.probe.columns import COLUMNS
from autoshim.diagnosis.probe.results import Result

_COUNTED = ("wrong", "raised", "aborted", "hung", "untried", "retried")


def score(results: Sequence[Result]) -> Table:
    """Per column, the share of samples that were right and the share that were right without leaving the device."""
    groups = {column: [result for result in results if result.column == column] for column in COLUMNS}
    tallies = {name: _tally(group) for name, group in {**groups, "all": results}.items() if group}
    shares = ["right", "on device"] if any(r.outcome.on_device is not None for r in results) else ["right"]
    counts = [heading for heading in _COUNTED if tallies["all"][heading]]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    table.add_column("column", no_wrap=True)
    for heading in ("samples", *shares, *counts):
        table.add_column(heading, justify="right")
    for name, tally in tallies.items():
        table.add_row(
            name,
            str(tally["samples"]),
            *(_percent(tally[heading], tally["samples"]) for heading in shares),
            *(str(tally[heading] or "") for heading in counts),
            style="bold" if name == "all" else None,
        )
    return table


def _tally(results: Sequence[Result]) -> Counter[str]:
    tally = Counter[str](result.outcome.status for result in results)
    tally["samples"] = len(results)
    tally["on device"] = sum(not result.failed and bool(result.outcome.on_device) for result in results)
    tally["retried"] = sum(bool(result.outcome.retried) for result in results)
    return tally


def failures(results: Sequence[Result]) -> Iterator[Text]:
    """For each op, worst first, each kind of failure with its columns and its simplest sample."""
    totals = Counter(result.op for result in results)
    by_op: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.shows_fault:
            by_op[result.op].append(result)
    for op, group in sorted(by_op.items(), key=lambda item: -sum(result.failed for result in item[1])):
        yield Text.assemble((op, "bold"), f": {sum(result.failed for result in group)} of {totals[op]} fail")
        kinds: dict[str, list[Result]] = defaultdict(list)
        for result in group:
            kinds[result.kind].append(result)
        for alike in sorted(kinds.values(), key=len, reverse=True):
            columns = ", ".join(f"{column} {n}" for column, n in Counter(result.column for result in alike).items())
            example = min(alike, key=lambda result: (result.column != alike[0].column, len(result.inputs)))
            yield Text(f"  {example.symptom}", style="red" if example.failed else "yellow")
            yield Text(f"    in {columns}; such as ({example.inputs})")
            if example.outcome.routes:
                yield Text(f"    routed {', '.join(example.outcome.routes)}".replace("aten::", ""), style="dim")


def shortfall(results: Sequence[Result], percent: float) -> str | None:
    """Why the results miss a target, if they do. Any crash is a miss, whatever the share that is right."""
    right = sum(not result.failed for result in results)
    if 100 * right < percent * len(results):
        return f"{_percent(right, len(results))} of the samples are right, and the target is {percent:g}%"
    crashes = sum(result.crashed or result.outcome.status == "untried" for result in results)
    return f"{crashes} of the samples kill or hang the process" if crashes else None


def _percent(part: int, whole: int) -> str:
    """Format a percentage, rounded down so that 100% means all."""
    return f"{math.floor(10000 * part / whole) / 100:.2f}%"
