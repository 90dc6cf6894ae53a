"""The inference fast paths of `TransformerEncoder`, its layers and `MultiheadAttention`.

PyTorch assumes that an out-of-tree backend has nested tensors and two fused kernels. Without those,
`TransformerEncoder` raises, and the layers and `MultiheadAttention` run whole on the CPU. So this patch makes them take
the ordinary path, which stays on the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autoshim._torch import dispatch, dynamo, framework
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type
    # Clear the device name that the three modules check before taking the fast path. The CPU has a separate check.
    installation.replace(*framework.FAST_PATH_DEVICE, "")
    # `torch.norm` reads that name too. Without it, it refuses `dtype` for a named order, and calls `frobenius_norm`,
    # whose own kernel takes at most two axes.
    installation.patch(torch, "norm", _norm)
    installation.take_over("frobenius_norm.out", _frobenius_norm)
    installation.take_over("_nested_tensor_from_mask_left_aligned", lambda tensor, kept: bool(_is_left_aligned(kept)))

    def forward(wrapped: Any, encoder: nn.TransformerEncoder, /, *args: Any, **kwargs: Any) -> Any:
        source, mask, padding = _operands(*args, **kwargs)
        is_padded = source is not None and padding is not None and mask is None
        if is_padded and source.device.type == device_type and _would_nest(encoder, source):
            return _encode_as_nested(encoder, source, padding)
        return wrapped(encoder, *args, **kwargs)

    def detect_causal_mask(wrapped: Any, mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
        """Reading the mask back would end a graph. Attention gives the same result without the hint."""
        if torch.compiler.is_compiling() and mask is not None and mask.device.type == device_type:
            return is_causal is True
        return wrapped(mask, is_causal, size)

    def let_dynamo_in(module: Any) -> None:
        installation.patch(*dynamo.inlining_rule(module), lambda rule, _, args, __: __file__ in args or rule(*args))

    _patch_traceably(installation, nn.TransformerEncoder, "forward", forward)
    _patch_traceably(installation, *framework.CAUSAL_MASK_DETECTOR, detect_causal_mask)
    installation.after_import(dispatch.COMPILER, let_dynamo_in)


def _patch_traceably(installation: Installation, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a function in a plain one. Dynamo sees through `installation.patch`, and would trace only the original."""
    original, is_active = getattr(owner, name), [True]

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    # TorchScript compiles the original's source, but looks its names up in the globals of the wrapper.
    plain = FunctionType(call.__code__, original.__globals__, closure=call.__closure__)
    installation.replace(owner, name, functools.update_wrapper(plain, original))
    installation.undo.callback(is_active.clear)


def _operands(src: Any = None, mask: Any = None, src_key_padding_mask: Any = None, *_: Any, **__: Any) -> Any:
    return src, mask, src_key_padding_mask


def _norm(wrapped: Any, _: None, args: Any, kwargs: Any) -> Tensor:
    """`torch.norm` that takes `dtype` with the orders "fro" and "nuc", and only a matrix for "nuc", as on the CPU."""
    given = dict(zip(("input", "p", "dim", "keepdim", "out", "dtype"), args, strict=False)) | kwargs
    order = given.pop("p", "fro")
    # Under `torch.fx`, a rank and `is_cpu` are proxies, which have no truth value.
    is_a_batch = order == "nuc" and given.get("dim") is None and (given["input"].dim() > 2) is True
    if (given.get("dtype") is None and not is_a_batch) or not isinstance(order, str) or given["input"].is_cpu is True:
        return wrapped(*args, **kwargs)
    return wrapped(**given, p=2) if order == "fro" else torch.linalg.norm(**given, ord=order)


def _frobenius_norm(tensor: Tensor, dim: list[int], keepdim: bool = False, *, out: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, 2, dim, keepdim, out=out)


def _would_nest(encoder: nn.TransformerEncoder, source: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or source.dim() != 3 or not getattr(encoder, "use_nested_tensor", False):
        return False
    # This repeats `ops.call.needs_grad`, since Dynamo follows no call into autoshim's other files.
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in (source, *first.parameters()))
    return torch.backends.mha.get_fastpath_enabled() and not needs_grad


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
