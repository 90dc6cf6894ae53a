"""Looking up private names that a later torch may lack. A missing name breaks only the feature that uses it."""

from __future__ import annotations

import pkgutil
from typing import Any, NoReturn

import torch

from autoshim.errors import AutoshimError


class Missing:
    """Takes the place of a name that this torch lacks, and raises when it is called."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return self._path.replace(":", ".")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AutoshimError(f"this needs {self}, which torch {torch.__version__} lacks. Try a newer autoshim.")


def private(*paths: str) -> Any:
    """The object at the first `module:attribute` path that exists, or else a `Missing`."""
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
    return Missing(paths[0])
