"""The results of a run, kept in a JSON-lines file from which it can resume."""

from __future__ import annotations

import dataclasses
import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoshim.diagnosis.trial import DEATHS, Outcome
from autoshim.errors import AutoshimError

Key = tuple[str, str, int]  #: Op, column and the sample's number.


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
    def died(self) -> bool:
        return self.outcome.status in DEATHS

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
    """The first line of the file holds the settings; each later line is one sample, and the last word on it counts."""

    def __init__(self, path: Path | None = None, **settings: Any) -> None:
        self._known: dict[Key, Result] = {}
        self._path = path
        self._lock = threading.Lock()
        header = {"format": 1, **settings}
        try:
            if path and path.exists() and path.stat().st_size:
                self._read(path, header)
            else:
                self._append(json.dumps(header))
        except OSError as error:
            raise AutoshimError(f"cannot keep results in {path}: {error.strerror}") from None

    def get(self, key: Key) -> Result | None:
        return self._known.get(key)

    def copy(self) -> Results:
        """The same results, apart from the file."""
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
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")

    def _read(self, path: Path, header: dict[str, Any]) -> None:
        text = path.read_text(encoding="utf-8", errors="replace")
        first, *lines = text.splitlines()
        try:
            theirs = json.loads(first)
            changed = [f"{name} was {theirs[name]!r}" for name in header if theirs[name] != header[name]]
        except (ValueError, KeyError, TypeError):
            raise AutoshimError(f"{path} is not a results file of `autoshim probe`; it was left as it is") from None
        if changed:
            raise AutoshimError(f"cannot resume from {path}: {', '.join(changed)}. Name another file to start afresh.")
        for line in lines:
            try:
                fields = json.loads(line)
                sample = [fields.pop(name) for name in ("op", "column", "index", "inputs")]
                result = Result(*sample, Outcome(**fields))  # type: ignore[call-arg]
            except (ValueError, KeyError, TypeError, AttributeError):  # cut short by a kill: that sample runs again
                continue
            self._known[result.key] = result
        if not text.endswith("\n"):
            self._append("")
