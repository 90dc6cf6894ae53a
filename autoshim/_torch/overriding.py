"""Tensor subclasses that hold their own data, but replace some of Tensor's methods or properties.

ComfyUI-GGUF's tensors have a `shape` that is not their data's, and bitsandbytes' parameters quantize in `to`.
A C++ kernel never sees such overrides, so a Python kernel must not either.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch, subclass
from autoshim._torch.dispatch import Kernel

#: Attributes that subclasses commonly define, and that no kernel uses.
_BOILERPLATE = frozenset(
    {"__module__", "__doc__", "__dict__", "__annotations__", "__new__", "__init__", "__repr__", "__torch_function__"}
)


@functools.lru_cache(maxsize=256)
def _overrides(kind: type) -> bool:
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    own = (vars(base) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
    return any(name not in _BOILERPLATE and hasattr(Tensor, name) for names in own for name in names)


def is_among(values: Iterable[Any]) -> bool:
    """Whether any argument, or any item of a list argument, is a subclass that overrides Tensor's attributes."""
    return any(is_among(value) if type(value) is list else _overrides(type(value)) for value in values)  # type: ignore[arg-type]


def on_plain_tensors(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Call a kernel with a plain alias in place of each overriding subclass. Returned aliases are mapped back."""
    aliases: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def plain(value: Any) -> Any:
        if type(value) is list:
            return list(map(plain, value))
        if _overrides(type(value)) and id(value) not in aliases:  # type: ignore[arg-type]
            aliases[id(value)] = alias = _alias(value)
            originals[id(alias)] = value
        return aliases.get(id(value), value)

    def restored(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(restored, value))
        if id(value) in originals:  # The kernel may have resized it.
            subclass.copy_metadata(originals[id(value)], value)
        return originals.get(id(value), value)

    return restored(kernel(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()}))


def _alias(tensor: Tensor) -> Tensor:
    with dispatch.no_torch_function():
        if tensor.requires_grad and dispatch.is_above_autograd():
            return Tensor.as_subclass(tensor, Tensor)
        alias = subclass.untracked_alias(tensor)
        return alias.requires_grad_() if tensor.requires_grad and not alias.is_inference() else alias
