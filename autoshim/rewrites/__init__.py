"""On-device equivalents of ops, by subject. To add one, write a function under `@implements` in the fitting module.

These formulas are independent of the backend. A formula that corrects one backend's kernel is in
`backends/<folder>/corrections/`.
"""

from __future__ import annotations

import sys

from autoshim.backends.base import Backend
from autoshim.dispatch import implementations
from autoshim.dispatch.implementations import Implementation, Kind
from autoshim.ops import Op
from autoshim.ops.call import Call


def find(call: Call) -> list[Implementation]:
    """The corrections and formulas that accept a call, in the order in which to try them."""
    return [each for each in formulas(call.op, call.backend) if each.accepts(call)]


def formulas(op: Op, backend: Backend) -> list[Implementation]:
    """A backend's corrections and formulas for an overload, and then those for its functional variant."""
    known, names = table(backend), dict.fromkeys([op.name, (op.functional or op).name])
    usable = (each for name in names for each in known.get(name, ()) if each.backend in (None, backend.folder))
    return [each for each in usable if each.kind in (Kind.CORRECTION, Kind.FORMULA, Kind.COMPLEX_FORMULA)]


def table(backend: Backend | type[Backend] = Backend) -> dict[str, list[Implementation]]:
    """Load this package's formulas and a backend's corrections, and return the table of implementations."""
    implementations.load(sys.modules[__name__])
    backend.load_corrections()
    return implementations.TABLE
