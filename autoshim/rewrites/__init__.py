"""On-device equivalents of ops, by subject. To add one, write a function under `@rewrite` in the fitting module."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from autoshim._torch.dispatch import Kernel
from autoshim.ops import Op
from autoshim.rewrites.registry import REWRITES


def find(op: Op) -> Kernel | None:
    """The rewrite of this very overload, if there is one."""
    return table().get(op.name)


@functools.cache
def table() -> dict[str, Kernel]:
    """Every rewrite, by the name of its overload."""
    # Imported at the first reroute and not by `enable()`, which has to be quick.
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return REWRITES
