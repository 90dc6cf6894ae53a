"""What Windows needs in place of signals, `shlex` and libuv."""

from __future__ import annotations

import ctypes
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
_KILL_ON_CLOSE, _SILENT_BREAKAWAY = 0x2000, 0x1000
_SET_QUOTA_AND_TERMINATE = 0x101

#: The names of the commonest exit statuses of a crash.
_CRASHES = {
    0x40000015: "an abort",
    0x80000003: "a failed check",
    0xC0000005: "an access violation",
    0xC0000006: "a page that could not be read",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
    0xE06D7363: "an uncaught C++ exception",
}
_ERROR_STATUSES = range(0xC0000000, 0xD0000000)  # Windows' own NTSTATUS codes of the severity "error".
_EXCEPTION_CODES = range(0x80000000, 0xFFFFFF00)  # Higher statuses come from `exit(-1)` and the like.
_CONTROL_C_EXIT = 0xC000013A
_HANDLED_ABORT = 3  # The status of an abort if SIGABRT has a handler, such as that of faulthandler.


def crash(status: int, is_abrupt: bool = False) -> str | None:
    """Describe the crash that an exit status means, or return None. `is_abrupt` says that `atexit` did not run."""
    if status == _HANDLED_ABORT and is_abrupt:
        return f"an abort, exit status {status}"
    is_exception = status in (_EXCEPTION_CODES if is_abrupt else _ERROR_STATUSES) and status != _CONTROL_C_EXIT
    if status in _CRASHES or is_exception:
        return f"{_CRASHES.get(status, 'an unhandled exception')}, 0x{status:X}"
    return None


def store_without_libuv(create: Callable[..., None], _: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Call `TCPStore.__init__` with `use_libuv=False`.

    torch for Windows lacks libuv, and `torchrun` has no way to turn it off.
    """
    create(*args[:8], **kwargs | {"use_libuv": False})


def quoted(word: str) -> str:
    """Quote one argument of a command. `list2cmdline` leaves shell metacharacters such as `&` unquoted."""
    text = subprocess.list2cmdline([word])
    if text.startswith('"') or not re.search(r"[&|<>^();,'{}@#]", text):
        return text
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", text) + '"'


def tie_to_this_process(pid: int) -> None:
    """Have Windows kill process `pid` when this process ends. The children of `pid` keep running."""
    if sys.platform != "win32":
        return
    kernel32, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
    kernel32.CreateJobObjectW.restype = kernel32.OpenProcess.restype = handle
    job = handle(kernel32.CreateJobObjectW(None, None))  # It stays open until this process ends.
    limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, _KILL_ON_CLOSE | _SILENT_BREAKAWAY)
    kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
    process = handle(kernel32.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
    kernel32.AssignProcessToJobObject(job, process)
    kernel32.CloseHandle(process)
