"""Constant, reflected and replicated padding. A negative width crops."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import clone, flatten_around, padded, upcast, with_size
from autoshim.rewrites.taps import Taps, along_last_axes, backward_along_last_axes, cpu_arange, table


def _sides(tensor: Tensor, widths: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded dim with its two widths, which PyTorch lists from the last dim backwards."""
    for pair in reversed(range(len(widths) // 2)):
        yield tensor.dim() - 1 - pair, widths[2 * pair], widths[2 * pair + 1]


@implements("constant_pad_nd")
def constant_pad_nd(tensor: Tensor, widths: list[int], value: float = 0) -> Tensor:
    result = tensor
    for dim, left, right in _sides(tensor, widths):
        if left or right:
            rows, shape = flatten_around(result, dim), with_size(result.shape, dim, result.shape[dim] + left + right)
            if (kept := rows.shape[1] + min(left, 0) + min(right, 0)) < 1:
                raise Unservable("nothing is left of the input")
            result = padded(rows.narrow(1, max(-left, 0), kept), 1, left, right, value).reshape(shape)
    return result if max(widths, default=0) > 0 else clone(result)


@table
def _reflected(size: int, left: int, right: int) -> Taps:
    if max(left, right) >= size or size + left + right < 1:
        raise Unservable("the padding does not fit the input")
    at = (cpu_arange(size + left + right) - left).abs()
    return Taps(size, (size - 1 - (size - 1 - at).abs())[:, None])


@table
def _replicated(size: int, left: int, right: int) -> Taps:
    return Taps(size, (cpu_arange(size + left + right) - left).clamp(0, size - 1)[:, None])


@implements("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(tensor: Tensor, widths: list[int]) -> Tensor:
    return along_last_axes(tensor, [_reflected(tensor.shape[dim], *sides) for dim, *sides in _sides(tensor, widths)])


@implements("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward")
def reflection_pad_backward(grad: Tensor, tensor: Tensor, widths: list[int]) -> Tensor:
    tables = [_reflected(tensor.shape[dim], *sides) for dim, *sides in _sides(tensor, widths)]
    return backward_along_last_axes(grad, tables)


@implements("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(tensor: Tensor, widths: list[int]) -> Tensor:
    return along_last_axes(tensor, [_replicated(tensor.shape[dim], *sides) for dim, *sides in _sides(tensor, widths)])


@implements("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_pad_backward(grad: Tensor, tensor: Tensor, widths: list[int]) -> Tensor:
    # Sum the borders directly. An edge element receives a whole border's gradient, which would make the transposed
    # table of taps too wide.
    for dim, left, right in _sides(tensor, widths):
        size, rows = tensor.shape[dim], flatten_around(upcast(grad), dim)
        if size == 1:
            pieces = [rows.sum(1, keepdim=True)]
        else:
            rows = constant_pad_nd(rows, [0, 0, max(-left, 0), max(-right, 0)]) if min(left, right) < 0 else rows
            first, last = max(left, 0) + 1, max(left, 0) + size - 1
            pieces = [rows[:, :first].sum(1, keepdim=True), rows[:, first:last], rows[:, last:].sum(1, keepdim=True)]
        grad = torch.cat([piece for piece in pieces if piece.shape[1]], 1).view(with_size(grad.shape, dim, size))
    return grad
