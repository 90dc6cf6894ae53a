"""The decompositions from `torch._decomp` that are as accurate as a formula of our own, in no more kernels.

Most are unsuitable: they call prims, which no backend has, or index with tensors, or make a tensor for each constant.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from autoshim import ops
from autoshim._torch.decompositions import decomposition
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.implementations import implements
from autoshim.rewrites.basics import upcast

ALLOWED = (
    "_prelu_kernel",
    "frac",
    "gelu_backward",
    "glu",
    "mish_backward",
    "mse_loss_backward",
    "silu",
    "vdot",
)


def _in_float32(formula: Kernel, *args: Any, **kwargs: Any) -> Any:
    return formula(*[upcast(each) if isinstance(each, Tensor) else each for each in args], **kwargs)


for _name in ALLOWED:
    implements(_name)(functools.partial(_in_float32, decomposition(ops.get(_name).overload)))
