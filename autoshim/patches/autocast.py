"""`torch.autocast` for a backend with no autocast kernels, on which every op inside the block would raise.

Ops are cast as on CUDA. The ops that CPU autocast runs in float32 also run in float32 here, since most of them (FFTs,
factorizations) have no 16-bit kernel on any device.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, framework
from autoshim._torch.dispatch import Kernel
from autoshim.ops.call import tensors_in
from autoshim.routing.installation import Installation

# The dispatcher says which ops autocast touches, but not how. Those that are not listed here run in float32.
_LOWER_PRECISION = """
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention _native_multi_head_attention
""".split()  # noqa: SIM905
_WIDEST_OPERAND = """
    addcdiv addcmul atan2 bilinear cat cross dot index_copy index_put scatter_add stack tensordot vdot
""".split()  # noqa: SIM905


def install(installation: Installation) -> None:
    backend = installation.backend
    key = f"Autocast{backend.key}"
    installation.undo.enter_context(framework.falling_through(key))

    def register(namespace: str) -> None:
        names = dispatch.names_with_kernel("AutocastCUDA") | dispatch.names_with_kernel("AutocastCPU")
        for name in names - dispatch.names_with_kernel(key):
            if name.startswith(f"{namespace}::"):
                installation.register_at(name, key, _casting_kernel(name, backend.device_type, key))

    register("aten")
    installation.after_import("torchvision", lambda module: register(module.__name__))

    device_module = getattr(torch, backend.device_type)
    installation.replace(device_module, "get_amp_supported_dtype", lambda: [torch.float16, torch.bfloat16])


def _casting_kernel(name: str, device_type: str, key: str) -> Kernel:
    family = ops.family_of(name)
    without_autocast = framework.excluding(key)

    def is_eligible(value: Any) -> bool:
        if not isinstance(value, Tensor) or value.device.type != device_type:
            return False
        return value.is_floating_point() and value.dtype != torch.float64

    def target(args: tuple[Any, ...]) -> torch.dtype:
        if family in _LOWER_PRECISION:
            return torch.get_autocast_dtype(device_type)
        if family in _WIDEST_OPERAND:
            dtypes = [tensor.dtype for tensor in tensors_in(args) if is_eligible(tensor)]
            return functools.reduce(torch.promote_types, dtypes or [torch.float32])
        return torch.float32

    def cast(value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list):
            return [cast(item, dtype) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    def kernel(*args: Any, **kwargs: Any) -> Any:
        op = ops.get(name)
        with without_autocast(), dispatch.no_torch_function():
            if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
                dtype = target(args)
                args = tuple(cast(value, dtype) for value in args)
            return op(*args, **kwargs)

    return kernel
