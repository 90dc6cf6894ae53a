"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.planning import axis, kernel, require, require_floats
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import (
    STORED,
    TYPES,
    Operand,
    Position,
    arrangement,
    compiled,
    converted,
    example,
    widened,
)
from autoshim.rewrites.basics import reduced_shape

Dims = int | Sequence[int] | None

_BUSY = 4096  # Work-items that keep one compute unit busy.


def neutral(combine: str, dtype: torch.dtype) -> str:
    if combine == "SPLIT_PROD":
        return "split(1)"
    if combine in ("SUM", "PROD"):
        return str(int(combine == "PROD"))
    if dtype == torch.bool:
        return str(int(combine == "MIN"))
    if dtype.is_floating_point:
        return "INFINITY" if combine == "MIN" else "-INFINITY"
    return f"{torch.iinfo(dtype).max}L" if combine == "MIN" else f"({torch.iinfo(dtype).min + 1}L - 1)"


def _running_dtype(combine: str, dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if combine == "SPLIT_PROD" else widened(dtype)


def lanes_and_parts(queue: Queue, tensor: Tensor, dims: Sequence[int]) -> tuple[int, int]:
    """How many lanes share a part of a row, and how many parts a row has."""
    length = math.prod(tensor.shape[dim] for dim in dims)
    lanes = arrangement(queue, tensor.shape, tensor.stride(), dims)[0]
    rows, turns = tensor.numel() // length, length // lanes
    wanted = _BUSY * queue.compute_units // (rows * lanes)
    return lanes, 1 if turns <= 64 else max(min(wanted, turns // 16, 1024), -(-turns // 1024))


def reducer(
    queue: Queue,
    term: str,
    operands: Mapping[str, Any],
    dims: Sequence[int],
    shape: Sequence[int] | None = None,
    *,
    combine: str = "SUM",
    dtype: torch.dtype = torch.float32,
    finish: str = "total",
    error: tuple[type[Exception], str] | None = None,
    **constants: float,
) -> Kernel:
    """Return a kernel that reduces the C expression `term` along `dims` of the first operand, to `shape` if given.

    A long row is split into parts for separate work-groups, and a second kernel combines the parts.
    """
    first, wide = next(iter(operands.values())), _running_dtype(combine, dtype)
    kept, (lanes, parts) = reduced_shape(first, dims, True), lanes_and_parts(queue, first, dims)
    body = f"""
        {STORED[wide]} total = {neutral(combine, wide)};
        EACH_OF_PART {{
            const {TYPES[wide]} next = {term};
            total = ({TYPES[wide]}){combine}(total, next);
        }}
        REDUCE({STORED[wide]}, total, ({TYPES[wide]}){combine});
        if (leads) {{ if (parts > 1) SET(y, total); else SET(y, {finish}); }}"""
    totals, whole = example((parts, *kept), wide if parts > 1 else dtype), (parts, *first.shape)
    everything: dict[str, Operand] = {**operands, "y": totals, "part": Position.on(0, whole)}
    along = [dim + 1 for dim in dims]
    launch = compiled(queue, body, whole, everything, {"parts": parts, **constants}, along, lanes, error, writes=["y"])
    shape = kept if shape is None else shape
    new = queue.allocator(totals if parts > 1 else example(shape, dtype))

    def run(*values: Any) -> Tensor:
        launch(*values, result := new())
        return result

    if parts == 1:
        return run
    options: dict[str, Any] = {"combine": combine, "dtype": dtype, "finish": finish, "error": error, **constants}
    rest = reducer(queue, "x", {"x": totals}, [0], shape, **options)
    return lambda *values: rest(run(*values))


def mean_of(
    queue: Queue, term: str, operands: Mapping[str, Tensor], dims: Sequence[int], shape: Any, dtype: Any = torch.float32
) -> Kernel:
    count = math.prod(next(iter(operands.values())).shape[dim] for dim in dims)
    return reducer(queue, term, operands, dims, shape, dtype=dtype, finish="total / divisor", divisor=float(count))


def reduced_axes(tensor: Tensor, dims: Dims, keepdim: bool) -> tuple[list[int], list[int]]:
    """The reduced axes, and the shape that is left."""
    listed = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    axes = sorted({axis(dim, tensor) for dim in listed})
    require(len(axes) == len(listed) > 0)
    return axes, reduced_shape(tensor, axes, keepdim)


def _of_the_tensor(run: Kernel) -> Kernel:
    return lambda tensor, *_: run(tensor)


def _accumulated(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    dtype = dtype or (tensor.dtype if tensor.is_floating_point() else torch.int64)
    require(dtype in TYPES)
    return dtype


def _steps(combine: str, tensor: Tensor, dtype: torch.dtype) -> tuple[str, str, str]:
    """For a sum or a product in `dtype`: how to combine terms, the term for `x`, and the result for `total`."""
    term = converted("x", tensor.dtype, dtype)
    if combine == "PROD" and dtype.is_floating_point:
        return "SPLIT_PROD", f"split({term})", "unsplit(total)"
    return combine, term, "total"


def _total(combine: str, queue: Queue, tensor: Tensor, dims: Dims, keepdim: bool, dtype: Any) -> Kernel:
    dtype = _accumulated(tensor, dtype)
    (combine, term, finish), axes = _steps(combine, tensor, dtype), reduced_axes(tensor, dims, keepdim)
    return _of_the_tensor(reducer(queue, term, {"x": tensor}, *axes, combine=combine, dtype=dtype, finish=finish))


kernel("sum.dim_IntList")(functools.partial(_total, "SUM"))
kernel("prod.dim_int")(functools.partial(_total, "PROD"))
kernel("sum")(lambda queue, tensor, dtype: _total("SUM", queue, tensor, None, False, dtype))


@kernel("mean.dim")
def mean(queue: Queue, tensor: Tensor, dims: Dims, keepdim: bool, dtype: Any) -> Kernel:
    dtype = dtype or tensor.dtype
    require(dtype.is_floating_point and dtype in TYPES)
    return _of_the_tensor(mean_of(queue, "x", {"x": tensor}, *reduced_axes(tensor, dims, keepdim), dtype))


def _extreme(combine: str, queue: Queue, tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Kernel:
    axes = reduced_axes(tensor, dims, keepdim)
    return _of_the_tensor(reducer(queue, "x", {"x": tensor}, *axes, combine=combine, dtype=tensor.dtype))


def _truth(combine: str, queue: Queue, tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Kernel:
    require(dims != [])  # For `any` and `all`, `dim=[]` reduces no axis rather than all of them.
    dtype, axes = torch.uint8 if tensor.dtype == torch.uint8 else torch.bool, reduced_axes(tensor, dims, keepdim)
    return _of_the_tensor(reducer(queue, "x != 0", {"x": tensor}, *axes, combine=combine, dtype=dtype))


def _extreme_and_place(combine: str, queue: Queue, tensor: Tensor, dim: int | None, keepdim: bool) -> Kernel:
    axes, shape = reduced_axes(tensor, dim, keepdim)
    extreme = _extreme(combine, queue, tensor, dim, keepdim)
    operands = {"x": tensor, "best": example(reduced_shape(tensor, axes, True), tensor.dtype)}
    first = reducer(queue, "x == best || x != x ? j : length", operands, axes, shape, combine="MIN", dtype=torch.int64)
    return lambda tensor, *_: (best := extreme(tensor), first(tensor, best))


def _place(combine: str, queue: Queue, tensor: Tensor, dim: int | None, keepdim: bool) -> Kernel:
    require(tensor.dtype != torch.bool)
    both = _extreme_and_place(combine, queue, tensor, dim, keepdim)
    return lambda tensor, *_: both(tensor)[1]


for _name, _logical in (("max", "any"), ("min", "all")):
    kernel(_name, f"a{_name}")(functools.partial(_extreme, _name.upper()))
    kernel(f"{_name}.dim")(functools.partial(_extreme_and_place, _name.upper()))
    kernel(f"arg{_name}")(functools.partial(_place, _name.upper()))
    kernel(_logical, f"{_logical}.dim", f"{_logical}.dims")(functools.partial(_truth, _name.upper()))


@kernel("linalg_vector_norm")
def vector_norm(queue: Queue, tensor: Tensor, order: float, dims: Dims, keepdim: bool, dtype: Any) -> Kernel:
    require_floats(tensor)
    require(dtype in (None, torch.float32, tensor.dtype) and order in (1, 2, math.inf))
    term, finish = ("x * x", "sqrt(total)") if order == 2 else ("fabs(x)", "total")
    combine, axes = "MAX" if order == math.inf else "SUM", reduced_axes(tensor, dims, keepdim)
    dtype = dtype or tensor.dtype
    return _of_the_tensor(reducer(queue, term, {"x": tensor}, *axes, combine=combine, dtype=dtype, finish=finish))


def _scan(combine: str, queue: Queue, tensor: Tensor, dim: int, dtype: Any) -> Kernel:
    """Plan a scan. Each lane totals one segment of the row, then scans it from the total of the earlier segments."""
    dtype, dim = _accumulated(tensor, dtype), axis(dim, tensor)
    require(dtype != torch.bool)
    combine, term, finish = _steps(combine, tensor, dtype)
    kind, start = TYPES[_running_dtype(combine, dtype)], neutral(combine, dtype)
    # The CPU sums in float64. Kahan summation is nearly as accurate, and is turned off once the sum is not finite.
    step = f"total = {combine}(total, {term});"
    if combine == "SUM" and dtype.is_floating_point:
        step = f"float more = {term} - lost, next = total + more; lost = isfinite(next) ? next - total - more : 0;"
        step += " total = next;"
    body = f"""
        const I stretch = (length + lanes - 1) / lanes, from = lane * stretch, to = MIN(from + stretch, length);
        local {kind} *totals = (local {kind} *)scratch + row * lanes;
        {kind} total = {start}, lost = 0;
        for (I j = from; j < to; j++) {{ {step} }}
        totals[lane] = total;
        barrier(CLK_LOCAL_MEM_FENCE);
        total = {start}, lost = 0;
        for (int before = 0; before < lane; before++) total = {combine}(total, totals[before]);
        for (I j = from; j < to; j++) {{ {step} SET(y, {finish}); }}"""
    result = example(tensor.shape, dtype)
    new, launch = queue.allocator(result), compiled(queue, body, tensor.shape, {"x": tensor, "y": result}, along=[dim])

    def run(tensor: Tensor, *_: Any) -> Tensor:
        launch(tensor, result := new())
        return result

    return run


kernel("cumsum")(functools.partial(_scan, "SUM"))
kernel("cumprod")(functools.partial(_scan, "PROD"))
