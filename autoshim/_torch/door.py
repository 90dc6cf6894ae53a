"""The one place through which every launch on the device passes, so that it can be recorded.

A dispatch mode sees each op that goes through the dispatcher. The functions here report the rest to the recorder:
kernels that are called directly, and work that replaying a list of kernel launches could not repeat.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

CHECK = "check"  #: Passed in place of an op's name, for a function that is marked with `check`.
_CONSTANT, _KERNEL = "_is_constant", "_behind_the_door"


class _ThisThread(threading.local):
    recorder: Any = None  #: The active `Recorder`, or None.


this_thread = _ThisThread()


def launch(kernel: F, op_name: str = "") -> F:
    """Mark a function to be recorded as one step. A replay calls it with new tensors and the same other arguments.

    The function must get every device tensor as an argument or in a list, and may not return values that it has read
    back from the device.
    """

    def through_the_door(*args: Any, **kwargs: Any) -> Any:
        recorder = this_thread.recorder
        return kernel(*args, **kwargs) if recorder is None else recorder.launch(kernel, op_name, args, kwargs)

    vars(through_the_door)[_KERNEL] = kernel
    return cast(F, through_the_door)


def behind(kernel: F) -> F:
    """Unwrap a function that `launch` or `allocation` has wrapped. Any other function is returned unchanged."""
    return getattr(kernel, _KERNEL, kernel)


def allocation(allocate: F) -> F:
    """Mark a function that returns a new uninitialized tensor. A replay may reuse another buffer in its place."""
    return launch(allocate, "aten::empty_strided")


def check(inspect: F) -> F:
    """Mark a function that only reads its tensors. A replay skips repeats with the same arguments and values."""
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
    """Tell the recorder that the running op does more than launch kernels, so a replay must dispatch it again."""
    if (recorder := this_thread.recorder) is not None:
        recorder.keep_the_call(reason)
