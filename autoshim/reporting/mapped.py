"""Files written as memory. The system keeps what was written even if the process aborts or is killed a moment later."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Callable


def create(folder: str | os.PathLike[str], suffix: str, size: int) -> mmap.mmap:
    """A new file of zeros. If the folder has gone, as when a daemon outlives its command, plain memory."""
    try:
        handle, _ = tempfile.mkstemp(suffix, dir=folder)
    except FileNotFoundError:
        return mmap.mmap(-1, size)
    with open(handle, "r+b") as file:
        file.write(bytes(size))  # Not a sparse file, with which a full disk would be a bus error later on.
        file.flush()
        return mmap.mmap(handle, size)


def after_fork(reset: Callable[[], object]) -> None:
    """A forked child shares its parent's mappings, and has to start its own."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
