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

# The first line of a dump, as CPython's Modules/faulthandler.c writes it. An exception with no name has its code.
_HEADLINE = re.compile(r"^(?:Fatal Python error|Windows fatal exception): (code 0x([0-9a-f]+)|.*)", re.MULTILINE)


def keep(folder: str) -> None:
    """Have this process leave its stack in the folder if it crashes."""
    if os.path.isdir(folder):
        file = os.open(Path(folder, f"{os.getpid()}{_SUFFIX}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(file)
        if sys.platform == "win32":
            # faulthandler dumps a Windows exception before its handler runs. One that was survived is no crash.
            atexit.register(os.ftruncate, file, 0)


def read(folder: Path) -> dict[int, str]:
    """Each process's last dump of a crash, or "" if it has none, by process id. The first to be written comes first."""
    paths = sorted(folder.glob(f"*{_SUFFIX}"), key=lambda path: path.stat().st_mtime)
    return {int(path.stem): last_crash(path.read_text("utf-8", "replace")) for path in paths}


def last_crash(text: str) -> str:
    """The last dump in a text, unless it is of an exception that programs handle, such as one of COM's."""
    for headline in list(_HEADLINE.finditer(text))[-1:]:
        if headline[2] is None or windows.crash(int(headline[2], 16)):
            return text[headline.start() :]
    return ""


def cause(dump: str) -> str:
    """What a dump says that the process died of."""
    return headline[1].lower() if (headline := _HEADLINE.match(dump)) else ""
