"""An id past the end of an embedding, or a class past the end of a loss, for which the kernels return numbers."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from autoshim import ops
from autoshim._torch import memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import copying, index_checks
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level


def install(installation: Installation) -> None:
    for name in (
        "embedding",
        "_embedding_bag",
        "_embedding_bag_forward_only",
        "nll_loss_forward",
        "nll_loss2d_forward",
    ):
        installation.hook(ops.get(name), _checked, Level.PROGRAM)
    installation.take_over("_local_scalar_dense", lambda tensor: copying.download(tensor).item())
    installation.undo.callback(index_checks.pending.clear)


def _checked(call: Call, inner: Kernel) -> Kernel:
    table, index = call.inputs[:2]
    if index.is_cpu or not index.numel() or not table.dim() or index.is_floating_point():
        return inner
    ignored = call.arguments.get("ignore_index")
    if ignored is None:
        size, message = len(table), f"index out of range in an embedding of {len(table)} rows"
    else:
        size = table.shape[min(table.dim() - 1, 1)]
        message = f"Target is out of bounds in a loss over {size} classes"
    last: tuple[Any, ...] = (lambda: None,)

    def kernel(table: Tensor, index: Tensor, *args: Any) -> Any:
        nonlocal last
        result = inner(table, index, *args)
        # The same positions or labels may come at every step. An inference tensor does not count its writes.
        if (
            index.is_inference()
            or last[0]() is not index
            or last[1:] != (memory.version_of(index), index_checks.failures)
        ):
            index_checks.add(index, size, ignored, message)
            last = (
                last if index.is_inference() else (weakref.ref(index), memory.version_of(index), index_checks.failures)
            )
        return result

    return kernel
