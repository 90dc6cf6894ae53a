"""From calls that went wrong to policy entries, and from those to the user's file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path

from autoshim import files, ops
from autoshim.diagnosis.learn import infer
from autoshim.diagnosis.trial import Fault, Target
from autoshim.diagnosis.worker import Died, WorkerError
from autoshim.errors import PolicyError
from autoshim.ops.call import dtype_name
from autoshim.policy import reader, to_toml
from autoshim.policy.model import FORMAT


class Learner:
    """Proposes the narrowest entries for a fault, and if that comes back all the same, the bluntest."""

    def __init__(self) -> None:
        self.studied: set[str] = set()  #: The calls that have had their narrowest entries.

    def entries(self, faults: Sequence[Fault], target: Target) -> list[str]:
        """Policy entries as TOML, in order."""
        new = [fault for fault in faults if str(fault.call) not in self.studied]
        self.studied.update(str(fault.call) for fault in new)
        narrowest = []
        with contextlib.suppress(Died, WorkerError):  # A call can be too much even for the CPU's side of a study.
            narrowest = infer.learn(new, target) if new else []
        # An error may be the program's own mistake, so it gets no rule that has not been seen to help.
        stubborn = [fault for fault in faults if fault.status != "raised" and not (narrowest and fault in new)]
        return narrowest + list(filter(None, map(_bluntest, stubborn)))


def _bluntest(fault: Fault) -> str | None:
    """For a failure that depends on more than the call shows: the CPU, for this op at these dtypes and this rank."""
    call, op = fault.call, ops.get(fault.call.op)
    if op.is_view or op.family.startswith("empty"):  # No route can replace these.
        return None
    inputs = dataclasses.replace(call, arguments={name: call.arguments[name] for name in op.tensor_inputs}).tensors
    rank = max((len(tensor.shape) for tensor in inputs or call.tensors), default=0)
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in inputs if tensor.on_device})
    when = {"min_rank": rank, "max_rank": rank} | ({"dtype": dtypes} if dtypes else {})
    reason = f"{'Differs from the CPU' if fault.status == 'wrong' else 'Aborts'}: {fault.reason}"
    return to_toml({"op": op.label, "when": when, "route": "cpu", "reason": reason, "evidence": "learned"})


def add_to_file(path: Path, entries: Sequence[str]) -> list[str]:
    """Add the entries that the file lacks, and return those. What it says already stays, comments included."""
    text = files.read_text(path, reader.MAX_BYTES, PolicyError) if path.exists() else f"format = {FORMAT}\n"
    new = [entry for entry in dict.fromkeys(entries) if entry.strip() not in text]
    if new:
        text = functools.reduce(_with_entry, new, text.rstrip("\n") + "\n")
        try:
            reader.parse(text, str(path))
        except PolicyError as error:
            raise PolicyError(f"{error}\nSo the file is unchanged. Add this by hand:\n\n" + "\n".join(new)) from None
        files.write_text(path, text)
    return new


def _with_entry(text: str, entry: str) -> str:
    """At the end, unless it is for the CPU and the op has a learned rule, which would go on taking its calls."""
    opening = "".join(entry.splitlines(keepends=True)[:2])
    learned = re.search(rf'^{re.escape(opening)}(.+\n)*?evidence = "learned"', text, re.MULTILINE)
    if learned and '\nroute = "cpu"\n' in entry:
        return f"{text[: learned.start()]}{entry}\n{text[learned.start() :]}"
    return f"{text}\n{entry}"
