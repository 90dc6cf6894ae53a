"""PyTorch's own formulas for its ops. `import torch` has loaded them already."""

from __future__ import annotations

import inspect

from torch._decomp import decomposition_table

from autoshim._torch.dispatch import Kernel, Overload


def decomposition(op: Overload) -> Kernel:
    """An op's decomposition without its wrappers for `out=` and type promotion, which are slow and call prims."""
    return inspect.unwrap(decomposition_table[op])
