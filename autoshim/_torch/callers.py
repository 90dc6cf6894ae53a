"""Telling a call by the program or its libraries from one by PyTorch, a backend or autoshim."""

from __future__ import annotations

import sys
from types import FrameType

from autoshim.backends import descriptors

_FRAMEWORK = {"torch", "autoshim", *descriptors.MODULES}
#: Functions that only forward a query for their own caller, as a subclass's `device` property does.
_RELAYS = frozenset({"__torch_function__", "device", "is_cuda", "cuda"})

#: A cache of the modules that belong to torch, a backend or autoshim, for callers that must be quick.
framework_modules: set[str] = set()


def is_program(depth: int = 1) -> bool:
    """Whether the current function was called by the program rather than by torch, a backend or autoshim.

    With `depth=2`, the question is about the current function's caller.
    """
    frame: FrameType | None = sys._getframe(depth).f_back
    while frame is not None and (frame.f_code.co_name in _RELAYS or _package(frame) == "wrapt"):
        frame = frame.f_back
    if frame is None or _package(frame) not in _FRAMEWORK:
        return True
    framework_modules.add(frame.f_globals["__name__"])
    return False


def is_framework(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORK


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
