"""Gathering and scattering. Where indices repeat, the result is the CPU's, and the same at every run.

An index that is out of range touches no memory, and is reported at the next copy to the host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.copies import cloner, mapping, preserving, writer
from autoshim.backends.dlprim.kernels.ordering import sorter
from autoshim.backends.dlprim.kernels.planning import Planner, axis, kernel, require, require_floats
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import TYPES, Launch, Number, Position, compiled, example
from autoshim.errors import DeviceIndexError
from autoshim.ops.call import broadcast_shape, tensors_in
from autoshim.rewrites.basics import with_size

OUT_OF_RANGE = DeviceIndexError, "index out of range in an embedding, a loss, or another op that gathers or scatters"


class Selection(NamedTuple):
    """The elements that index tensors select from a tensor (the table), arranged in the selection's shape."""

    table: Tensor  #: The table viewed in the selection's shape, with a stride of 0 along the axes in `picked`.
    picked: Sequence[int]  #: The axes of the selection that come from the indices and not from the table.
    indices: Sequence[Tensor]  #: The index tensors, which broadcast to the selection's shape.
    axes: Sequence[tuple[int, int]]  #: For each index, the size and the stride of the table's axis.
    wraps: bool = False  #: Whether a negative index counts from the end.

    def compiled(self, queue: Queue, then: str, shape: Sequence[int], operands: dict[str, Any]) -> Launch:
        """Compile a launch that takes the operands and then the indices.

        The code `then` can use `offset`, the selected element's offset in the table, and `chosen`, its flat index over
        the indexed axes.
        """
        body = "long offset = 0, chosen = 0, k;"
        constants: dict[str, float] = {}
        for n, (size, stride) in enumerate(self.axes):
            body += f"k = index{n} < 0 && {int(self.wraps)} ? index{n} + size{n} : index{n};"
            body += f"if (k < 0 || k >= size{n}) {{ FAIL; return; }} offset += k * step{n};"
            body += f"chosen = chosen * size{n} + k;"
            constants |= {f"size{n}": size, f"step{n}": stride}
        operands = operands | {f"index{n}": index for n, index in enumerate(self.indices)}
        as_bits = not any(isinstance(each, Number) for each in operands.values())
        writes = ["y"] if "y" in operands else ["table", "winner"]
        return compiled(
            queue, body + then, shape, operands, constants, error=OUT_OF_RANGE, as_bits=as_bits, writes=writes
        )


def _require_indices(*indices: Tensor) -> None:
    require(all(index.dtype in (torch.int64, torch.int32) and not index.is_cpu for index in indices))


def _along(tensor: Tensor, dim: int, index: Tensor, shape: Sequence[int], wraps: bool = False) -> Selection:
    table = example(shape, tensor.dtype, with_size(tensor.stride(), dim, 0))
    return Selection(table, [dim], [index], [(tensor.shape[dim], tensor.stride(dim))], wraps)


def _elements(tensor: Tensor, dim: int, index: Tensor) -> Selection:
    """What `gather` reads."""
    dim = axis(dim, tensor)
    require(index.dtype == torch.int64 and index.dim() == tensor.dim())
    require(all(index.shape[other] <= tensor.shape[other] for other in range(tensor.dim()) if other != dim))
    return _along(tensor, dim, index, index.shape)


def _slices(tensor: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Selection:
    """What `index_select` reads."""
    dim = axis(dim, tensor)
    _require_indices(index)
    require(index.dim() <= 1)
    shape = with_size(tensor.shape, dim, index.numel())
    return _along(tensor, dim, index.view(-1, *[1] * (tensor.dim() - dim - 1)), shape, wraps)


def _subscript(tensor: Tensor, indices: Sequence[Tensor | None]) -> Selection:
    """`tensor[indices]`. Indexed axes that are not neighbours go to the front, as in NumPy."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    _require_indices(*given.values())
    common, dims = broadcast_shape(given.values()), list(given)
    require(given and len(indices) <= tensor.dim() and common is not None)
    assert common is not None
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    rest = [(tensor.shape[dim], tensor.stride(dim)) for dim in range(tensor.dim()) if dim not in given]
    laid = [*rest[:at], *((size, 0) for size in common), *rest[at:]]
    table = example([size for size, _ in laid], tensor.dtype, [stride for _, stride in laid])
    spread = [index[(..., *[None] * (len(rest) - at))] for index in given.values()]
    axes = [(tensor.shape[dim], tensor.stride(dim)) for dim in dims]
    return Selection(table, range(at, at + len(common)), spread, axes, wraps=True)


def _reader(queue: Queue, selection: Selection) -> Kernel:
    """Return a kernel `(table, *indices)` that gathers the selection into a new tensor."""
    table = selection.table
    result = example(table.shape, table.dtype)
    new = queue.allocator(result)
    launch = selection.compiled(queue, "y = (&table)[offset];", table.shape, {"y": result, "table": table})

    def run(*values: Tensor) -> Tensor:
        launch(result := new(), *values)
        return result

    return run


@kernel("gather")
def gather(queue: Queue, tensor: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Kernel:
    read = _reader(queue, _elements(tensor, dim, index))
    return lambda tensor, dim, index, sparse_grad: read(tensor, index)


@kernel("index_select")
def index_select(queue: Queue, tensor: Tensor, dim: int, index: Tensor) -> Kernel:
    read = _reader(queue, _slices(tensor, dim, index))
    return lambda tensor, dim, index: read(tensor, index)


@kernel("index.Tensor")
def index(queue: Queue, tensor: Tensor, indices: list[Tensor | None]) -> Kernel:
    read = _reader(queue, _subscript(tensor, indices))
    return lambda tensor, indices: read(tensor, *tensors_in(indices))


def _overwriter(queue: Queue, selection: Selection, source: Any) -> Launch:
    """Return a launch `(table, source, *indices)` that writes `source` to the selection.

    The last write to an element must win, so a first pass finds each element's last writer by `atomic_max`.
    """
    table, picked, indices = selection[:3]
    shape = table.shape
    if not isinstance(source, Tensor) or source.is_cpu:
        _require_fit(source, table.dtype)
        source = Number(table.dtype)
    else:
        require(source.dtype == table.dtype)
    operands, turns = {"table": table, "x": source}, math.prod(shape[dim] for dim in picked)
    if turns == 1 or isinstance(source, Number) or source.numel() == 1:
        return selection.compiled(queue, "SET_AT(table, offset, x);", shape, operands)

    laid = [index.expand(shape) for index in indices]
    varies = [dim in picked or any(index.stride(dim) for index in laid) for dim in range(len(shape))]
    narrow = [size if is_kept else 1 for size, is_kept in zip(shape, varies, strict=True)]
    choices = math.prod(size for size, _ in selection.axes)
    winners = example([*(1 if dim in picked else size for dim, size in enumerate(narrow)), choices], torch.int32)
    order = example([size if dim in picked else 1 for dim, size in enumerate(shape)], torch.int32).expand(shape)
    require(turns < 2**31)
    contest = {"winner": winners[..., 0], "turn": Position(order.stride())}
    entrants = selection._replace(indices=[index.as_strided(narrow, index.stride()) for index in laid])
    clear = entrants.compiled(queue, "(&winner)[chosen] = 0;", narrow, contest)
    enter = entrants.compiled(queue, "atomic_max(&winner + chosen, (int)turn);", narrow, contest)
    write = selection.compiled(queue, "if ((&winner)[chosen] == turn) (&table)[offset] = x;", shape, operands | contest)
    new = queue.allocator(winners)

    def launch(table: Tensor, source: Tensor, *indices: Tensor) -> None:
        clear(winners := new(), *indices)
        enter(winners, *indices)
        write(table, source, winners, *indices)

    return launch


def _require_fit(value: Any, dtype: torch.dtype) -> None:
    if not isinstance(value, Tensor) and dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        is_special = dtype.is_floating_point and isinstance(value, float) and not math.isfinite(value)
        require(not isinstance(value, complex) and (is_special or limits.min <= value <= limits.max))


def _adder(queue: Queue, tensor: Tensor, dim: int, index: Tensor, source: Tensor, value: str) -> Launch:
    """Return a launch `(tensor, source, index, alpha)` that accumulates. The index broadcasts to the source.

    The index is sorted. Each element of the tensor is then set to the C expression `value`, in which `total` is the sum
    of the source values that point to that element.
    """
    require(source.dtype == tensor.dtype != torch.bool)
    size, count, kind = tensor.shape[dim], source.shape[dim], TYPES[tensor.dtype]
    index = index.expand(source.shape)
    narrow = [length if other == dim or index.stride(other) else 1 for other, length in enumerate(source.shape)]
    sort = sorter(queue, index.as_strided(narrow, index.stride()), dim)
    keys, order = (example(narrow, dtype) for dtype in (index.dtype, torch.int64))
    starts, constants = example(with_size(narrow, dim, size + 1), torch.int64), {"step_": keys.stride(dim)}
    body = """
        I low = 0, high = entries;
        while (low < high) {
            const I k = low + (high - low) / 2;
            if ((&key)[k * step_] < place) low = k + 1; else high = k;
        }
        if ((place == 0 && low > 0) || (place == size && low < entries)) FAIL;
        y = low;"""
    operands: dict[str, Any] = {"key": keys.narrow(dim, 0, 1), "place": Position.on(dim, narrow)}
    settings = constants | {"entries": count, "size": size}
    find = mapping(queue, body, starts, operands, constants=settings, error=OUT_OF_RANGE)

    shape = with_size(source.shape, dim, size)
    body = f"""
        {kind} total = 0;
        for (I k = start + lane; length && k < (&start)[next]; k += lanes) total += AT(x, (&order)[k * step_] * x_step);
        REDUCE({kind}, total, SUM);
        if (leads) SET(y, {value});"""
    tensors = {
        "y": tensor.as_strided(shape, tensor.stride()),
        "x": source.narrow(dim, 0, 1),
        "start": starts.narrow(dim, 0, size),
        "order": order.narrow(dim, 0, 1),
    }
    operands = {name: each.unsqueeze(-1) for name, each in tensors.items()}
    operands |= {"alpha": Number(tensor.dtype), "place": Position.on(dim, (*shape, 1))}
    constants |= {"next": starts.stride(dim), "x_step": source.stride(dim)}
    lanes = queue.lanes(count // size // 8)
    add = compiled(queue, body, (*shape, 1), operands, constants, [len(shape)], lanes)

    def launch(tensor: Tensor, source: Tensor, index: Tensor, alpha: Any = 1) -> None:
        keys, order = sort(index)
        add(tensor, source, find(keys), order, alpha)

    return launch


def _update(in_place: str, functional: str) -> Any:
    """Register a planner for an in-place overload, and for the one that works on a copy."""

    def on_a_copy(planner: Planner, queue: Queue, tensor: Tensor, *rest: Any) -> Kernel:
        result = preserving(tensor)
        clone, update = cloner(queue, result, tensor), planner(queue, result, *rest)
        return lambda tensor, *rest: update(clone(tensor), *rest)

    def register(planner: Planner) -> Planner:
        kernel(*functional.split())(functools.partial(on_a_copy, planner))
        return kernel(*in_place.split())(planner)

    return register


def _along_a_dim(queue: Queue, make: Any, tensor: Tensor, index: Tensor, source: Any, *rest: Any) -> Kernel:
    """Plan an in-place op whose arguments are a tensor, a dim, an index and a source."""
    write = writer(queue, (tensor, source, index, *rest), make)

    def run(tensor: Tensor, dim: int, index: Tensor, source: Any, *rest: Any) -> Tensor:
        write(tensor, source, index, *rest)
        return tensor

    return run


def _covered(source: Any, index: Tensor) -> Any:
    """The part of a scatter's source that its index covers."""
    if not isinstance(source, Tensor):
        return source
    require(source.dim() == index.dim() and all(map(int.__le__, index.shape, source.shape)))
    return source.as_strided(index.shape, source.stride())


@_update("scatter_.src scatter_.value", "scatter.src scatter.value")
def scatter_(queue: Queue, tensor: Tensor, dim: int, index: Tensor, source: Any) -> Kernel:
    def make(tensor: Tensor, source: Any, index: Tensor) -> Launch:
        return _overwriter(queue, _elements(tensor, dim, index), _covered(source, index))

    return _along_a_dim(queue, make, tensor, index, source)


@_update("scatter_add_", "scatter_add")
def scatter_add_(queue: Queue, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Kernel:
    def make(tensor: Tensor, source: Tensor, index: Tensor) -> Launch:
        (along,) = _elements(tensor, dim, index).picked
        return _adder(queue, tensor, along, index, _covered(source, index), "y + alpha * total")

    return _along_a_dim(queue, make, tensor, index, source)


@_update("index_copy_", "index_copy")
def index_copy_(queue: Queue, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Kernel:
    def make(tensor: Tensor, source: Tensor, index: Tensor) -> Launch:
        selection = _slices(tensor, dim, index)
        require(source.shape == selection.table.shape and index.dtype == torch.int64)
        return _overwriter(queue, selection, source)

    return _along_a_dim(queue, make, tensor, index, source)


@_update("index_fill_.int_Scalar", "index_fill.int_Scalar")
def index_fill_(queue: Queue, tensor: Tensor, dim: int, index: Tensor, value: Any) -> Kernel:
    def make(tensor: Tensor, value: Any, index: Tensor) -> Launch:
        require(index.dtype == torch.int64)
        return _overwriter(queue, _slices(tensor, dim, index, wraps=True), value)

    return _along_a_dim(queue, make, tensor, index, value)


@_update("index_add_", "index_add")
def index_add_(queue: Queue, tensor: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Kernel:
    def make(tensor: Tensor, source: Tensor, index: Tensor, alpha: Any) -> Launch:
        table, (along,), (laid,), *_ = _slices(tensor, dim, index)
        require(source.shape == table.shape and (tensor.is_floating_point() or isinstance(alpha, int)))
        _require_fit(alpha, tensor.dtype)
        return _adder(queue, tensor, along, laid, source, "y + alpha * total")

    return _along_a_dim(queue, make, tensor, index, source, alpha)


@_update("_index_put_impl_", "_index_put_impl")
def index_put_(queue: Queue, tensor: Tensor, indices: Any, values: Tensor, accumulate: bool, unsafe: bool) -> Kernel:
    require(not accumulate and values.dtype == tensor.dtype)

    def make(tensor: Tensor, values: Tensor, *given: Tensor) -> Launch:
        turns = iter(given)
        return _overwriter(queue, _subscript(tensor, [None if i is None else next(turns) for i in indices]), values)

    write = writer(queue, (tensor, values, *tensors_in(indices)), make)

    def run(tensor: Tensor, indices: Any, values: Tensor, *_: bool) -> Tensor:
        write(tensor, values, *tensors_in(indices))
        return tensor

    return run


@kernel("embedding_dense_backward")
def embedding_backward(queue: Queue, grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Kernel:
    require_floats(grad)
    _require_indices(ids)
    require(grad.shape[:-1] == ids.shape and grad.dim() and rows > 0)
    flat = [example(each.shape, each.dtype) for each in (grad, ids)]
    copies = [each.is_contiguous() or cloner(queue, copy, each) for each, copy in zip((grad, ids), flat, strict=True)]
    result = example((rows, grad.shape[-1]), grad.dtype)
    value = f"place == {padding} ? 0 : total" + " / MAX((&start)[next] - start, 1)" * by_frequency
    add = _adder(queue, result, 0, flat[1].view(-1, 1), flat[0].view(-1, grad.shape[-1]), value)
    new = queue.allocator(result)

    def run(*values: Any) -> Tensor:
        add(
            result := new(), *(each if copy is True else copy(each) for copy, each in zip(copies, values, strict=False))
        )
        return result

    return run
