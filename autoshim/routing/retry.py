"""Deciding which errors of a backend's kernel allow the call to be retried on the CPU."""

from __future__ import annotations

import traceback
from typing import Any

from autoshim.backends.base import Backend
from autoshim.errors import AutoshimError
from autoshim.ops import families
from autoshim.ops.call import Call, dtype_name
from autoshim.policy import Rule, to_toml
from autoshim.routing import advice

RETRIED = "learned from an error"  #: The `source` of a rule that a retry made.

# What PyTorch and pybind11 turn C++ exceptions into. A message that is not UTF-8 gives a ValueError.
_KERNEL_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError)


def is_from_the_kernel(error: Exception, backend: Backend) -> bool:
    """Whether an error came from the backend's kernel, and not from autoshim or from the program's own code."""
    return (
        isinstance(error, _KERNEL_ERRORS)
        and not isinstance(error, AutoshimError)
        and not is_the_programs(error, backend)
    )


def is_the_programs(error: Exception, backend: Backend) -> bool:
    """Whether the program's own code raised an error, as in a hook, a dispatch mode or a signal handler."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return str(innermost.f_globals.get("__name__")).partition(".")[0] not in ("torch", "autoshim", backend.name)


def is_repeatable(call: Call) -> bool:
    """Whether a failed call is safe to retry: it writes no input, or it is idempotent."""
    written = {id(tensor) for tensor in call.tensors(call.op.written)}
    return call.op.family in families.IDEMPOTENT or written.isdisjoint(map(id, call.inputs))


def rule_for(call: Call, error: Exception) -> Rule:
    """The rule under which a retry is reported. Its remedy is a policy entry that sends such calls to the CPU."""
    reason = f"The backend raised {advice.summary(error, call.backend)}"
    table = cpu_entry(call, reason)
    remedy = f"To keep this from the start, add to autoshim.toml:\n{to_toml(table)}"
    return Rule("cpu", reason, remedy=remedy, evidence="learned", source=RETRIED, table=table)


def cpu_entry(call: Call, reason: str) -> dict[str, Any]:
    """A policy entry that sends calls like a failed one to the CPU: the same op, dtypes, rank and unusual layout."""
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in call.operands if not tensor.is_cpu})
    when: dict[str, Any] = {"dtype": dtypes} if dtypes else {}
    if not all(tensor.numel() for tensor in call.inputs):
        when["empty"] = True
    elif not all(tensor.is_contiguous() for tensor in call.inputs):
        when["contiguous"] = False
    when |= {"min_rank": call.rank, "max_rank": call.rank}
    return {"op": call.op.label, "when": when, "route": "cpu", "reason": reason, "evidence": "learned"}
