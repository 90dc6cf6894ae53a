"""The words and groupings that the terminal and the HTML page share. They work on `Report.to_dict()`."""

from __future__ import annotations

import os
from typing import Any

Data = dict[str, Any]

AMOUNTS = ("calls", "seconds", "bytes_to_host", "bytes_to_device")
AMOUNT_HEADERS = ("Calls", "Time", "To host", "To device")

#: The routes that compute on the CPU: autoshim's, the backend's own, and a stand-in's.
OFF_DEVICE = ("cpu", "fallback", "host")
ON_DEVICE = ("rewrite", "reshape", "cast", "kernel")

# The verdict calls CPU time negligible below this share, and omits stand-ins' memory below this size.
_NOTABLE_SHARE = 0.01
_NOTABLE_BYTES = 100e6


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def headline(report: Data) -> str:
    """The verdict, in one line."""
    if not report["backends"] and not report["rows"]:
        return "Nothing was checked: no device backend was being served."
    rerouted = sum(row["calls"] for row in report["rows"])
    if not rerouted and not report["device_calls"]:  # The program may not have used the device.
        verdict = "No call needed help."
    elif not report["cpu_calls"]:
        helped = f"{counted(rerouted, 'call')} got a workaround, which needs no action"
        verdict = f"Everything stayed on the device. {helped if rerouted else 'No call needed help'}."
    else:
        share = report["share_of_time"]
        verdict = (
            f"{counted(report['cpu_calls'], 'call')} ran on the CPU and took {share:.1%} of "
            f"{duration(report['wall_seconds'])}{': too little to slow this run' * (share < _NOTABLE_SHARE)}."
        )
    large = [_memory(entry) for entry in report["storage"] if entry["peak_extra_bytes"] >= _NOTABLE_BYTES]
    device = [f"Device: {', '.join(report['adapters'])}."] if report["adapters"] else []
    return " ".join([verdict, *large, *device])


def causes(report: Data) -> list[list[Data]]:
    """The rows that left the device, grouped by why they did, the most costly group first."""
    groups: dict[tuple[str, str], list[Data]] = {}
    for row in report["rows"]:
        if row["route"] in OFF_DEVICE:
            groups.setdefault((why(row), row["remedy"]), []).append(row)
    return sorted(groups.values(), key=lambda rows: -sum(row["seconds"] for row in rows))


def cost(rows: list[Data]) -> str:
    calls, seconds, to_host, to_device = (sum(row[name] for row in rows) for name in AMOUNTS)
    return f"{counted(calls, 'call')}, {duration(seconds)}, {size(to_host + to_device)} copied"


def places(row: Data) -> str:
    first, *others = row["sites"]
    return place(first) + (f" and {counted(len(others), 'other line')}" if others else "")


def why(row: Data) -> str:
    """A row's reason, followed by the policy file and rule number if it comes from a policy."""
    is_in_a_file = ", " in row["rule"] and row["rule"] not in row["reason"]
    return f"{row['reason']} ({row['rule']})" if is_in_a_file else row["reason"]


def advice(row: Data) -> str:
    if row["remedy"].strip():
        return row["remedy"]
    if row["route"] == "fallback":
        return "That is the backend's own fallback. `autoshim explain OP` says where autoshim would run it."
    return "If it is slow, call it less often or on less data, or keep its inputs on the CPU."


def _memory(entry: Data) -> str:
    return (
        f"{entry['dtype']} was kept {'on the host' if entry['store'] == 'host' else 'as ' + entry['store']}, "
        f"which took up to {size(entry['peak_extra_bytes'])} more memory there."
    )


def footnotes(report: Data) -> list[str]:
    notes = [_memory(entry) for entry in report["storage"] if entry["peak_extra_bytes"] < _NOTABLE_BYTES]
    if report["cpu_calls"]:
        # Under `observe`, only the ops that fall back are seen, and their share would say nothing.
        share = f"{report['share_of_calls']:.1%} of the ops seen ran on the CPU. " * bool(report["device_calls"])
        to_host, back = size(report["bytes_to_host"]), size(report["bytes_to_device"])
        notes.append(f"{share}{to_host} went to the host, and {back} back.")
    waited = sum(row["waited_seconds"] for row in report["rows"])
    if waited >= 0.001:
        notes.append(f"{duration(waited)} of waiting for earlier device work is not billed to any row.")
    if report["backends"]:
        notes.append(f"Backend: {', '.join(report['backends'])}. Policies: {', '.join(report['policies']) or 'none'}.")
    return notes


def by_line(report: Data) -> list[Data]:
    """The report's costs, added up for each line of the program, the most costly first."""
    lines: dict[str, Data] = {}
    for row in report["rows"]:
        for site in row["sites"]:
            total = lines.setdefault(place(site), {"place": place(site), "ops": [], **dict.fromkeys(AMOUNTS, 0)})
            total["ops"].append(f"{op_name(row)} ({row['route']})")
            for name in AMOUNTS:
                total[name] += site[name]
    return sorted(lines.values(), key=lambda total: -total["seconds"])
