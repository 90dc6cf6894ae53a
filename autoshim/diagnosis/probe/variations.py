"""Ways to turn an OpInfo sample into one that OpInfo lacks. Whatever the CPU then refuses is dropped later."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoshim._torch.opinfo import Entry, names_axes
from autoshim._torch.pytree import tree_map
from autoshim._torch.subclass import map_nested_tensors, nested_tensors
from autoshim.diagnosis.probe.case import OnHost

Arguments = tuple[tuple, dict[str, Any]]
# A variation takes the OpInfo entry, a sample and the sample's number. The number varies the change between samples.
Variation = Callable[[Entry, Arguments, int], Iterator[Arguments]]

_MIXTURES = [
    (torch.float32, torch.bool),
    (torch.int64, torch.bool),
    (torch.bool, torch.float32),
    (torch.float32, torch.int64),
    (torch.int64, torch.float32),
    (torch.float16, torch.float32),
    (torch.float32, torch.float16),
    (torch.int32, torch.int64),
    (torch.uint8, torch.int64),
    (torch.float32, torch.float64),
]


def _map_axes(function: Callable[[int], int], entry: Entry, sample: Arguments) -> Arguments:
    def change(value: Any) -> Any:
        return tree_map(lambda leaf: function(leaf) if type(leaf) is int else leaf, value)

    args, kwargs = sample
    positions = entry.dim_positions()
    return (
        tuple(change(value) if position in positions else value for position, value in enumerate(args)),
        {name: change(value) if names_axes(name) else value for name, value in kwargs.items()},
    )


def _convert(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return tensor > 0
    return (tensor if dtype.is_signed else tensor.abs()).to(dtype)


def mixed_dtypes(entry: Entry, sample: Arguments, number: int) -> Iterator[Arguments]:
    """The first float operand in one dtype and the others in another."""
    floats = [tensor for tensor in nested_tensors(sample) if tensor.is_floating_point()]
    if len(floats) > 1:
        for first, rest in _MIXTURES[number % 3 :: 3]:
            converted = {id(tensor): _convert(tensor, rest if i else first) for i, tensor in enumerate(floats)}
            yield map_nested_tensors(lambda tensor, converted=converted: converted.get(id(tensor), tensor), sample)  # type: ignore[misc]


def host_scalars(entry: Entry, sample: Arguments, number: int) -> Iterator[Arguments]:
    """One operand of a pointwise op as a 0-dim CPU tensor, which PyTorch lets mix with any device."""
    (*operands,), kwargs = sample
    if entry.binary and len(nested_tensors(operands)) == len(operands) == 2:
        for position, operand in enumerate(operands):
            if operand.numel():
                yield (*operands[:position], OnHost(operand.flatten()[0]), *operands[position + 1 :]), kwargs


def negative_dims(entry: Entry, sample: Arguments, number: int) -> Iterator[Arguments]:
    rank = max(nested_tensors(sample)[0].dim(), 1)
    axes: list[int] = []

    def from_the_end(axis: int) -> int:
        axes.append(axis)
        return axis - rank if axis >= 0 else axis

    varied = _map_axes(from_the_end, entry, sample)
    if axes:
        yield varied


def zero_dim(entry: Entry, sample: Arguments, number: int) -> Iterator[Arguments]:
    """Yield the sample with every tensor made 0-dim, and then with only the first tensor made 0-dim."""
    tensors = nested_tensors(sample)
    if all(tensor.numel() for tensor in tensors):
        sample = _map_axes(lambda axis: -(axis < 0), entry, sample)
        yield map_nested_tensors(lambda tensor: tensor.flatten()[0], sample)
        yield map_nested_tensors(lambda tensor: tensor.flatten()[0] if tensor is tensors[0] else tensor, sample)


def empty(entry: Entry, sample: Arguments, number: int) -> Iterator[Arguments]:
    """Yield the sample with one size set to 0 in every tensor: the size of the first tensor's first or last axis."""
    if shape := nested_tensors(sample)[0].shape:
        size = shape[-(number % 2)]
        yield map_nested_tensors(
            lambda tensor: tensor[tuple(slice(0 if n == size else n) for n in tensor.shape)], sample
        )


def high_rank(entry: Entry, sample: Arguments, number: int) -> Iterator[Arguments]:
    """Yield the sample at ranks from 5 to 9, by adding leading axes to each tensor that has the first one's rank."""
    first = nested_tensors(sample)[0]
    for rank in (5 + number % 5, 5 + (number + 2) % 5):
        added = rank - first.dim()
        if added > 0 and 0 < first.numel() <= 2000:
            leading = (2, *[1] * (added - 2), 3)[:added]

            def lift(tensor: torch.Tensor, leading: tuple = leading) -> torch.Tensor:
                # The CPU's `lu_unpack` corrupts memory unless its pivots have the same batch.
                if tensor.dim() != first.dim() and entry.name != "lu_unpack":
                    return tensor
                # Fill the new axes with rolled copies: the values stay valid, and a kernel that swaps axes is caught.
                copies = [tensor.flatten().roll(shift) for shift in range(math.prod(leading))]
                return torch.stack(copies).reshape(*leading, *tensor.shape)

            lifted = map_nested_tensors(lift, sample)
            yield _map_axes(lambda axis, added=added: axis + added * (axis >= 0), entry, lifted)  # type: ignore[misc]
