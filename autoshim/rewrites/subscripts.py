"""`tensor[indices]` and `tensor[indices] = values`, as a selection of rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import upload
from autoshim.errors import Unservable
from autoshim.ops.call import Call, broadcast_shape, broadcast_sizes, tensors_in
from autoshim.rewrites.accumulation import accumulate as summed
from autoshim.rewrites.basics import constant, item, upcast, with_size
from autoshim.rewrites.indexing import Update, fills_rows, scatter_3d, scatter_3d_, wrap_index
from autoshim.rewrites.masks import nonzero

Indices = list[Tensor | None]


class _Rows(NamedTuple):
    """Advanced indexing, reduced to an `index_select` on axis 1 of a table of shape (before, rows, after)."""

    order: list[int]  #: The permutation that brings the indexed axes together.
    table: Tensor
    chosen: Tensor  #: The indices of the selected rows, as a 1-D tensor.
    shape: tuple[int, ...]  #: The shape of `tensor[indices]`.


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _without_masks(tensor: Tensor, indices: Indices) -> tuple[Tensor, Indices]:
    """Flatten the axes that each bool mask covers, and replace the mask with the indices that it selects."""
    result: Indices = []
    for index in indices:
        if index is not None and _is_mask(index):
            start, end = len(result), len(result) + index.dim()
            if index.dtype != torch.bool or start == end or index.shape != tensor.shape[start:end]:
                raise Unservable("the mask does not match the tensor")
            tensor, index = tensor.flatten(start, end - 1), nonzero(index.reshape(-1)).view(-1)
        result.append(index)
    return tensor, result


def _rows(tensor: Tensor, indices: Indices) -> _Rows:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    on_cpu = all(index.is_cpu for index in given.values())
    if not given or broadcast_shape(given.values()) is None:
        raise Unservable("the indices do not broadcast")
    if len(indices) > tensor.dim():
        raise Unservable("there are too many indices")
    dims = list(given)
    order = list(range(tensor.dim()))
    first = dims[0]
    if dims[-1] - first >= len(dims):  # Indexed axes that are not neighbours go to the front, as in NumPy.
        order, first = dims + [dim for dim in order if dim not in given], 0
    chosen = None
    for dim, index in given.items():
        size = tensor.shape[dim]
        if index.is_cpu and index.numel() and not -size <= int(index.min()) <= int(index.max()) < size:
            raise Unservable("an index is out of bounds")
        index = wrap_index(upload(index, tensor.device) if index.is_cpu and not on_cpu else index, size)
        chosen = index if chosen is None else chosen * constant(size, chosen) + index
    assert chosen is not None
    chosen = upload(chosen, tensor.device) if on_cpu and chosen.numel() else chosen
    moved = tensor if order == sorted(order) else tensor.permute(order)
    before, after = moved.shape[:first], moved.shape[first + len(dims) :]
    table = moved.reshape(math.prod(before), -1, math.prod(after))
    return _Rows(order, table, chosen.reshape(-1), (*before, *chosen.shape, *after))


@implements("index.Tensor")
def index(tensor: Tensor, indices: Indices) -> Tensor:
    rows = _rows(*_without_masks(tensor, indices))
    if not len(rows.chosen):
        return tensor.new_empty(rows.shape)
    return rows.table.index_select(1, rows.chosen).view(rows.shape)


def _source(values: Tensor, rows: _Rows) -> Tensor:
    """The values to put, as (before, chosen, after)."""
    if broadcast_sizes([values.shape, rows.shape]) != rows.shape:
        raise Unservable("the values do not broadcast to the selection")
    values = values if values.shape == rows.shape else values.expand(rows.shape)
    return values.reshape(with_size(rows.table.shape, 1, len(rows.chosen)))


def _masked_put(tensor: Tensor, indices: Indices, value: Tensor, accumulate: bool) -> Tensor | None:
    """`tensor[mask] = value` by `where`, if every selected position gets the same value. Otherwise None."""
    *skipped, mask = indices
    if mask is None or not _is_mask(mask) or any(each is not None for each in skipped):
        return None
    end = len(skipped) + mask.dim()
    rest = tensor.shape[end:]
    if mask.shape != tensor.shape[len(skipped) : end] or (value.numel() != 1 and value.shape != rest):
        return None
    mask = (upload(mask, tensor.device) if mask.is_cpu else mask).bool().reshape(-1, 1)
    table, value = tensor.reshape(-1, len(mask), math.prod(rest)), value.reshape(-1)
    return torch.where(mask, table + value if accumulate else value, table).view(tensor.shape)


@implements("_index_put_impl")
def index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool, unsafe: bool) -> Tensor:
    if values.dtype != tensor.dtype or not indices:
        raise Unservable("the values do not have the tensor's dtype")
    if values.is_cpu and not tensor.is_cpu:
        values = tensor.new_full((), item(values))
    masked = _masked_put(tensor, indices, values, accumulate)
    if masked is not None:
        return masked
    flat, places = _without_masks(tensor, indices)
    order, table, chosen, _ = rows = _rows(flat, places)
    source, chosen = _source(values, rows), chosen.view(1, -1, 1)
    if not chosen.numel():
        return tensor.clone()
    if not accumulate:
        table = scatter_3d(table, chosen, source)
    elif all(map(_is_mask, tensors_in(indices))):  # No index is repeated.
        table = scatter_3d(table, chosen, table.index_select(1, rows.chosen) + source)
    else:
        table = summed(upcast(source), chosen, table.shape[1]).add_(table)
    moved = table.view([flat.shape[dim] for dim in order])
    return moved.permute([order.index(dim) for dim in range(flat.dim())]).contiguous().view(tensor.shape)


def overwrites_rows(call: Call) -> bool:
    """Whether `tensor[indices] = values` has index tensors for neighbouring axes, and only replaces values."""
    tensor, indices, values, accumulate, _ = call.arguments.values()
    dims = [dim for dim, index in enumerate(indices) if index is not None and not _is_mask(index)]
    is_plain = len(dims) == len(tensors_in(indices)) > 0 and dims[-1] - dims[0] < len(dims)
    return (
        is_plain
        and fills_rows(call)
        and not accumulate
        and (values.dtype, values.device) == (tensor.dtype, tensor.device)
    )


@implements("_index_put_impl_", when=overwrites_rows)
def index_put_(
    tensor: Tensor, indices: Indices, values: Tensor, *settings: bool, write: Update = scatter_3d_
) -> Tensor:
    rows = _rows(tensor, indices)
    write(rows.table, rows.chosen.view(1, -1, 1), _source(values, rows))
    return tensor
