"""Where policies come from, in order of precedence."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from autoshim.backends.descriptors import DESCRIPTORS
from autoshim.errors import PolicyError
from autoshim.files import SHIPPED_POLICIES, StrPath, policy_paths
from autoshim.policy.model import Policy
from autoshim.policy.reader import parse, read

_SHIPPED = {"cuda": "cuda.toml", **{each.module: f"{each.name}.toml" for each in DESCRIPTORS}}


def load(paths: Iterable[StrPath] = (), builtin: bool = True, ambient: bool = True) -> list[Policy]:
    """The user's files, as `policy_paths` finds them, and then the shipped policies."""
    return [*map(read, policy_paths(paths, ambient)), *(shipped() if builtin else ())]


@functools.cache
def shipped(backend: str | None = None) -> tuple[Policy, ...]:
    """The shipped policies, or only one backend's, which keeps `enable()` quick."""
    paths = [SHIPPED_POLICIES / file for name, file in _SHIPPED.items() if backend in (None, name)]
    for path in paths:
        if not path.is_file():
            raise PolicyError(
                f"{path} is missing, and without its rules the backend would give wrong results. Install autoshim "
                "again. A frozen application must bundle autoshim's data files, as its hook for PyInstaller does."
            )
    return tuple(parse(path.read_text("utf-8"), path.name, shipped=True) for path in paths)
