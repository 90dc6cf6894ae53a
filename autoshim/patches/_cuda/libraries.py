"""Keeping libraries from loading compiled CUDA kernels, and from refusing bfloat16, when they see CUDA."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from autoshim._torch import cuda
from autoshim.patches._cuda.alias import Alias

#: Unless it is set to "NO", Hugging Face's libraries download compiled kernels for whatever is called CUDA.
_HUB_KERNELS = "USE_HUB_KERNELS"
#: For each module, the function to replace and its fixed result.
_ANSWERS = {
    # `is_bf16_supported` returns False, so that programs choose another dtype. These two modules check for support only
    # to reject a program that has already chosen bfloat16, so their own references to the check return True.
    "transformers.training_args": ("is_torch_bf16_gpu_available", True),
    "accelerate.accelerator": ("is_bf16_available", True),
    # When this returns None, bitsandbytes loads the binary that its CPU kernels need.
    "bitsandbytes.cuda_specs": ("get_cuda_specs", None),
}


def install(alias: Alias) -> None:
    def answer(name: str, value: Any, module: Any) -> None:
        if hasattr(module, name):  # `alias.replace` is avoided, since it would replace every reference to the function.
            alias.installation.replace(module, name, lambda *args, **kwargs: value)

    undo = alias.installation.undo
    if _HUB_KERNELS not in os.environ:
        os.environ[_HUB_KERNELS] = "NO"
        undo.callback(os.environ.pop, _HUB_KERNELS, None)
    for module, (name, value) in _ANSWERS.items():
        alias.installation.after_import(module, functools.partial(answer, name, value))
    undo.callback(_set_triton, sys.modules.get("triton"))
    sys.modules["triton"] = None  # type: ignore[assignment]  # `import` then fails, and `find_spec` finds nothing.
    cuda.forget_triton()


def _set_triton(module: Any) -> None:
    sys.modules.pop("triton", None)
    if module is not None:
        sys.modules["triton"] = module
    cuda.forget_triton()
