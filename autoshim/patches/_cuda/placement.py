"""Creating and moving tensors by any name for CUDA, and reporting their device as CUDA."""

from __future__ import annotations

import functools
import numbers
import sys
from typing import Any

import torch
from torch import Tensor, nn

from autoshim import ops
from autoshim._torch import callers, cuda, dispatch
from autoshim.patches import pinned_memory
from autoshim.patches._cuda.alias import Alias, TorchDevice


def install(alias: Alias) -> None:
    _translate_factories(alias)
    _redirect_factory_ops(alias)
    _translate_moves(alias)
    _answer_as_cuda(alias)
    if torch.device(0).type != "cuda":
        alias.replace(torch, "device", _DeviceClass("device", (), {"__module__": "torch"}))


class _DeviceClass(type):
    """Replaces `torch.device`, so that a bare index means CUDA.

    Current torch releases take a bare index to mean the out-of-tree backend.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        if len(args) == 1 and not kwargs and isinstance(args[0], numbers.Integral) and callers.is_program():
            return TorchDevice("cuda", int(args[0]))
        return TorchDevice(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, TorchDevice)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind == cls

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is TorchDevice

    def __hash__(cls) -> int:
        return hash(TorchDevice)

    def __getattr__(cls, name: str) -> Any:
        return getattr(TorchDevice, name)


def _translate_factories(alias: Alias) -> None:
    def factory(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Tensor:
        if "device" in kwargs:
            kwargs["device"] = alias.real(kwargs["device"])
        if not kwargs.get("pin_memory"):
            return wrapped(*args, **kwargs)
        result = wrapped(*args, **kwargs | {"pin_memory": False})
        if not result.is_cpu or result.layout != torch.strided:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return pinned_memory.marked(result)

    names = cuda.factories() | {name for name in vars(torch) if name.endswith("_like") and not name.startswith("_")}
    for name in names | {"normal", "from_file", "from_dlpack"}:
        alias.patch(torch, name, factory)
    for owner, name in ((torch.fft, "fftfreq"), (torch.fft, "rfftfreq"), (torch.nested, "nested_tensor")):
        alias.patch(owner, name, factory)
    for name in dir(Tensor):
        if name.partition("_")[0] == "new":
            alias.patch(Tensor, name, factory)
    alias.translate(*cuda.WRAPPER_SUBCLASS, "device", None)
    alias.translate(*cuda.DEFAULT_DEVICE, "device", 0)


def _redirect_factory_ops(alias: Alias) -> None:
    """Register CUDA kernels for the factory ops that redirect to the real device.

    TorchScript and `torch.ops` bypass the patched Python functions.
    """

    def redirect(name: str, *args: Any, **kwargs: Any) -> Any:
        return ops.get(name)(*args, **kwargs | {"device": alias.device})

    for name in dispatch.names_with_kernel(dispatch.BACKEND_SELECT):
        if name.startswith("aten::") and "Device? device=None, bool? pin_memory" in str(dispatch.schema(name)):
            alias.installation.register_at(name, "CUDA", functools.partial(redirect, name))


def _translate_moves(alias: Alias) -> None:
    def to_cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        place = alias.real("cuda" if device is None else device)
        if torch.device(place).type != alias.device_type:
            raise RuntimeError(f"Invalid device, must be cuda device, not {device}")
        return Tensor.to(tensor, place, non_blocking=non_blocking, **options)  # A subclass's `to` may call `cuda`.

    alias.patch(Tensor, "cuda", lambda _, tensor, args, kwargs: to_cuda(tensor, *args, **kwargs))
    alias.translate(nn.Module, "to", "device", 0)
    for name in ("to", "pin_memory", "is_pinned"):
        alias.translate(Tensor, name, "device", 0)


def _answer_as_cuda(alias: Alias) -> None:
    """Make tensors report CUDA to the program.

    Hooks read `device` often, so for speed its getter is a plain function that checks the caller first.
    """
    real_device = Tensor.device.__get__
    frame, framework_modules = sys._getframe, callers.framework_modules

    def device(tensor: Tensor) -> torch.device:
        if frame(1).f_globals.get("__name__") in framework_modules or not callers.is_program():
            return real_device(tensor)
        return alias.shown(real_device(tensor))

    def is_cuda(tensor: Tensor) -> bool:
        real = real_device(tensor)
        return real.type == "cuda" or (alias.is_ours(real) and callers.is_program())

    def default_device(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        real = wrapped(*args, **kwargs)
        return alias.shown(real) if real is not None and callers.is_program() else real

    alias.installation.replace(Tensor, "device", property(device))
    alias.installation.replace(Tensor, "is_cuda", property(is_cuda))
    alias.patch(torch, "get_default_device", default_device)
