"""On-device equivalents of ops, by subject. To add one, write a function under `@rewrite` in the fitting module.

They know no backend. A formula that corrects one backend's kernel is in `backends/<folder>/corrections/`.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from pathlib import Path

from autoshim._torch.dispatch import Kernel
from autoshim.backend import Backend
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.rewrites.registry import FORMULAS, Formula


def formulas(op: Op, backend: Backend) -> list[Formula]:
    """The formulas of this very overload that a backend may use."""
    return [formula for formula in table(backend.folder).get(op.name, ()) if formula.backend in (None, backend.folder)]


def find(call: Call) -> list[Kernel]:
    """The formulas whose conditions a call meets, in the order in which to try them."""
    return [each.function for each in formulas(call.op, call.backend) if each.when is None or each.when(call)]


@functools.cache
def table(folder: str = "") -> dict[str, list[Formula]]:
    """The registry, with the corrections of the backend that has this folder. `enable()` has no time to load it."""
    package = Path(__file__).parents[1]
    for parts in [("rewrites",), ("backends", folder, "corrections")]:
        for module in pkgutil.iter_modules([str(package.joinpath(*parts))]):
            importlib.import_module(".".join(["autoshim", *parts, module.name]))
    return FORMULAS
