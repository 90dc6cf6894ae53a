"""The wrong results and errors found in a running process, and the file that passes them to the command."""

from __future__ import annotations

import os
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from autoshim.diagnosis.isolation import spec
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.watching.origins import Origin

_FILE = "findings"
_KEPT_PER_OP = 4


@dataclass(frozen=True)
class Finding:
    """A call that the backend got wrong without crashing."""

    call: CallSpec
    problem: str
    origin: Origin
    #: A wrong answer, an error, or a write to a view that did not reach its base.
    kind: Literal["wrong", "raised", "lost"] = "wrong"

    def __str__(self) -> str:
        return f"{self.call}\n  {self.problem}\n  {self.origin}"


@dataclass
class Findings:
    items: list[Finding] = field(default_factory=list)  #: In the order in which they were met.
    checked: int = 0  #: The calls that `verify` compared with the CPU.

    @property
    def mismatches(self) -> list[Finding]:
        """The first wrong answer of each op."""
        first: dict[str, Finding] = {}
        for finding in self.items:
            if finding.kind != "raised":
                first.setdefault(finding.call.label, finding)
        return list(first.values())

    def verdict(self) -> str:
        wrong = self.mismatches
        if not wrong and not self.checked:
            return "autoshim: verify checked nothing: no op ran on a device that was being served."
        if not wrong:
            return f"autoshim: verify found no difference from the CPU in {self.checked:,} calls."
        count = "1 op that differs" if len(wrong) == 1 else f"{len(wrong)} ops that differ"
        order = ", first to last" * (len(wrong) > 1)
        return "\n\n".join([f"autoshim: verify found {count} from the CPU{order}:", *map(str, wrong)])


class Log:
    """One process's findings. In a job, each is written to disk at once, since the process may crash."""

    def __init__(self, folder: str) -> None:
        self.findings = Findings()
        self._folder = folder
        self._seen: set[Any] = set()
        self._kept: Counter[Any] = Counter()
        self._lock = threading.Lock()

    def add(self, finding: Finding) -> None:
        """Keep only a few findings for each op, which differ in dtype or rank, so that a loop cannot flood the log."""
        call = finding.call
        subject = call.label, finding.kind
        kind_of_call = subject, *((tensor.dtype, len(tensor.shape)) for tensor in call.tensors)
        with self._lock:
            if kind_of_call in self._seen or self._kept[subject] == _KEPT_PER_OP:
                return
            self._seen.add(kind_of_call)
            self._kept[subject] += 1
            is_first = self._kept[subject] == 1
            self.findings.items.append(finding)
            self._write([call, finding.problem, finding.origin, finding.kind])
        if is_first and finding.kind != "raised":
            file, line = finding.origin.site or ("<unknown>", 0)
            warnings.warn_explicit(f"autoshim: differs from the CPU: {finding}", RuntimeWarning, file, line)

    def close(self, checked: int) -> None:
        self.findings.checked = checked
        self._write(checked)

    def _write(self, item: Any) -> None:
        if os.path.isdir(self._folder):
            # All processes append to one file, which keeps the findings in order. Short appends are atomic.
            with open(Path(self._folder, _FILE), "ab", buffering=0) as file:
                file.write(spec.dumps(item).encode("ascii") + b"\n")


def read(folder: Path) -> Findings:
    """The findings of all of a job's processes."""
    findings, path = Findings(), folder / _FILE
    for line in path.read_text("ascii").splitlines() if path.exists() else ():
        try:
            item = spec.loads(line)
        except ValueError:  # The process was killed while writing this line.
            continue
        if isinstance(item, int):
            findings.checked += item
        else:
            findings.items.append(Finding(item[0], item[1], Origin.from_list(item[2]), item[3]))
    return findings
