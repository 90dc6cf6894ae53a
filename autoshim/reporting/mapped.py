"""Memory-mapped files. The system keeps what was written even if the process aborts or is killed a moment later."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Callable


def create(folder: str | os.PathLike[str], suffix: str, size: int) -> mmap.mmap:
    """Map a new zero-filled file.

    If the folder is gone, as when a daemon outlives its command, map anonymous memory.
    """
    try:
        handle, _ = tempfile.mkstemp(suffix, dir=folder)
    except FileNotFoundError:
        return mmap.mmap(-1, size)
    with open(handle, "r+b") as file:
        file.write(bytes(size))  # Write real zeros. With a sparse file, a full disk would cause a bus error later.
        file.flush()
        return mmap.mmap(handle, size)


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each forked child, which would otherwise write to its parent's mapped files."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
