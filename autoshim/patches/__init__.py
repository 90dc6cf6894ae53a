"""Mending what is not an op. A policy names the patches that a backend needs.

A patch is a module with a function `install(installation)`: `module_to` is `patches/module_to.py`, and one that is
peculiar to a backend, such as `directml.views`, is `backends/directml/patches/views.py`.
"""

from __future__ import annotations

import functools
import pkgutil
from pathlib import Path


@functools.cache
def names() -> dict[str, str]:
    """Each patch's module, by the patch's name. Nothing is imported."""
    here = Path(__file__).parent
    places = {"": (here, __name__)}
    for folder in here.parent.glob("backends/*/patches"):
        places[f"{folder.parent.name}."] = (folder, f"autoshim.backends.{folder.parent.name}.patches")
    return {
        prefix + module.name: f"{package}.{module.name}"
        for prefix, (folder, package) in places.items()
        for module in pkgutil.iter_modules([str(folder)])
        if not module.name.startswith("_")
    }
