"""Running the Python kernels that libraries register for "cuda".

Some are plain PyTorch, and run on the device. Others launch compiled CUDA code, so the op falls back to its CPU kernel.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import callers, dispatch, libraries
from autoshim._torch.dispatch import Kernel
from autoshim.errors import AutoshimError, StrictError
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.patches import library_ops
from autoshim.patches._cuda.alias import Alias
from autoshim.tensor.shim import ShimTensor

#: The errors of a kernel that needs real CUDA: from a CUDA extension, `data_ptr`, a missing Triton or a CPU-only build.
_WITHOUT_CUDA = (RuntimeError, ImportError, AttributeError, OSError)


def install(alias: Alias) -> None:
    def kernel_for(op: Op, on_the_cpu: Kernel) -> Kernel:
        needs_real_cuda = False

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal needs_real_cuda
            if needs_real_cuda:
                return on_the_cpu(*args, **kwargs)
            if not libraries.runs_on_the_cpu(op.name):
                return _run_cuda_kernel(op, args, kwargs)
            written = [tensor.detach() for tensor in Call(alias.backend, op, args, kwargs).tensors(op.written)]
            saved = [tensor.clone() for tensor in written]
            try:
                return _run_cuda_kernel(op, args, kwargs)
            except (StrictError, torch.cuda.OutOfMemoryError):
                raise
            except _WITHOUT_CUDA:
                for tensor, values in zip(written, saved, strict=True):
                    tensor.copy_(values)
            result = on_the_cpu(*args, **kwargs)  # If the call itself is wrong, this raises too.
            needs_real_cuda = True
            return result

        return kernel

    def data_ptr(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> int:
        if callers.is_program() and not tensor.is_cpu and (op := _op_in_its_cuda_kernel()):
            raise AutoshimError(
                f"The CUDA kernel of {op} takes a tensor's address, so it needs a real NVIDIA GPU, "
                f"and autoshim is presenting {alias.backend} as CUDA."
            )
        return wrapped(*args, **kwargs)

    library_ops.cuda_kernels[alias.installation] = kernel_for
    alias.installation.undo.callback(library_ops.cuda_kernels.pop, alias.installation)
    for owner in (Tensor, ShimTensor):
        alias.patch(owner, "data_ptr", data_ptr)


def _run_cuda_kernel(op: Op, args: Any, kwargs: Any) -> Any:
    with dispatch.no_torch_function():
        return dispatch.kernel_at(op.overload, "CUDA")(*args, **kwargs)


def _op_in_its_cuda_kernel() -> Op | None:
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not _run_cuda_kernel.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["op"]
