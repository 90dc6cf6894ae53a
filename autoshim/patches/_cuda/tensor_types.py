"""The legacy tensor types, such as `torch.cuda.FloatTensor`."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import callers
from autoshim.patches._cuda.alias import Alias

_NAMES = [f"{kind}Tensor" for kind in "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()]  # noqa: SIM905
_PREFIX = "torch.cuda."
_FULL_NAMES = {_PREFIX + name for name in _NAMES}


class _TensorType(type):
    alias: Alias
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        place = cls.alias.real("cuda" if device is None else device)
        if len(args) == 1 and isinstance(args[0], Tensor):
            return args[0].to(place, cls.dtype)
        if len(args) == 1 and not isinstance(args[0], int | torch.Size) and hasattr(args[0], "__len__"):
            return torch.tensor(args[0], dtype=cls.dtype, device="cpu").to(place)
        return torch.empty(*args or [0], dtype=cls.dtype, device=place)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype == cls.dtype and cls.alias.is_ours(value.device)


def install(alias: Alias) -> None:
    for name in _NAMES:
        traits = {"dtype": getattr(torch, name).dtype, "layout": torch.strided, "is_cuda": True, "is_sparse": False}
        alias.replace(torch.cuda, name, _TensorType(name, (), {"__module__": "torch.cuda", "alias": alias, **traits}))

    def type_(wrapped: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        dtype = _cuda_dtype(args[0] if args else kwargs.get("dtype"))
        if dtype is not None:
            return tensor.to(alias.device, dtype)
        result = wrapped(*args, **kwargs)
        if isinstance(result, str) and alias.is_ours(tensor.device) and callers.is_program():
            return result.replace(f"torch.{alias.device_type}.", _PREFIX)
        return result

    default = alias.installation.undo.enter_context(ExitStack())

    def set_default(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        kind = args[0] if args else kwargs["t"]
        default.close()
        if (dtype := _cuda_dtype(kind)) is None:
            return wrapped(kind)
        torch.set_default_dtype(dtype)
        torch.set_default_device(alias.device)
        default.callback(torch.set_default_device, None)
        Tensor.__new__ = staticmethod(functools.partial(_new_on, alias.device))  # type: ignore[method-assign, assignment]
        default.callback(delattr, Tensor, "__new__")

    alias.patch(Tensor, "type", type_)
    alias.patch(torch, "set_default_tensor_type", set_default)


def _cuda_dtype(kind: Any) -> torch.dtype | None:
    """The dtype of a type such as `torch.cuda.FloatTensor`, given as a class or a string. None for other values."""
    if isinstance(kind, str):
        return getattr(torch, kind.removeprefix(_PREFIX)).dtype if kind in _FULL_NAMES else None
    return kind.dtype if getattr(kind, "is_cuda", None) is True else None


def _new_on(device: torch.device, cls: type, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.__new__` while the default tensor type is CUDA's. `torch.Tensor(...)` ignores the default device."""
    tensor = super(Tensor, cls).__new__(cls, *args, **kwargs)  # type: ignore[misc]
    return tensor.to(device) if cls is Tensor else tensor
