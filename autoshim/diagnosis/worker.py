"""A process that runs functions which may abort or hang, and is replaced when one does."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from autoshim._torch import opinfo
from autoshim.errors import AutoshimError

T = TypeVar("T")

_START_SECONDS = 300
_PRELOAD = [opinfo.MODULE]
_PYTHON_STACK = re.compile("Fatal Python error|Windows fatal exception")  # faulthandler's, after the backend's words.


class Died(Exception):
    """The worker did not survive a call. The message is its last words."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class WorkerError(AutoshimError):
    """A worker could not start, or a function raised in it."""


def start_method() -> str:
    """A fork server restarts a worker ten times faster, but needs Linux, and a GPU runtime does not survive a fork."""
    forks = sys.platform == "linux" and not torch.cuda.is_available() and not torch.xpu.is_available()
    return "forkserver" if forks else "spawn"


class _Process:
    def __init__(self, setup: Callable[[], object] | None) -> None:
        context: Any = multiprocessing.get_context(start_method())
        context.set_forkserver_preload(
            ["autoshim.diagnosis.trial", *_PRELOAD * ("autoshim.diagnosis.probe" in sys.modules)]
        )
        handle, name = tempfile.mkstemp(prefix="autoshim-", suffix=".log")
        os.close(handle)
        self.log = Path(name)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, name), daemon=True)
        self.process.start()
        theirs.close()
        self.pipe.send((setup or int, ()))
        self.ready = False

    def receive(self, seconds: float) -> Any:
        try:
            if not self.pipe.poll(seconds):
                raise Died(f"no answer in {seconds:g} s", hung=True)
            succeeded, value = self.pipe.recv()
        except (EOFError, OSError):
            raise Died(self._last_words()) from None
        if not succeeded:
            raise WorkerError(value)
        return value

    def _last_words(self) -> str:
        self.process.join(10)
        status = self.process.exitcode or 0
        ending = signal.Signals(-status).name if status < 0 else f"exit status {status:#x}"
        log = self.log.read_text(encoding="utf-8", errors="replace")
        lines = _PYTHON_STACK.split(log)[0].strip().splitlines()
        # A C++ log line opens with a time stamp in brackets, which would make equal deaths look different.
        return f"{ending}: {lines[-1].split('] ', 1)[-1].strip()}" if lines else ending

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        with contextlib.suppress(OSError):
            self.log.unlink()


class Worker:
    """Calls functions in another process. `setup` runs first in each new process."""

    def __init__(self, setup: Callable[[], object] | None = None, *, seconds: float = 60) -> None:
        self._start = lambda: _Process(setup)
        self._seconds = seconds
        self._processes = [self._start()]

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """The result of `function(*args)`. Raises `Died` if that kills the process; the next call gets a new one."""
        if not self._processes:
            raise WorkerError("the worker is closed")
        process = self._processes[0]
        if not process.ready:
            try:
                process.receive(_START_SECONDS)
            except Died as death:
                raise WorkerError(f"a worker died while starting ({death})") from None
            process.ready = True
        try:
            with contextlib.suppress(OSError):  # if it has died since its last answer, `receive` says how
                process.pipe.send((function, args))
            return process.receive(self._seconds)
        except Died:
            self.restart()
            raise

    def restart(self) -> None:
        """Replace the process. One death promises more, so from now on a spare warms up in the background."""
        if self._processes:
            self._processes.pop(0).stop()
            self._processes += [self._start() for _ in range(2 - len(self._processes))]

    def close(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.stop()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(pipe: Any, log: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            os._exit(0)  # the parent is gone, and a backend's own teardown may hang
        os.ftruncate(output, 0)
        try:
            pipe.send((True, function(*args)))
        except WorkerError as error:
            pipe.send((False, str(error)))
        except Exception:
            pipe.send((False, traceback.format_exc()))
