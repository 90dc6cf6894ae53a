"""The Python stack of a process that crashes, on stderr or in a file in the job's folder."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import os
import re
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from autoshim.launch import windows

_SUFFIX = ".stack"

# The first line of a dump, as CPython's Modules/faulthandler.c writes it. For a Windows exception that has no name, it
# gives the code.
_HEADLINE = re.compile(r"^(?:Fatal Python error|Windows fatal exception): (code 0x([0-9a-f]+)|.*)", re.MULTILINE)


def show_on_crash(folder: str, undo: ExitStack) -> None:
    """Print each thread's Python stack on a crash. A backend's abort otherwise leaves just one line from C++.

    On Windows, faulthandler also dumps the exceptions that a healthy program handles, so it is not given stderr there.
    """
    if faulthandler.is_enabled():
        return
    if sys.platform != "win32":
        with suppress(OSError, RuntimeError, ValueError):  # A program with a window may have no stderr.
            faulthandler.enable(2)  # By file descriptor, since a notebook replaces `sys.stderr`.
            undo.callback(faulthandler.disable)
    elif folder:
        keep(folder)  # The command prints the file.
    elif signal.getsignal(signal.SIGABRT) == signal.SIG_DFL:
        _show_unhandled(undo)


def _show_unhandled(undo: ExitStack) -> None:
    """Install C callbacks for an abort and for an exception that nothing handles.

    Python's signal handlers would run too late.
    """
    if sys.platform != "win32":
        return
    filter_type = ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.c_void_p)
    set_filter = ctypes.WinDLL("kernel32").SetUnhandledExceptionFilter
    set_filter.argtypes, set_filter.restype = [ctypes.c_void_p], ctypes.c_void_p
    earlier = None

    def on_exception(details: int) -> int:
        if verdict := earlier and filter_type(earlier)(details):
            return verdict
        _dump("Windows fatal exception: unhandled")
        return 0  # EXCEPTION_CONTINUE_SEARCH

    def restore() -> None:
        atexit.unregister(restore)
        set_filter(earlier)
        ctypes.pythonapi.PyOS_setsig(int(signal.SIGABRT), None)  # None is SIG_DFL.

    _callbacks.append(filter_type(on_exception))
    earlier = set_filter(_callbacks[-1])
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGABRT), _on_abort)
    atexit.register(restore)  # A callback cannot run once the interpreter is gone.
    undo.callback(restore)


def _dump(headline: str) -> None:
    with suppress(OSError):
        os.write(2, f"{headline}\n\n".encode())
        faulthandler.dump_traceback(2)


_on_abort = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: _dump("Fatal Python error: Aborted"))
_callbacks: list[object] = []  # Never freed, since an exception filter that is installed later may still call ours.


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
