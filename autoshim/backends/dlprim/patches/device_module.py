"""What PyTorch expects of an accelerator besides kernels: `torch.ocl`'s queries, generators and pinned memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.ops import Op
from autoshim.patches._attributes import replace

if TYPE_CHECKING:
    from autoshim.installation import Installation


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type
    module = getattr(torch, device_type)
    for name, answer in {"is_available": True, "current_device": 0}.items():
        if not hasattr(module, name):
            replace(installation, module, name, lambda answer=answer: answer)

    def generator(wrapped: Any, _: Any, args: Any, kwargs: Any) -> torch.Generator:
        """A CPU generator serves, since a draw that is given one is made on the CPU."""
        device = args[0] if args else kwargs.get("device")
        return wrapped() if str(device).partition(":")[0] == device_type else wrapped(*args, **kwargs)

    def pin_memory(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Tensor:
        return tensor.clone() if tensor.is_cpu and not args and not kwargs else wrapped(*args, **kwargs)

    installation.patch(torch, "Generator", generator)
    installation.patch(Tensor, "pin_memory", pin_memory)
    installation.hook("_to_copy", _blocking)


def _blocking(op: Op, inner: Kernel) -> Kernel:
    """A download that does not block would pin its result."""
    return lambda tensor, **options: inner(tensor, **options | {"non_blocking": False})
