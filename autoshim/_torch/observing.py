"""What autograd and autocast are doing in this thread."""

from __future__ import annotations

import sys
import threading
import traceback
from typing import Any

import torch
from torch import _C

from autoshim._torch.dispatch import BACKWARD_ENTRY
from autoshim._torch.lookup import private

no_autocast = private("torch._C:_DisableAutocast")


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def calling_threads() -> tuple[threading.Thread, ...]:
    """The threads that this one may be working for: itself, or in a backward pass, all that have begun one."""
    if not is_in_backward():
        return (threading.current_thread(),)
    idents = {
        ident
        for ident, innermost in sys._current_frames().items()
        if any(frame.f_code.co_name == BACKWARD_ENTRY for frame, _ in traceback.walk_stack(innermost))
    }
    return tuple(thread for thread in threading.enumerate() if thread.ident in idents)


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node whose backward this thread is running."""
    node: Any = _C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def newest_node_number() -> int:
    """The number of the last autograd node that this thread made. An op makes its node before it calls its kernel."""
    return torch.autograd._get_sequence_nr() - 1
