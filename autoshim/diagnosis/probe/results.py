"""The results of a run, kept in a JSON-lines file from which it can resume."""

from __future__ import annotations

import dataclasses
import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoshim.diagnosis.trial import Outcome
from autoshim.errors import AutoshimError


@dataclass(frozen=True)
class Result:
    op: str
    column: str
    index: int
    inputs: str
    outcome: Outcome

    @property
    def key(self) -> tuple[str, str, int]:
        return self.op, self.column, self.index

    @property
    def failed(self) -> bool:
        return self.outcome.status != "right"


class Results:
    """The first line of the file holds the settings; each later line is one sample, and the last word on it counts."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self.known: dict[tuple[str, str, int], Result] = {}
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

    def add(self, result: Result) -> None:
        fields = dataclasses.asdict(result)
        outcome = fields.pop("outcome")
        with self._lock:
            self.known[result.key] = result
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
            self.known[result.key] = result
        if not text.endswith("\n"):
            self._append("")
