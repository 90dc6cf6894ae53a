"""On-device equivalents of ops, by subject. To add one, write a function under `@rewrite` in the fitting module.

They know no backend. A formula that corrects one backend's kernel is in `backends/<folder>/corrections/`.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from pathlib import Path

from autoshim._torch.dispatch import Kernel
from autoshim.dispatch import implementations
from autoshim.dispatch.implementations import Implementation
from autoshim.ops.call import Call


def find(call: Call) -> list[Kernel]:
    """The formulas of this very overload whose conditions a call meets, in the order in which to try them."""
    table(call.backend.folder)
    found = implementations.formulas(call.op, call.backend.folder)
    return [each.kernel for each in found if each.op == call.op.name and each.accepts(call)]


def table(folder: str = "") -> dict[str, list[Implementation]]:
    """The table, with the corrections of the backend that has this folder."""
    _load("rewrites")
    _load("rewrites", "complex")
    _load("backends", folder, "corrections")
    return implementations.TABLE


@functools.cache
def _load(*package: str) -> None:
    """At first use, so that `enable()` stays quick."""
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1].joinpath(*package))]):
        importlib.import_module(".".join(["autoshim", *package, module.name]))
