"""The inference fast paths of `TransformerEncoder`, its layers and `MultiheadAttention`.

PyTorch assumes that an out-of-tree backend has nested tensors and two fused kernels. Without them the first raises
and the others run whole layers on the CPU, whereas the ordinary path stays on the device.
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
    # The three modules take the fast path if the device type equals this name. The CPU's check is separate, and stays.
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
    """The ordinary path, but with zeros where a nested tensor has no elements, as on the CPU."""
    for layer in encoder.layers:
        source = layer(source, src_key_padding_mask=padding)
    dropped = padding != 0
    if getattr(encoder, "mask_check", True):  # With padding elsewhere than at the end, the CPU does not nest either.
        dropped = dropped & _is_left_aligned(~dropped)
    source = source.masked_fill(dropped.unsqueeze(-1), 0)
    return source if encoder.norm is None else encoder.norm(source)


def _is_left_aligned(kept: Tensor) -> Tensor:
    return ~(kept[:, 1:] & ~kept[:, :-1]).any()
