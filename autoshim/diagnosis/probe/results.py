"""The results of a run, kept in a JSON-lines file from which it can resume."""

from __future__ import annotations

import dataclasses
import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from autoshim import files
from autoshim.diagnosis.isolation.trial import Outcome, Status
from autoshim.errors import AutoshimError

Key = tuple[str, str, int]  #: Op, column and the sample's number.

_MAX_BYTES = 512 << 20


@dataclass(frozen=True)
class Result:
    op: str
    column: str
    index: int
    inputs: str
    outcome: Outcome

    @property
    def key(self) -> Key:
        return self.op, self.column, self.index

    @property
    def failed(self) -> bool:
        return self.outcome.status != "right"

    @property
    def crashed(self) -> bool:
        return self.outcome.crashed

    @property
    def shows_fault(self) -> bool:
        """Whether the device was seen to fail, even if a retry on the CPU saved the sample."""
        return self.outcome.status not in ("right", "untried") or bool(self.outcome.retried)

    @property
    def symptom(self) -> str:
        outcome = self.outcome
        if not self.failed and outcome.retried:
            return f"retried on the CPU: {outcome.retried[0]}"
        return outcome.reason if outcome.status == "wrong" else f"{outcome.status}: {outcome.reason}"

    @property
    def kind(self) -> str:
        """The symptom without its numbers, so that failures with one cause look the same."""
        if self.outcome.status == "wrong":
            return self.symptom.partition(":")[0]
        return re.sub(r"\[.*?\]|-?\d+", "", self.symptom)[:120]


class Results:
    """The results by key, optionally kept in a file.

    The file's first line holds the settings. Each later line is one sample's result, and replaces any earlier line for
    that sample.
    """

    def __init__(self, path: Path | None = None, **settings: Any) -> None:
        self.damaged = 0  #: Lines of the file that could not be read. Their samples run again.
        self._known: dict[Key, Result] = {}
        self._path = path
        self._lock = threading.Lock()
        header = {"format": 1, **settings}
        if path and path.is_file() and path.stat().st_size:
            self._read(path, header)
        else:
            self._append(json.dumps(header))

    def get(self, key: Key) -> Result | None:
        return self._known.get(key)

    def copy(self) -> Results:
        """The same results in memory only, so that additions are not written to the file."""
        other = Results()
        other._known = dict(self._known)
        return other

    def add(self, result: Result) -> None:
        fields = dataclasses.asdict(result)
        outcome = fields.pop("outcome")
        with self._lock:
            self._known[result.key] = result
            self._append(json.dumps({**fields, **outcome}))

    def _append(self, line: str) -> None:
        if self._path:
            files.append_text(self._path, line + "\n")

    def _read(self, path: Path, header: dict[str, Any]) -> None:
        text = files.read_text(path, _MAX_BYTES)
        theirs, *samples = map(_parsed, text.splitlines() or [""])
        if not {"format", "backend"} <= theirs.keys():
            raise AutoshimError(f"{path}: is not a results file of `autoshim probe`. It was left as it is.")
        if changed := [f"{name} was {theirs.get(name)!r}" for name in header if theirs.get(name) != header[name]]:
            raise AutoshimError(f"{path}: cannot be resumed: {', '.join(changed)}. Name another file to start afresh.")
        results = [result for result in map(_result_from, samples) if result]
        self._known = {result.key: result for result in results}
        self.damaged = len(samples) - len(results)
        if not text.endswith("\n"):  # A kill cut the last line short.
            self._append("")


def _parsed(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _result_from(fields: dict[str, Any]) -> Result | None:
    match fields:
        case {
            "op": str(op),
            "column": str(column),
            "index": int(index),
            "inputs": str(inputs),
            "status": status,
            "reason": str(reason),
            "on_device": bool() | None as on_device,
            "routes": list(routes),
            "retried": list(retried),
        } if status in get_args(Status) and all(isinstance(item, str) for item in routes + retried):
            return Result(op, column, index, inputs, Outcome(status, reason, on_device, routes, retried))
    return None
