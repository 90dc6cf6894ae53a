"""Recording the launches that a plan makes, and replaying them with no hook in between.

`recorder` watches one call and lists its `steps`, `program` turns that list into a function, and `replayer` decides
when to record and whether a later call may be replayed.
"""

from __future__ import annotations

from autoshim import ops
from autoshim.recording.replayer import Replayer
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level

# PyTorch builds these from views, copies and several kernels. These composites are hooked only so that they can be
# recorded.
_COMPOSITES = ("linear", "matmul", "scaled_dot_product_attention", "layer_norm", "group_norm", "batch_norm", "rms_norm")
# Overloads that are hooked so that they can be recorded, since the `out=` variant that they call cannot be. A float's
# remainder takes over 100 launches.
_WITH_A_NUMBER = ("remainder.Scalar", "fmod.Scalar")


def install(installation: Installation) -> None:
    installation.replayer = Replayer(installation)
    for op in map(ops.get, _COMPOSITES):
        if installation.table.is_above_autograd(op) and op not in installation.table.own:
            installation.hook(op, lambda call, inner: inner, Level.PROGRAM)
    for op in map(ops.get, _WITH_A_NUMBER):
        if op not in installation.table.own:
            installation.hook(op, lambda call, inner: inner, Level.PROGRAM)
