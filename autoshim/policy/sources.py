"""Where policies come from, in order of precedence."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from autoshim.files import StrPath
from autoshim.policy.model import Policy
from autoshim.policy.reader import read

ENVIRONMENT_VARIABLE = "AUTOSHIM_POLICY"
LOCAL_FILE = Path("autoshim.toml")


def load(paths: Iterable[StrPath] = (), builtin: bool = True) -> list[Policy]:
    """The given files, those of `AUTOSHIM_POLICY`, `./autoshim.toml`, and then the shipped policies."""
    found = [*paths, *filter(None, os.environ.get(ENVIRONMENT_VARIABLE, "").split(os.pathsep))]
    if LOCAL_FILE.is_file():
        found.append(LOCAL_FILE)
    distinct = {Path(path).expanduser().resolve(): None for path in found}
    return [*map(read, distinct), *(shipped() if builtin else ())]


@functools.cache
def shipped() -> tuple[Policy, ...]:
    package = Path(__file__).parents[1]
    # The wheel carries the folder inside the package; a checkout has it beside.
    folder = package / "policies" if (package / "policies").is_dir() else package.parent / "policies"
    return tuple(read(path, shipped=True) for path in sorted(folder.glob("*.toml")))
