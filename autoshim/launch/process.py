"""Starting the program, forwarding signals to it, and exiting with its status."""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import locale
import os
import shlex
import signal
import site
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from autoshim.launch import stacks, windows
from autoshim.launch.job import Job
from autoshim.launch.startup import sitecustomize

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_CRASHES = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP", "SIGKILL")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Ending:
    status: int  #: The return code from `subprocess`, which is negative for a signal.
    pid: int
    interrupted: bool = False  #: Whether someone asked the program to stop.
    stderr: str = ""  #: The last part of the program's stderr, if `keep_stderr` was set.
    asked_for_cuda: bool = False  #: Whether the program asked for CUDA and found none.
    is_abrupt: bool = False  #: Whether the program is known to have ended without running `atexit`.
    tracebacks: str = ""  #: The tracebacks of the uncaught exceptions in any of its processes.

    @property
    def crash(self) -> str | None:
        """The signal or Windows exception that crashed the process, or None if it exited or was asked to stop."""
        by_signal = next((name for name in _CRASHES if getattr(signal, name, None) == -self.status), None)
        return by_signal or windows.crash(self.status, self.is_abrupt)


def run(arguments: Sequence[str], job: Job, keep_stderr: bool = False, stdin: int | None = None) -> Ending:
    """Run `python ARGUMENTS` as part of a job. The child shares this process's streams, terminal and process group."""
    chunks: deque[bytes] = deque(maxlen=256)
    with _SignalRelay() as relay:
        relay.child = child = subprocess.Popen(
            [*_python(), *arguments],
            env=job.environment(),
            stdin=stdin,
            stderr=subprocess.PIPE if keep_stderr else None,
            close_fds=False,
            preexec_fn=_tie_to_this_process(),
        )
        windows.tie_to_this_process(child.pid)
        if child.stderr is not None:
            copier = threading.Thread(target=_copy_to_stderr, args=(child.stderr, chunks), daemon=True)
            copier.start()
        status = child.wait()
    if child.stderr is not None:
        copier.join(1)  # A process that the program left behind may hold the pipe open.
    # Print any crash stacks, unless the supervisor will explain the crash. A plain run has them only on Windows.
    if not job.record:
        print(*stacks.read(Path(job.folder)).values(), sep="", end="", file=sys.stderr)
    stderr, asked_for_cuda = b"".join(chunks.copy()).decode("utf-8", "replace"), job.cuda_request.exists()
    return Ending(status, child.pid, relay.was_signalled, stderr, asked_for_cuda, job.ended_abruptly, job.tracebacks)


def _python() -> list[str]:
    """The command that starts this Python with the shim. It keeps `-s`, which portable bundles rely on."""
    bootstrap = [sitecustomize.BOOTSTRAP] if sitecustomize.needs_bootstrap(sys.executable) else []
    return [sys.executable, *["-s"] * sys.flags.no_user_site, *["-Xutf8"] * sys.flags.utf8_mode, *bootstrap]


def reaches_every_child() -> bool:
    """Whether a child process of this Python joins the job however it is started, even by a batch file."""
    if not sitecustomize.needs_bootstrap(sys.executable):
        return True
    return not sys.flags.no_site and any(Path(each, "autoshim.pth").exists() for each in site.getsitepackages())


def exit_status(status: int) -> int:
    """Convert the program's status to ours. If a signal killed the program, raise that signal in this process."""
    if sys.platform != "win32" and status < 0:
        import resource

        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would overwrite the program's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return as_shell_status(status)


def as_shell_status(status: int) -> int:
    """Convert a `subprocess` return code to the exit status that a shell shows, in a form that `sys.exit` takes."""
    return ctypes.c_int32(status).value if status >= 0 else 128 - status


def quoted(command: Sequence[str]) -> str:
    """A command as the user would type it."""
    return " ".join(map(windows.quoted, command)) if sys.platform == "win32" else shlex.join(command)


def _tie_to_this_process() -> Callable[[], Any] | None:
    """On Linux, return a `preexec_fn` that has the child killed when this process dies. SIGKILL cannot be forwarded."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _copy_to_stderr(pipe: IO[bytes], chunks: deque[bytes]) -> None:
    # Decode the child's output for a Windows console, whose code page differs from the one that Python uses for pipes.
    is_console = sys.platform == "win32" and sys.stderr.isatty()
    chosen = "" if sys.flags.ignore_environment else os.environ.get("PYTHONIOENCODING", "").partition(":")[0]
    decoder = codecs.getincrementaldecoder(chosen or locale.getpreferredencoding(False))("replace")
    while chunk := os.read(pipe.fileno(), 1 << 16):
        chunks.append(chunk)
        # If our stderr is closed, keep draining the pipe so that the program does not block.
        with contextlib.suppress(OSError):
            if is_console:
                print(decoder.decode(chunk), end="", file=sys.stderr, flush=True)
            while chunk and not is_console:
                chunk = chunk[os.write(2, chunk) :]


class _SignalRelay(contextlib.ExitStack):
    """Makes each signal reach the child exactly once, while this process lives on to report.

    Ctrl-C goes to the whole process group, and `kill` to this process alone. A handler cannot tell which it got, so we
    keep an idle process in the group. If the signal does not kill that one, the child missed it too, and we forward it.
    """

    child: subprocess.Popen[bytes] | None = None
    was_signalled = False

    def __enter__(self) -> _SignalRelay:
        self._sentinel = self.enter_context(_idle_process()) if sys.platform != "win32" else None
        for number in (getattr(signal, name) for name in _RELAYED if hasattr(signal, name)):
            # An ignored signal stays ignored, as under `nohup`, and the child inherits that.
            if signal.getsignal(number) is not signal.SIG_IGN:
                self.callback(signal.signal, number, signal.signal(number, self._relay))
        return self

    def _relay(self, number: int, frame: object) -> None:
        self.was_signalled = True
        if self.child is None:
            raise KeyboardInterrupt
        if self._sentinel is None:  # A Windows console sends the event to all of its processes.
            return
        try:
            self._sentinel.wait(0.2)
            self._sentinel = self.enter_context(_idle_process())
        except subprocess.TimeoutExpired:
            self.child.send_signal(number)


@contextlib.contextmanager
def _idle_process() -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-ISc", "import os; os.read(0, 1)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as idle:
        yield idle
