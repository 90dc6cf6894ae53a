"""A process that runs functions which may abort or hang, and is replaced when one does."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from autoshim.diagnosis.crash import last_words
from autoshim.errors import AutoshimError
from autoshim.launch.process import Ending

T = TypeVar("T")

_START_SECONDS = 300
# The start of faulthandler's dump, which comes after the backend's own message.
_PYTHON_STACK = re.compile("Fatal Python error|Windows fatal exception")


class Crashed(Exception):
    """The worker died during a call.

    The message has the signal or exit status, and the worker's last line of output.
    """

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class WorkerError(AutoshimError):
    """A worker could not start, or a function raised in it."""


class _Process:
    def __init__(self, setup: Callable[[], object] | None) -> None:
        context = multiprocessing.get_context("spawn")  # Windows has no other way, and no GPU runtime survives a fork.
        handle, name = tempfile.mkstemp(prefix="autoshim-", suffix=".log")
        os.close(handle)
        self.log = Path(name)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, name), daemon=True)
        self.process.start()
        theirs.close()
        self.pipe.send((_set_up, (setup,)))
        self.ready = False

    def receive(self, seconds: float) -> Any:
        try:
            if not self.pipe.poll(seconds):
                raise Crashed(f"no answer in {seconds:g} s", hung=True)
            succeeded, value = self.pipe.recv()
        except (EOFError, OSError):
            raise Crashed(self._message()) from None
        if not succeeded:
            raise WorkerError(value)
        return value

    def _message(self) -> str:
        self.process.join(10)
        status = self.process.exitcode or 0
        # A worker never exits with a nonzero status by itself, so on Windows a status of 3 means an abort.
        crash = Ending(status, 0, is_abrupt=sys.platform == "win32").crash
        ending = crash or (signal.Signals(-status).name if status < 0 else f"exit status {status:#x}")
        log = ""
        with contextlib.suppress(OSError):
            log = self.log.read_text(encoding="utf-8", errors="replace")
        log = _PYTHON_STACK.split(log)[0].strip()
        return ": ".join(filter(None, [ending, last_words.fatal_message(log) or log.rpartition("\n")[2].strip()]))

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        with contextlib.suppress(OSError):
            self.log.unlink()


class Worker:
    """Calls functions in another process. `setup` runs first in each new process. Any thread may close it."""

    def __init__(self, setup: Callable[[], object] | None = None, *, seconds: float = 60) -> None:
        self._setup = setup
        self._seconds = seconds
        self._lock = threading.Lock()
        self._processes = [_Process(setup)]

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """The result of `function(*args)`. Raises `Crashed` if that kills the process; the next call gets a new one."""
        process = self._current()
        if not process.ready:
            try:
                process.receive(_START_SECONDS)
            except Crashed as crash:
                raise WorkerError(f"a worker died while starting ({crash})") from None
            process.ready = True
        try:
            with contextlib.suppress(OSError):  # If the worker has already died, `receive` below reports the cause.
                process.pipe.send((function, args))
            return process.receive(self._seconds)
        except Crashed:
            self.restart()  # If `close` killed the worker, this raises WorkerError in place of Crashed.
            raise

    def restart(self) -> None:
        """Replace the process. More crashes are likely, so from now on a spare one starts in the background."""
        with self._lock:
            self._current().stop()
            self._processes = self._processes[1:] or [_Process(self._setup)]
            self._processes.append(_Process(self._setup))

    def close(self) -> None:
        with self._lock:
            processes, self._processes = self._processes, []
        for process in processes:
            process.stop()

    def _current(self) -> _Process:
        try:
            return self._processes[0]
        except IndexError:
            raise WorkerError("the worker is closed") from None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _set_up(setup: Callable[[], object] | None) -> None:
    """Run `setup` and drop its result, which may name a device that the parent cannot unpickle."""
    if setup:
        setup()


def _exit_with_the_parent(log: str) -> NoReturn:
    """Exit once the parent has, even in the middle of a call that hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
    with contextlib.suppress(OSError):
        os.unlink(log)
    os._exit(0)  # Skip the normal shutdown, since a backend's teardown may hang too.


def _serve(pipe: Any, log: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if sys.platform == "win32":
        import msvcrt

        # Turn off the crash dialog, which would block until someone closed it.
        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)
    # Use one thread, since workers run in parallel. This must be set before torch is imported.
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    threading.Thread(target=_exit_with_the_parent, args=(log,), daemon=True).start()
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            _exit_with_the_parent(log)
        os.ftruncate(output, 0)
        try:
            pipe.send((True, function(*args)))
        except AutoshimError as error:
            pipe.send((False, str(error)))
        except Exception:
            pipe.send((False, traceback.format_exc()))
