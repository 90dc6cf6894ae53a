"""The one place through which every launch on the device passes, so that it can be recorded.

PyTorch shows a dispatch mode each op that goes through the dispatcher. The functions here show the recorder the rest:
kernels that are called directly, and work that a list of launches could not repeat.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

CHECK = "check"  #: In place of an op's name.
_CONSTANT, _KERNEL = "_is_constant", "_behind_the_door"


class _ThisThread(threading.local):
    recorder: Any = None  #: The `Recorder` that is at work.


this_thread = _ThisThread()


def launch(kernel: F, op_name: str = "") -> F:
    """Mark a function that a replay calls again as a whole, with its own tensors and with the same other arguments.

    It must get every device tensor as an argument or in a list, and may not return anything that it has read back.
    """

    def through_the_door(*args: Any, **kwargs: Any) -> Any:
        recorder = this_thread.recorder
        return kernel(*args, **kwargs) if recorder is None else recorder.launch(kernel, op_name, args, kwargs)

    vars(through_the_door)[_KERNEL] = kernel
    return cast(F, through_the_door)


def behind(kernel: F) -> F:
    """The function that `launch` or `allocation` has marked, or any other as it is."""
    return getattr(kernel, _KERNEL, kernel)


def allocation(allocate: F) -> F:
    """Mark a function that returns a new tensor without values. A replay may use another tensor in its place."""
    return launch(allocate, "aten::empty_strided")


def check(inspect: F) -> F:
    """Mark a launch that only inspects its tensors. A replay calls it once for the same arguments and values."""
    return launch(inspect, CHECK)


def constant(make: F) -> F:
    """Mark a function that returns a cached device tensor, or a list of them, which is never written."""

    @functools.wraps(make)
    def marking(*args: Any, **kwargs: Any) -> Any:
        recorder = this_thread.recorder
        made = make(*args, **kwargs) if recorder is None else recorder.unrecorded(make, args, kwargs)
        for tensor in [made] if isinstance(made, Tensor) else made:
            vars(tensor)[_CONSTANT] = True
        return made

    return cast(F, marking)


def is_constant(tensor: Tensor) -> bool:
    return _CONSTANT in vars(tensor)


def keep_the_call(reason: str) -> None:
    """Say that the running op does more than launch kernels. A replay dispatches it again, hooks and all."""
    if (recorder := this_thread.recorder) is not None:
        recorder.keep_the_call(reason)
