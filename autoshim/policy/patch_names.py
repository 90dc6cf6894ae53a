"""The patches that a policy can name.

`module_to` is `patches/module_to.py`, and `directml.views` is `backends/directml/patches/views.py`.
"""

from __future__ import annotations

import functools
import pkgutil
from pathlib import Path


@functools.cache
def modules() -> dict[str, str]:
    """Each patch's module, by the patch's name. Nothing is imported."""
    package = Path(__file__).parents[1]
    places = {"": package / "patches"} | {f"{path.parent.name}.": path for path in package.glob("backends/*/patches")}
    return {
        prefix + module.name: ".".join(["autoshim", *folder.relative_to(package).parts, module.name])
        for prefix, folder in places.items()
        for module in pkgutil.iter_modules([str(folder)])
        if not module.name.startswith("_")
    }
