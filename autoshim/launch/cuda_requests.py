"""Detecting that a program asks for CUDA and gets none, so that the command can suggest `--as-cuda`."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from autoshim._torch import callers, cuda
from autoshim.launch.job import Job
from autoshim.patcher import Patcher
from autoshim.routing.installation import patch


def watch(job: Job, patcher: Patcher) -> None:
    """Record failed requests for CUDA.

    Only private helpers of `torch.cuda` are patched, since `torch.compile` recognizes the public functions by identity.
    """

    def note() -> None:
        with contextlib.suppress(OSError):  # The command may have ended.
            job.cuda_request.touch()

    def on_query(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        query = sys._getframe(1).f_code.co_name
        if query in ("is_available", "device_count") and callers.is_program(2) and not getattr(torch.cuda, query)():
            note()
        return wrapped(*args, **kwargs)

    def on_use(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        except Exception:
            note()
            raise

    patch(*cuda.BUILD_QUERY, on_query, patcher)
    patch(*cuda.INITIALIZER, on_use, patcher)
