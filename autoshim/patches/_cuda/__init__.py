"""Presenting the served device as CUDA. `as_cuda` installs this, and no policy can.

A CUDA device in the program's arguments is translated to the real device before PyTorch sees it. The real device is
reported to the program as CUDA. PyTorch and autoshim themselves see the backend and no CUDA, so they take the code
paths that work on the backend.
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

#: The patches that `as_cuda` needs besides the default ones. They let its checkpoints load on any machine.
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
