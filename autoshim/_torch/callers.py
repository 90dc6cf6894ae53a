"""Telling a call by the program or its libraries from one by PyTorch, a backend or autoshim."""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any

from autoshim.backends import descriptors

_FRAMEWORK = {"torch", "autoshim", *descriptors.MODULES}
#: Functions that only forward a query for their own caller, as a subclass's `device` property does.
_RELAYS = frozenset({"__torch_function__", "device", "is_cuda", "cuda"})
#: autoshim's modules that run the program's graphs.
_INTERPRETERS = ("autoshim.compiler.graph", "autoshim._torch.scripts")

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


def passes_on_a_call(args: tuple[Any, ...]) -> bool:
    """In a wrapper of an op of `torch.ops`, whether the arguments are those that the dispatcher has handed to Python.

    They are if autoshim calls the op, or if a `__torch_dispatch__` does so with the arguments that it received.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    caller = next((each for each in frames if _package(each) != "wrapt" and _module(each) != "torch._ops"), None)
    if caller is None or _package(caller) == "autoshim":
        return caller is not None and _module(caller) not in _INTERPRETERS
    receiver = next((each for each in (caller, *frames) if each.f_code.co_name == "__torch_dispatch__"), None)
    if receiver is None:
        return False
    if isinstance(kind := receiver.f_locals.get(receiver.f_code.co_varnames[0]), type):
        return bool(args) and isinstance(args[0], kind)  # A wrapper subclass passes on another tensor.
    lists = (each for each in receiver.f_locals.values() if isinstance(each, tuple | list) and len(each) == len(args))
    return any(all(map(_is_same, each, args)) for each in lists)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in (int, list) and first == second)


def is_framework(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORK


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]
