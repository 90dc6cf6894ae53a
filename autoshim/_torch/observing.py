"""What autograd and autocast are doing in this thread."""

from __future__ import annotations

from typing import Any

import torch
from torch import _C

from autoshim._torch.lookup import private

no_autocast = private("torch._C:_DisableAutocast")


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node whose backward this thread is running."""
    node: Any = _C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def newest_node_number() -> int:
    """The number of the last autograd node that this thread made. An op makes its node before it calls its kernel."""
    return torch.autograd._get_sequence_nr() - 1
