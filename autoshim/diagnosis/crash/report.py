"""Describing a crash in plain text, which can be pasted into a policy or a bug report."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoshim.backends import descriptors, messages
from autoshim.diagnosis.crash.analysis import DEVICE_LOST, Crash
from autoshim.diagnosis.crash.recorder import Entry
from autoshim.diagnosis.isolation.spec import TensorSpec
from autoshim.diagnosis.watching.origins import place
from autoshim.ops import call as calls
from autoshim.reporting.sites import Site

_LABEL_WIDTH = 12
_TENSORS_SHOWN = 8
_FRAMES_SHOWN = 6
_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep


def describe(crash: Crash, backend: str) -> str:
    who = "a process that the program started" if crash.in_child else "the program"
    how = f"was killed by {crash.cause}" if crash.was_killed else f"died ({crash.cause})"
    if crash.cause == DEVICE_LOST:
        how = DEVICE_LOST
    if crash.calls:
        headline = f"{who} {how} {'while it was in' if crash.was_killed else 'in'} {crash.culprit.call.label}."
        sections = dict(_culprit(crash))
    else:
        headline = f"{who} {how} outside any device op, so no op is to blame."
        frames = [site for site in crash.stack if not site[0].startswith(_OWN_FOLDER)]
        sections = {"Line": [line for site in frames[:_FRAMES_SHOWN] for line in _with_source(site)]}
    sections["Backend"] = [crash.message] if crash.message else []
    sections["Meaning"] = _meaning(crash, backend)
    sections["Meanwhile"] = [f"{_brief(entry)}, in another thread" for entry in crash.elsewhere]
    sections["Last ops"] = [_brief(entry) for entry in crash.before]
    rows = [
        f"  {'' if position else label:{_LABEL_WIDTH}}{line}"
        for label, lines in sections.items()
        for position, line in enumerate(lines)
    ]
    return "\n".join([f"autoshim: {headline}", *([""] if rows else []), *rows])


def _culprit(crash: Crash) -> Iterator[tuple[str, list[str]]]:
    call, origin = crash.culprit.call, crash.culprit.origin
    shown = {name: value for name, value in call.arguments.items() if call.is_shown(name)}
    yield "Op", [call.op]
    yield "Arguments", [line for name, value in shown.items() for line in _argument(name, value)]
    position = crash.calls.index(crash.culprit)
    yield "Called by", _distinct(crash.calls[:position][::-1])
    yield "It called", _distinct([entry for entry in crash.calls[position:] if entry.call.label != call.label])
    yield "Line", _with_source(origin.site)
    if origin.node:
        yield "Backward of", [origin.node]
        yield "Forward", _with_source(origin.forward_site)


def _distinct(entries: Sequence[Entry]) -> list[str]:
    """The calls as text, without the repeats that an op's functional and `out=` variants would give."""
    return list(dict.fromkeys(str(entry.call) for entry in entries))


def _argument(name: str, value: Any) -> list[str]:
    if isinstance(value, TensorSpec):
        return [f"{name} = {value}, strides {list(value.stride)}" + (f", offset {value.offset}" * bool(value.offset))]
    if isinstance(value, list) and any(isinstance(item, TensorSpec) for item in value):
        lines = [line for i, item in enumerate(value[:_TENSORS_SHOWN]) for line in _argument(f"{name}[{i}]", item)]
        return lines + ["..."] * (len(value) > _TENSORS_SHOWN)
    return [f"{name} = {calls.describe(value)}"]


def _meaning(crash: Crash, backend: str) -> list[str]:
    if message := messages.find(
        crash.message, descriptors.MODULES[backend].name if backend in descriptors.MODULES else ""
    ):
        return [message.meaning, *filter(None, ["" if message.device_lost else message.advice])]
    if crash.cause == DEVICE_LOST:
        return ["The device stopped responding after this call, and every tensor on it is lost."]
    if crash.was_killed:
        return ["It was stopped from outside. If not by you, then probably by the system, for lack of memory."]
    if crash.calls and not crash.message:
        return ["The backend crashed on these arguments, and left no message."]
    return []


def _with_source(site: Site | None) -> list[str]:
    if site is None:
        return []
    source = linecache.getline(*site).strip()
    return [place(site), *([f"    {source}"] if source else [])]


def _brief(entry: Entry) -> str:
    return f"{entry.call}" + (f"  {place(entry.origin.site)}" if entry.origin.site else "")
