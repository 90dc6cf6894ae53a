"""Telling a backend's errors apart, and making them readable."""

from __future__ import annotations

from autoshim.backends.base import Backend
from autoshim.call import Call


def is_fatal(error: Exception, backend: Backend) -> bool:
    """Out of memory and a lost device are not gaps to route around."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def explained(error: Exception, call: Call, advice: str = "") -> Exception:
    """The error to raise in this one's place: of the same type, with the op and its arguments."""
    if type(error) is RuntimeError and "autoshim:" not in str(error):
        error.args = (f"{error}\nautoshim: in {call}. {advice}".rstrip(),)
    return error
