"""Presenting the served device as CUDA. `as_cuda` installs this, and no policy can.

What the program calls CUDA becomes the device before PyTorch sees it, and the device is called CUDA in the answers that
the program gets. PyTorch and autoshim themselves see a machine with the backend and no CUDA, and so keep to the code
that works there.
"""

from __future__ import annotations

from autoshim.errors import AutoshimError
from autoshim.patches._cuda import (
    autocast,
    checkpoints,
    libraries,
    library_kernels,
    module,
    parallel,
    placement,
    random_state,
    streams,
    tensor_types,
    tracing,
    unsupported,
)
from autoshim.patches._cuda.alias import Alias
from autoshim.routing.installation import Installation

#: The patches that it builds on, beside those that every backend gets. With these, checkpoints load anywhere.
NEEDS = ("saving", "loading", "torchscript")
_PARTS = (
    placement,
    tensor_types,
    module,
    random_state,
    streams,
    autocast,
    checkpoints,
    parallel,
    library_kernels,
    libraries,
    tracing,
    unsupported,
)


def install(installation: Installation, index: int | None) -> None:
    alias = Alias(installation, index)
    if not hasattr(alias.module, "Stream"):
        raise AutoshimError("as_cuda needs the patch `device_module`, which a policy has switched off")
    for part in _PARTS:
        part.install(alias)
    alias.replace_copies()
