"""Finding the line of the user's program that a call belongs to."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import FrameType

import torch

from autoshim._torch import dispatch

Site = tuple[str, int]

_FRAMEWORK, _LIBRARY, _PROGRAM = range(3)


def _folder(path: str) -> str:
    return os.path.normcase(os.path.abspath(path)) + os.sep


_FRAMEWORK_FOLDERS = (_folder(os.path.dirname(os.path.dirname(__file__))), _folder(os.path.dirname(torch.__file__)))
_STANDARD_LIBRARY = _folder(sysconfig.get_path("stdlib"))
_kinds: dict[str, int] = {}  # A cache of `_kind` by file name, since every reroute classifies each frame of its stack.
_MAX_FILES = 4096


def _kind(filename: str) -> int:
    # PyInstaller gives relative file names, such as `torch/nn/init.py`.
    if getattr(sys, "frozen", False) and not os.path.isabs(filename):
        top = filename.replace("\\", "/").partition("/")[0].removesuffix(".py")
        if top in ("autoshim", "torch", "wrapt") or top in sys.stdlib_module_names:
            return _FRAMEWORK
    path = os.path.normcase(os.path.abspath(filename))
    if path.startswith(_FRAMEWORK_FOLDERS) or filename.startswith("<frozen") or f"{os.sep}wrapt{os.sep}" in path:
        return _FRAMEWORK
    if "site-packages" in path or "dist-packages" in path:
        return _LIBRARY
    return _FRAMEWORK if path.startswith(_STANDARD_LIBRARY) else _PROGRAM


def current(skip: int = 0) -> Site | None:
    """The innermost line of the program's own code, or failing that of a library other than torch.

    The first `skip` frames are known to be autoshim's. Skipping them spares Python making their frame objects.
    """
    try:
        site = site_of(sys._getframe(1 + skip))
    except ValueError:  # The stack has no frame beyond the skipped ones.
        site = None
    if site is None:
        # The autograd engine's thread has no frames of the program, so use the thread that called `backward()`.
        for frame in sys._current_frames().values():
            if frame.f_code.co_name == dispatch.BACKWARD_ENTRY:
                return site_of(frame)
    return site


def site_of(frame: FrameType | None) -> Site | None:
    in_library = None
    while frame is not None:
        filename = frame.f_code.co_filename
        kind = _kinds.get(filename)
        if kind is None:
            kind = _kind(filename)
            if len(_kinds) < _MAX_FILES:
                _kinds[filename] = kind
        if kind == _PROGRAM:
            return filename, frame.f_lineno
        if kind == _LIBRARY and in_library is None:
            in_library = filename, frame.f_lineno
        frame = frame.f_back
    return in_library
