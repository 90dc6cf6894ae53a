"""Keeping the ops that print a tensor out of the report, and allowing them under `strict`.

PyTorch chooses a format with a dozen ops on the tensor's device, some in float64. This patch runs them on a CPU copy.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autoshim._torch import framework
from autoshim.dispatch.reroute import unreported
from autoshim.routing.installation import Installation
from autoshim.tensor import ShimTensor

# A tensor with up to this many elements is copied whole. For a larger one, only the printed corners are copied.
_COPIED_WHOLE = 1 << 22


def install(installation: Installation) -> None:
    backend = installation.backend

    def unrecorded(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with unreported(backend):
            return wrapped(*args, **kwargs)

    def on_cpu(tensor: Tensor) -> Tensor:
        return tensor.cpu() if tensor.device.type == backend.device_type else tensor

    def print_values(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        tensor, *rest = args
        return wrapped(on_cpu(tensor) if tensor.numel() <= _COPIED_WHOLE else tensor, *rest, **kwargs)

    for owner, name in (framework.PRINTER, (ShimTensor, "__repr__"), (ShimTensor, "__format__")):
        installation.patch(owner, name, unrecorded)
    if not installation.router.resolver.observe:
        installation.patch(*framework.VALUES_PRINTER, print_values)
        installation.patch(*framework.FORMAT_CHOOSER, lambda wrapped, _, args, kwargs: wrapped(on_cpu(*args), **kwargs))
