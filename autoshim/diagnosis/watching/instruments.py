"""The instruments that `verify`, `autoshim debug` and `--learn` put into a program's process."""

from __future__ import annotations

import functools
from typing import Any

from autoshim._torch import dispatch
from autoshim.backends.base import Backend
from autoshim.diagnosis.crash.recorder import Recorder
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.verify.verifier import Mismatch, Verifier
from autoshim.diagnosis.watching.findings import Finding, Log
from autoshim.diagnosis.watching.origins import Origin
from autoshim.launch import stacks
from autoshim.launch.job import Job
from autoshim.ops import Op
from autoshim.reporting import mapped
from autoshim.routing import advice
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level


class Instruments:
    """One instance serves the whole process, so its findings survive further calls to `enable()`."""

    def __init__(self, job: Job) -> None:
        self._log = Log(job.folder)
        self._verifiers: list[Verifier] = []
        self._recorder = Recorder(job.folder) if job.record else None
        if job.record:
            stacks.keep(job.folder)  # The dump tells the supervisor which process died, and in which thread.
            mapped.after_fork(functools.partial(stacks.keep, job.folder))

    def install(self, installation: Installation, verify: float) -> None:
        if verify:
            verifier = Verifier(self._on_mismatch, verify, on_lost_write=self._on_lost_write)
            verifier.install(installation)
            self._verifiers.append(verifier)
        if self._recorder is not None:
            noting = advice.on_error(functools.partial(self._on_error, installation.backend))
            for op in installation.table.own & installation.hooked:
                installation.hook(op, noting, Level.NATIVE)
            self._recorder.install(installation)

    def finish(self) -> str | None:
        """The verdict of `verify`, if it was ever on."""
        self._log.close(sum(verifier.checked for verifier in self._verifiers))
        return self._log.findings.verdict() if self._verifiers else None

    def _on_mismatch(self, mismatch: Mismatch) -> None:
        self._log.add(Finding(mismatch.call, str(mismatch.difference), mismatch.origin))

    def _on_lost_write(self, call: CallSpec, origin: Origin) -> None:
        self._log.add(
            Finding(call, "lost write: the view changed, and the tensor that it views did not", origin, "lost")
        )

    def _on_error(self, backend: Backend, op: Op, args: Any, kwargs: Any, error: Exception) -> None:
        """Log a kernel's error, so that a rule can be learned from it even if the router retries the call."""
        if not advice.is_fatal(error, backend):
            with dispatch.no_torch_function():
                call = CallSpec.of(op, args, kwargs)
            self._log.add(Finding(call, advice.summary(error, backend), Origin(None), "raised"))
