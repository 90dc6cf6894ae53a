"""The settings that a command passes to every process of a program, in an environment variable."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoshim import files
from autoshim.launch.startup import sitecustomize

_VARIABLE = "AUTOSHIM_JOB"
_STARTUP = Path(__file__).parent / "startup"


@dataclass(frozen=True)
class Job:
    policy: Sequence[str] = ()  #: Absolute paths, since a program may change its working directory.
    builtin: bool = True
    devices: Sequence[str] = ()
    strict: bool = False
    observe: bool = False
    verify: float = 0.0
    record: bool = False
    folder: str = ""  #: Where the processes leave their costs, recordings and mismatches.
    as_cuda: str = ""  #: The module of the backend to present as CUDA, with `:index` if one was named.
    backports: bool = False

    @property
    def cuda_request(self) -> Path:
        """The file by which a process says that it asked for CUDA and got none."""
        return Path(self.folder, "asked-for-cuda")

    @property
    def ended_abruptly(self) -> bool:
        """Whether the first process to import torch ended without running `atexit`. Always False except on Windows."""
        return Path(self.folder, "started").exists() and not Path(self.folder, "shut-down").exists()

    @property
    def tracebacks(self) -> str:
        """The tracebacks of the uncaught exceptions in the job's processes."""
        path = Path(self.folder, sitecustomize.UNCAUGHT)
        return path.read_text(encoding="utf-8", errors="replace") if self.folder and path.exists() else ""

    def watch_for_abort(self) -> None:
        """On Windows, write marker files at start and at exit.

        An abort and `sys.exit(3)` have the same exit status there, and only the latter runs `atexit`.
        """

        def note(name: str) -> bool:
            with contextlib.suppress(OSError):  # Another process came first, or the command has ended.
                Path(self.folder, name).touch(exist_ok=False)
                return True
            return False

        if sys.platform == "win32" and self.folder and note("started"):
            atexit.register(note, "shut-down")

    @contextlib.contextmanager
    def started(self) -> Iterator[Job]:
        """Yield a copy of this job with a new temporary folder, for one run of a program."""
        with files.temporary_folder() as folder:
            yield dataclasses.replace(self, folder=folder)

    def environment(self) -> dict[str, str]:
        """This process's environment, plus the variables that make a child Python process join the job."""
        return {**os.environ, **self._variables()}

    @contextlib.contextmanager
    def inherited(self) -> Iterator[None]:
        """Set the environment so that child Python processes join this job."""
        variables = self._variables()
        earlier = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(earlier)

    def _variables(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, _VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def current(cls) -> Job:
        """This process's job. Its folder is empty if no command started the process, or if that command has ended."""
        job = cls(**json.loads(os.environ.get(_VARIABLE) or "{}"))
        return job if os.path.isdir(job.folder) else dataclasses.replace(job, folder="", record=False)
