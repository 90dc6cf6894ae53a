"""Working out, from what a dead process left behind, where it died."""

from __future__ import annotations

import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from autoshim.diagnosis.crash import last_words, recorder
from autoshim.diagnosis.crash.recorder import Entry, Recording
from autoshim.launch import stacks
from autoshim.launch.process import Ending
from autoshim.reporting.sites import Site

# faulthandler's dump, as CPython's Python/traceback.c writes it. From Python 3.14 a thread's
# name follows its number. A frame whose line is unknown has "???" for it.
_DYING_THREAD = re.compile(r"^Current thread 0x([0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in')
_ESCAPE = re.compile(r"\\(?:x[89a-f][0-9a-f]|u[0-9a-f]{4}|U[0-9a-f]{8})")
DEVICE_LOST = "lost the device"  #: The `cause` of a Crash whose process survived, but can no longer use its device.
_KILLS = ("SIGKILL", "SIGTERM")


@dataclass(frozen=True)
class Crash:
    cause: str
    message: str  #: The backend's message, if it left one.
    in_child: bool  #: Whether the crash was in a child process of the program.
    calls: tuple[Entry, ...]  #: The dying thread's open calls, outermost first. Empty if it died outside any op.
    before: tuple[Entry, ...]  #: The last calls to return.
    elsewhere: tuple[Entry, ...]  #: The outermost open call of each other thread.
    stack: tuple[Site, ...]  #: The dying thread's Python frames, innermost first.

    @property
    def was_killed(self) -> bool:
        """Whether the cause lay outside the process, so that an open call is not to blame."""
        return self.cause in _KILLS

    @property
    def culprit(self) -> Entry:
        return recorder.culprit(self.calls)


def examine(folder: Path, ending: Ending) -> Crash | None:
    """Describe the first of a job's processes to lose its device or to die. None if none did."""
    recordings = recorder.read(folder)
    if losses := [each for each in recordings if each.lost]:
        first = losses[0]
        return Crash(DEVICE_LOST, first.lost, False, first.open, first.finished, elsewhere=(), stack=())
    dumps = stacks.read(folder)
    cause = "SIGTERM" if ending.status == -signal.SIGTERM else ending.crash
    # On Windows, a process that handled an exception and was later terminated has a dump too.
    dead = [pid for pid, dump in dumps.items() if "Fatal Python error" in dump or (dump and ending.status)]
    if not dead and cause is None:
        return None
    # On Windows, a virtual environment's python.exe is not the process that runs the script.
    pid = dead[0] if dead else ending.pid if ending.pid in dumps else next(iter(dumps), ending.pid)
    # A program that sets up faulthandler for itself, as pytest does, sends the dump to stderr.
    dump = dumps.get(pid) or (stacks.last_crash(ending.stderr) if ending.crash else "")
    threads = [recording for recording in recordings if recording.pid == pid]
    dying = _dying_thread(threads, dump)
    finished = [each.finished for each in threads if each.finished and each is not dying]
    in_child = pid != ending.pid and (ending.pid in dumps or cause is None)
    frames = _FRAME.findall(found[-1][1]) if (found := _DYING_THREAD.findall(dump)) else []
    return Crash(
        cause=cause if cause and not in_child else stacks.cause(dump),
        message=last_words.fatal_message(ending.stderr),
        in_child=in_child,
        calls=dying.open if dying else (),
        before=(dying and dying.finished) or (finished[-1] if finished else ()),
        elsewhere=tuple(each.open[0] for each in threads if each.open and each is not dying),
        stack=tuple((_unescaped(file), int(line)) for file, line in frames),
    )


def _dying_thread(threads: list[Recording], dump: str) -> Recording | None:
    """The recording of the thread that the dump names.

    With no dump, as after a kill, the most recently active thread that has an open call.
    """
    if not dump:
        return next((each for each in reversed(threads) if each.open), None)
    named = [int(number, 16) for number, _ in _DYING_THREAD.findall(dump)[-1:]]
    return next((each for each in threads if each.thread in named), None)


def _unescaped(path: str) -> str:
    """Undo faulthandler's escapes of non-ASCII letters, unless the path exists: a backslash may be a separator."""
    return path if os.path.exists(path) else _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), path)
