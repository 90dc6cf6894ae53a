"""The tensors of a recording: which ones are its inputs, and which `Value` stands for each."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from autoshim.backends.base import Backend
from autoshim.ops.call import tensors_in
from autoshim.recording.steps import Kind, Layout, Value

_PLAIN = frozenset({Tensor, Parameter})
_NO_TENSORS = frozenset({bool, int, float, type(None)})


class Values:
    """The `Value` of each tensor that a recorder has seen. It keeps no tensor alive."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: dict[int, tuple[weakref.ref[Tensor], Value]] = {}  # By the tensor's `id`.
        self._made: list[int] = []  # The keys of `_known`, in the order in which they were added.
        self._count = 0

    def __len__(self) -> int:
        return len(self._made)

    def forget_after(self, count: int) -> None:
        """Forget all but the first `count` tensors that were added."""
        while len(self._made) > count:
            self._known.pop(self._made.pop(), None)

    def layout(self, tensor: Tensor) -> Layout:
        if not is_plain(tensor) or tensor.is_cpu:
            return Layout(tensor.shape, (), tensor.dtype, None, None)
        backend = self._backend
        buffer = backend.buffer_of(tensor) if tensor.numel() else None
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, backend.offset_of(tensor), buffer)

    def add(self, tensor: Tensor, kind: Kind, base: Value | None = None) -> Value:
        self._count += 1
        value = Value(self._count, kind, self.layout(tensor), tensor.device)
        value.base = base
        self._known[id(tensor)] = weakref.ref(tensor), value
        self._made.append(id(tensor))
        return value

    def find(self, tensor: Tensor, thoroughly: bool = False) -> Value | None:
        """The `Value` of a tensor, or None if it is unknown or has changed in a way that no step records."""
        reference, value = self._known.get(id(tensor), (None, None))
        if reference is None or value is None or reference() is not tensor:
            return None
        is_unchanged = value.layout == self.layout(tensor) if thoroughly else value.layout.shape == tensor.shape
        return value if is_unchanged else None


def held_by(tensor: Tensor) -> Tensor | None:
    """The plain tensor that holds a tensor's values: itself, or a stand-in's inner tensor. Otherwise None."""
    return tensor if is_plain(tensor) else getattr(tensor, "_held", None)


def inputs_of(args: tuple[Any, ...]) -> tuple[list[Tensor], Sequence[Tensor]]:
    """Return two lists: each tensor argument as a plain tensor (unwrapping stand-ins), and the stand-ins."""
    tensors = [each for each in args if type(each) not in _NO_TENSORS]
    if _PLAIN.issuperset(map(type, tensors)):
        return tensors, ()
    tensors = tensors_in(tensors)
    if _PLAIN.issuperset(map(type, tensors)):
        return tensors, ()
    return [getattr(each, "_held", each) for each in tensors], [each for each in tensors if type(each) not in _PLAIN]


def is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_neg() or tensor.is_conj())
