"""A recording, as data."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autoshim._torch.dispatch import Kernel
from autoshim.reporting.ledger import Item


class Kind(enum.Enum):
    """The kinds of step, which are also the origins of a `Value`. INPUT and CONSTANT are origins only."""

    INPUT = enum.auto()
    CONSTANT = enum.auto()
    ALLOCATION = enum.auto()
    VIEW = enum.auto()
    LAUNCH = enum.auto()
    CHECK = enum.auto()  #: A launch that only inspects its operands.
    CALL = enum.auto()  #: An op that is dispatched again at each replay, since it does more than launch kernels.


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None  #: The storage offset, or None if the tensor is not a plain view of one buffer.
    buffer: int | None  #: The id of its buffer during the recording. None if it has no buffer of its own.


class Value:
    """Takes a tensor's place in a recording, which keeps no tensor alive but its constants."""

    __slots__ = ("base", "constant", "device", "kind", "layout", "name")

    def __init__(self, number: int, kind: Kind, layout: Layout, device: torch.device) -> None:
        self.name = f"v{number}"
        self.kind = kind
        self.layout = layout
        self.device = device
        self.base: Value | None = None  #: For a view, its base, which is never itself a view.
        self.constant: torch.Tensor | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def owner(self) -> Value:
        return self.base or self


class Step(NamedTuple):
    kind: Kind
    kernel: Kernel | None  #: None for an allocation, and for a view that no single call has made.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  #: The new values, nested as the kernel returns them, with None for each result that is not new.
    writes: list[Value] | None = None  #: The values that the step mutates, or None if it may have any side effect.
    is_copy: bool = False  #: Whether the step copies its first argument into its second.

    @property
    def operands(self) -> list[Value]:
        return list(values_in((*self.args, *self.kwargs.values())))


class Entry(NamedTuple):
    """A rerouted call, which the report counts again at each replay."""

    item: Item
    has_site: bool
    seconds: float


@dataclass
class Recording:
    #: The inputs in order. A tensor that was passed twice is listed twice.
    inputs: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: Any = None
    written: list[int] = field(default_factory=list)  #: The positions of the inputs that are written.
    #: The positions of the inputs whose version counter is incremented.
    versioned: list[int] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    #: How many native kernel calls each replay adds to the report, since it skips the hooks that count them.
    device_calls: int = 0
    seconds: float = 0.0


def values_in(items: Iterable[Any]) -> Iterator[Value]:
    for item in items:
        if type(item) is Value:
            yield item
        elif type(item) in (list, tuple):
            yield from values_in(item)
