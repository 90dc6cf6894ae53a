"""From calls that went wrong to policy entries, and from those to the user's file."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from autoshim import ops
from autoshim.diagnosis.learn import infer
from autoshim.diagnosis.trial import Fault, Target
from autoshim.diagnosis.worker import Died, WorkerError
from autoshim.ops.call import dtype_name
from autoshim.policy import to_toml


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
