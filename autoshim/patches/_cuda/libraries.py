"""Keeping libraries from what CUDA's name alone would lead them to: compiled kernels, and a refusal of bfloat16."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from autoshim._torch import cuda
from autoshim.patches._cuda.alias import Alias

#: Unless it is set to "NO", Hugging Face's libraries download compiled kernels for whatever is called CUDA.
_HUB_KERNELS = "USE_HUB_KERNELS"
#: Programs call `is_bf16_supported` to choose a dtype, so it says no. These modules call it only to refuse a program
#: that has chosen bfloat16 already. Each has its own reference to the function named here, which alone says yes.
_BFLOAT16_CHECKS = {
    "transformers.training_args": "is_torch_bf16_gpu_available",
    "accelerate.accelerator": "is_bf16_available",
}


def install(alias: Alias) -> None:
    def allow(name: str, module: Any) -> None:
        if hasattr(module, name):
            alias.installation.replace(module, name, lambda *args, **kwargs: True)

    undo = alias.installation.undo
    if _HUB_KERNELS not in os.environ:
        os.environ[_HUB_KERNELS] = "NO"
        undo.callback(os.environ.pop, _HUB_KERNELS, None)
    for module, name in _BFLOAT16_CHECKS.items():
        alias.installation.after_import(module, functools.partial(allow, name))
    undo.callback(_set_triton, sys.modules.get("triton"))
    sys.modules["triton"] = None  # type: ignore[assignment]  # `import` then fails, and `find_spec` finds nothing.
    cuda.forget_triton()


def _set_triton(module: Any) -> None:
    sys.modules.pop("triton", None)
    if module is not None:
        sys.modules["triton"] = module
    cuda.forget_triton()
