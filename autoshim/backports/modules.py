"""`nn.Buffer`, and the methods that `nn.Module` gained in torch 2.5."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from autoshim._torch import backports as private
from autoshim.backports.backporter import Backporter


def install(patcher: Backporter) -> None:
    for owner in (nn, nn.parameter):
        patcher.replace(owner, "Buffer", Buffer)
    patcher.extend(nn.Module, "__setattr__", _assign)
    for method in (set_submodule, private.register_load_state_dict_pre_hook, private.register_state_dict_post_hook):
        patcher.replace(nn.Module, method.__name__, method)


class _BufferType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and getattr(value, "_is_buffer", False)


class Buffer(metaclass=_BufferType):
    """Marks a tensor, so that assigning it to a module registers it as a buffer. The tensor keeps its class."""

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        marked = torch.empty(0) if data is None else data.detach().requires_grad_(data.requires_grad)
        vars(marked).update(_is_buffer=True, persistent=persistent)
        return marked


def _assign(original: Any, module: nn.Module, name: str, value: Any) -> None:
    if isinstance(value, Buffer) and not isinstance(value, nn.Parameter):
        marked: Any = value
        module.register_buffer(name, marked, marked.persistent)
    else:
        original(module, name, value)


def set_submodule(self: nn.Module, target: str, module: nn.Module, strict: bool = False) -> None:
    """Put `module` at a dotted path. With `strict`, only in place of an existing submodule."""
    if not target:
        raise ValueError("set_submodule needs the name of a submodule, and got an empty one")
    if not isinstance(module, nn.Module):
        raise ValueError(f"set_submodule needs an nn.Module, and got {type(module).__name__}")
    path, _, name = target.rpartition(".")
    parent = self.get_submodule(path)
    if strict or hasattr(parent, name):
        parent.get_submodule(name)  # Raises AttributeError for a missing name, and for one that is not a module's.
    setattr(parent, name, module)
