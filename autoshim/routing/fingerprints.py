"""Recognising a call that has come before. A model repeats the same few, so what was found out about one is kept.

Two calls with one fingerprint differ only in their tensors' data and in the values of their floats, which are left out
because a learning rate changes at every step.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, get_default_dtype
from torch.nn import Parameter

#: None for a call that is never recognised.
Fingerprint = tuple[Any, ...] | None

V = TypeVar("V")

MAX_REMEMBERED = 512
_MAX_ITEMS = 32


def fingerprint(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fingerprint:
    """Every hook starts here, so each step counts."""
    parts: list[Any] = [get_default_dtype()]
    if kwargs:
        parts += kwargs
        args += (*kwargs.values(),)
    try:
        for value in args:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                parts += value.dtype, value.shape, value.is_contiguous() or value.stride(), value.get_device()
            else:
                parts.append(_TRAITS[kind](value))
    except (KeyError, RuntimeError):  # A subclass, whose sizes may be symbols, a long list or a sparse layout.
        return None
    return tuple(parts)


def _of_items(items: list[Any]) -> Hashable:
    # A `cat` of ever more tensors would fill the memory.
    found = fingerprint(tuple(items), {}) if len(items) <= _MAX_ITEMS else None
    if found is None:
        raise KeyError(list)
    return found


_TRAITS: dict[type, Callable[[Any], Hashable]] = {
    **dict.fromkeys((float, complex, type(None), torch.Generator), type),
    **dict.fromkeys((bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format), repr),
    int: int,
    list: _of_items,
}


def has_floats(values: Iterable[Any]) -> bool:
    """Whether the fingerprint of these arguments leaves out a number."""
    return any(isinstance(value, float | complex) or (type(value) is list and has_floats(value)) for value in values)


class Memo(OrderedDict[Hashable, V]):
    """What is known of one op's latest calls."""

    def remember(self, key: Hashable, value: V) -> V:
        if key is not None:
            self[key] = value
            if len(self) > MAX_REMEMBERED:
                self.popitem(last=False)
        return value
