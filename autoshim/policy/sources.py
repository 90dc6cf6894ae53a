"""Where policies come from, in order of precedence."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from autoshim.files import StrPath, policy_paths
from autoshim.policy.model import Policy
from autoshim.policy.reader import read


def load(paths: Iterable[StrPath] = (), builtin: bool = True, ambient: bool = True) -> list[Policy]:
    """The user's files, as `policy_paths` finds them, and then the shipped policies."""
    return [*map(read, policy_paths(paths, ambient)), *(shipped() if builtin else ())]


@functools.cache
def shipped(backend: str | None = None) -> tuple[Policy, ...]:
    """All of them, or one backend's: `enable()` has no time to parse the others."""
    package = Path(__file__).parents[1]
    # The wheel carries the folder inside the package; a checkout has it beside.
    folder = package / "policies" if (package / "policies").is_dir() else package.parent / "policies"
    paths = sorted(folder.glob("*.toml"))
    if backend is not None:
        paths = [path for path in paths if f'backend = "{backend}"' in path.read_text("utf-8").splitlines()]
    return tuple(read(path, shipped=True) for path in paths)
