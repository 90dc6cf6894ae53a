"""A stable merge sort, in which each element works out its own new place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import cloner
from autoshim.backends.dlprim.kernels.planning import axis, kernel, require
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import Number, Operand, Position, compiled, example
from autoshim.rewrites.basics import with_size

# The length of the first runs, which are sorted by counting smaller elements. That is faster than more merges.
_RUN = 256

_COMMON = """
    #define BEFORE(p, q) (descending ? LESS(q, p) : LESS(p, q))
    #define OTHER(k) AT(x, ((k) - place) * (I)x_step)
    #define MOVE(origin) SET_AT(y, (to - place) * y_step, x); (&moved)[(to - place) * y_step] = origin;
"""
_COUNT = f"""{_COMMON}
    const I start = place - place % {_RUN}, stop = MIN(start + {_RUN}, size);
    I to = start;
    for (I k = start; k < stop; k++) to += k < place ? !BEFORE(x, OTHER(k)) : BEFORE(OTHER(k), x);
    MOVE(place)"""
_MERGE = f"""{_COMMON}
    const bool is_right = place / (I)width & 1;
    const I own = place - place % (I)width, other = is_right ? own - width : MIN(own + width, size);
    I low = other, high = MIN(other + width, size);
    while (low < high) {{
        const I k = low + (high - low) / 2;
        if (is_right ? !BEFORE(x, OTHER(k)) : BEFORE(OTHER(k), x)) low = k + 1; else high = k;
    }}
    const I to = place - (is_right ? width : 0) + low - other;
    MOVE(came)"""


def sorter(queue: Queue, tensor: Tensor, dim: int, descending: bool = False) -> Kernel:
    """Return a kernel that gives the sorted values and their original indices, both contiguous."""
    shape, size = tensor.shape, tensor.shape[dim]
    values, indices = example(shape, tensor.dtype), example(shape, torch.int64)
    operands: dict[str, Operand] = {"y": values, "moved": indices, "x": tensor, "place": Position.on(dim, shape)}
    constants = {"size": size, "descending": int(descending), "y_step": values.stride(dim)}
    count = compiled(queue, _COUNT, shape, operands, constants | {"x_step": tensor.stride(dim)})
    widths = [_RUN << level for level in range(((size - 1) // _RUN).bit_length())]
    if widths:
        operands |= {"x": values, "came": indices, "width": Number(torch.int64)}
        merge = compiled(queue, _MERGE, shape, operands, constants | {"x_step": values.stride(dim)})
    new_values, new_indices = queue.allocator(values), queue.allocator(indices)

    def run(tensor: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        count(*(done := (new_values(), new_indices())), tensor)
        spare = (new_values(), new_indices()) if widths else done
        for width in widths:
            merge(*spare, *done, width)
            done, spare = spare, done
        return done

    return run


@kernel("sort.stable")
def sort(queue: Queue, tensor: Tensor, stable: bool | None, dim: int, descending: bool) -> Kernel:
    return sorter(queue, tensor, axis(dim, tensor), descending)


@kernel("topk")
def topk(queue: Queue, tensor: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Kernel:
    dim = axis(dim, tensor)
    require(0 < k <= tensor.shape[dim] and tensor.dtype != torch.bool)
    sort, shape = sorter(queue, tensor, dim, largest), with_size(tensor.shape, dim, k)
    values, indices = (
        cloner(queue, example(shape, dtype), example(tensor.shape, dtype).narrow(dim, 0, k))
        for dtype in (tensor.dtype, torch.int64)
    )
    return lambda tensor, *_: (values((both := sort(tensor))[0]), indices(both[1]))
