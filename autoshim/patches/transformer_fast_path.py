"""The inference fast paths of `TransformerEncoder`, its layers and `MultiheadAttention`.

PyTorch assumes that an out-of-tree backend has nested tensors and two fused kernels. Without those,
`TransformerEncoder` raises, and the layers and `MultiheadAttention` run whole on the CPU. So this patch makes them take
the ordinary path, which stays on the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from autoshim._torch import framework
from autoshim.ops.call import needs_grad
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type
    # Clear the device name that the three modules check before taking the fast path. The CPU has a separate check.
    installation.replace(*framework.FAST_PATH_DEVICE, "")
    # `torch.norm` reads that name too, and now calls `frobenius_norm`, whose own kernel takes at most two axes.
    installation.take_over("frobenius_norm.out", _frobenius_norm)
    installation.take_over("_nested_tensor_from_mask_left_aligned", lambda tensor, kept: bool(_is_left_aligned(kept)))

    def forward(wrapped: Any, encoder: nn.TransformerEncoder, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False), **kwargs)
        source, padding = given.get("src"), given.get("src_key_padding_mask")
        if source is None or padding is None or given.get("mask") is not None or source.device.type != device_type:
            return wrapped(*args, **kwargs)
        return _encode_as_nested(encoder, source, padding) if _would_nest(encoder, source) else wrapped(*args, **kwargs)

    installation.patch(nn.TransformerEncoder, "forward", forward)


def _frobenius_norm(tensor: Tensor, dim: list[int], keepdim: bool = False, *, out: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, 2, dim, keepdim, out=out)


def _would_nest(encoder: nn.TransformerEncoder, source: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or source.dim() != 3 or not getattr(encoder, "use_nested_tensor", False):
        return False
    return torch.backends.mha.get_fastpath_enabled() and not needs_grad([source, *first.parameters()])


def _encode_as_nested(encoder: nn.TransformerEncoder, source: Tensor, padding: Tensor) -> Tensor:
    """Run the ordinary path, and zero the padded positions to match the CPU's nested-tensor fast path."""
    for layer in encoder.layers:
        source = layer(source, src_key_padding_mask=padding)
    dropped = padding != 0
    if getattr(encoder, "mask_check", True):  # The CPU uses a nested tensor only if all the padding is at the end.
        dropped = dropped & _is_left_aligned(~dropped)
    source = source.masked_fill(dropped.unsqueeze(-1), 0)
    return source if encoder.norm is None else encoder.norm(source)


def _is_left_aligned(kept: Tensor) -> Tensor:
    return ~(kept[:, 1:] & ~kept[:, :-1]).any()
