"""On-device equivalents of ops, by subject. To add one, write a function under `@implements` in the fitting module.

These formulas are independent of the backend. A formula that corrects one backend's kernel is in
`backends/<folder>/corrections/`.
"""

from __future__ import annotations

import sys

from autoshim.backends.base import Backend
from autoshim.dispatch import implementations
from autoshim.dispatch.implementations import Implementation
from autoshim.ops.call import Call


def find(call: Call) -> list[Implementation]:
    """The corrections and formulas that accept a call, in the order in which to try them."""
    table(call.backend)
    return [each for each in implementations.formulas(call.op, call.backend.folder) if each.accepts(call)]


def table(backend: Backend | type[Backend] = Backend) -> dict[str, list[Implementation]]:
    """Load this package's formulas and a backend's corrections, and return the table of implementations."""
    implementations.load(sys.modules[__name__])
    backend.load_corrections()
    return implementations.TABLE
