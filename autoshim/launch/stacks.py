"""The Python stack of a process that crashes, which faulthandler writes to a file in the job's folder."""

from __future__ import annotations

import atexit
import faulthandler
import os
import re
import sys
from pathlib import Path

from autoshim.launch import windows

_SUFFIX = ".stack"

# The first line of a dump, as CPython's Modules/faulthandler.c writes it. For a Windows exception that has no name, it
# gives the code.
_HEADLINE = re.compile(r"^(?:Fatal Python error|Windows fatal exception): (code 0x([0-9a-f]+)|.*)", re.MULTILINE)


def keep(folder: str) -> None:
    """Have this process leave its stack in the folder if it crashes."""
    if os.path.isdir(folder):
        file = os.open(Path(folder, f"{os.getpid()}{_SUFFIX}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(file)
        if sys.platform == "win32":
            # Empty the file on a normal exit, since faulthandler also dumps Windows exceptions that get handled.
            atexit.register(os.ftruncate, file, 0)


def read(folder: Path) -> dict[int, str]:
    """Map each process id to its last crash dump, or to "" if it has none. The oldest file comes first."""
    paths = sorted(folder.glob(f"*{_SUFFIX}"), key=lambda path: path.stat().st_mtime)
    return {int(path.stem): last_crash(path.read_text("utf-8", "replace")) for path in paths}


def last_crash(text: str) -> str:
    """The last faulthandler dump in a text.

    Returns "" if there is none, or if it is of a non-fatal exception, such as one from COM.
    """
    for headline in list(_HEADLINE.finditer(text))[-1:]:
        if headline[2] is None or windows.crash(int(headline[2], 16)):
            return text[headline.start() :]
    return ""


def cause(dump: str) -> str:
    """The cause of death in a dump's first line, in lower case."""
    return headline[1].lower() if (headline := _HEADLINE.match(dump)) else ""
