"""The words and groupings that the terminal and the HTML page share. They work on `Report.to_dict()`."""

from __future__ import annotations

import os
from typing import Any

Data = dict[str, Any]

AMOUNTS = ("calls", "seconds", "bytes_to_host", "bytes_to_device")
AMOUNT_HEADERS = ("Calls", "Time", "To host", "To device")

#: The routes that compute on the CPU: autoshim's, the backend's own, and a stand-in's.
OFF_DEVICE = ("cpu", "fallback", "host")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.0f} B" if unit == "B" else f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if abs(seconds) >= 1 else f"{seconds * 1000:.1f} ms"


def amounts(entry: Data) -> list[str]:
    """The cells for `AMOUNTS`."""
    calls, seconds, to_host, to_device = (entry[name] for name in AMOUNTS)
    return [f"{calls:,}", duration(seconds), size(to_host), size(to_device)]


def place(site: Data) -> str:
    """`file:line`, without the current folder."""
    return f"{site['file'].removeprefix(os.getcwd() + os.sep)}:{site['line']}"


def op_name(row: Data) -> str:
    return row["op"].removeprefix("aten::")


def headline(report: Data) -> str:
    if not report["backends"] and not report["rows"]:
        return "Nothing was checked: no device backend was being served."
    rerouted = sum(row["calls"] for row in report["rows"])
    if not rerouted:
        return f"No call needed help, of {report['device_calls']:,} that were checked."
    if not report["cpu_calls"]:
        return f"Everything stayed on the device. Calls rerouted there: {rerouted:,}."
    # Under `observe`, only the ops that fall back are seen, and their share would say nothing.
    of_ops = f"{report['share_of_calls']:.1%} of the ops seen and " if report["device_calls"] else ""
    return (
        f"{report['cpu_calls']:,} of {rerouted:,} rerouted calls left the device: "
        f"{of_ops}{report['share_of_time']:.1%} of "
        f"{duration(report['wall_seconds'])}, with {size(report['bytes_to_host'])} to the host "
        f"and {size(report['bytes_to_device'])} back."
    )


def footnotes(report: Data) -> list[str]:
    notes = [
        f"{entry['dtype']} was kept {'on the host' if entry['store'] == 'host' else 'as ' + entry['store']}, "
        f"which took up to {size(entry['peak_extra_bytes'])} more memory there."
        for entry in report["storage"]
    ]
    waited = sum(row["waited_seconds"] for row in report["rows"])
    if waited >= 0.001:
        notes.append(f"{duration(waited)} of waiting for earlier device work is not billed to any row.")
    if report["backends"]:
        notes.append(f"Backend: {', '.join(report['backends'])}. Policies: {', '.join(report['policies']) or 'none'}.")
    return notes


def by_line(report: Data) -> list[Data]:
    """The same costs, added up for each line of the program, the most costly first."""
    lines: dict[str, Data] = {}
    for row in report["rows"]:
        for site in row["sites"]:
            total = lines.setdefault(place(site), {"place": place(site), "ops": [], **dict.fromkeys(AMOUNTS, 0)})
            total["ops"].append(f"{op_name(row)} ({row['route']})")
            for name in AMOUNTS:
                total[name] += site[name]
    return sorted(lines.values(), key=lambda total: -total["seconds"])
