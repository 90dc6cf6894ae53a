"""Copies, casts, and the ops that only rearrange elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim._torch.memory import storage_address
from autoshim.backends.dlprim.kernels.planning import axis, kernel, require, require_writable
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import TYPES, Launch, Number, Position, compiled, converted, example


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """A dense meta tensor whose axes are ordered in memory like the strides `order`."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (order[dim], shape[dim] > 1, -dim)):
        strides[dim], step = step, step * shape[dim]
    return example(shape, dtype, strides)


def preserving(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A meta tensor with the layout that `empty_like` would give."""
    if tensor.is_contiguous():
        return example(tensor.shape, dtype or tensor.dtype)
    if 0 in tensor.stride():  # PyTorch has its own way to place an expanded axis.
        small = torch.empty(1 + sum(_ranks(tensor)), device="cpu").as_strided(_small(tensor), _ranks(tensor))
        return dense(tensor.shape, dtype or tensor.dtype, torch.empty_like(small).stride())
    return dense(tensor.shape, dtype or tensor.dtype, tensor.stride())


def miniature(tensor: Tensor) -> Tensor:
    """Ones on the CPU, at most two along each axis, with the tensor's dtype and the order of its strides."""
    strides = _ranks(tensor)
    return torch.ones(1 + sum(strides), dtype=tensor.dtype, device="cpu").as_strided(_small(tensor), strides)


def _small(tensor: Tensor) -> list[int]:
    return [min(size, 2) for size in tensor.shape]


def _ranks(tensor: Tensor) -> list[int]:
    """Small strides in the same order as the tensor's. Axes of size 1 count, as they affect a result's layout."""
    steps = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and stride]
    steps += set(tensor.stride()) - {0, *steps}
    require(len(steps) <= 12)
    return [stride and 1 << sum(other < stride for other in steps) for stride in tensor.stride()]


def copier(queue: Queue, destination: Tensor, source: Tensor, start: int = 0) -> Launch:
    as_bits, operands = source.dtype == destination.dtype, {"y": destination, "x": source}
    body = f"SET_AT(y, start, {'x' if as_bits else converted('x', source.dtype, destination.dtype)});"
    return compiled(queue, body, destination.shape, operands, {"start": start}, as_bits=as_bits, writes=["y"])


def cloner(queue: Queue, result: Tensor, source: Tensor) -> Kernel:
    new, copy = queue.allocator(result), copier(queue, result, source)

    def run(tensor: Tensor, *_: Any) -> Tensor:
        copy(result := new(), tensor)
        return result

    return run


def writer(queue: Queue, examples: Sequence[Any], make: Callable[..., Launch]) -> Launch:
    """Return `make(*examples)`, a launch that writes its first operand, made safe for aliased operands.

    Work-items run in any order, so an operand that is another view of the destination's memory is copied first. A
    replay skips that test, since `Replay.suits` refuses a written input that shares its memory.
    """
    require_writable(examples[0])
    launch = make(*examples)
    read = [at for at, each in enumerate(examples) if at and isinstance(each, Tensor) and not each.is_cpu]

    @functools.cache
    def with_copies(shared: tuple[int, ...]) -> tuple[Launch, dict[int, Kernel]]:
        copies = {at: example(examples[at].shape, examples[at].dtype) for at in shared}
        cloners = {at: cloner(queue, copy, examples[at]) for at, copy in copies.items()}
        return make(*(copies.get(at, each) for at, each in enumerate(examples))), cloners

    def write(*values: Any) -> None:
        storage = storage_address(values[0])
        for at in read:
            if storage_address(values[at]) == storage:
                safely, cloners = with_copies(tuple(at for at in read if storage_address(values[at]) == storage))
                return safely(*(cloners[at](each) if at in cloners else each for at, each in enumerate(values)))
        return launch(*values)

    return write if read else launch


def _resolving(run: Kernel, at: int) -> Kernel:
    """Wrap a copy so that it applies the source's negative bit, which the plan's key does not include."""

    def resolved(*values: Any) -> Tensor:
        result = run(*values)
        is_negated = values[at].is_neg() != result.is_neg()
        return result.neg_() if is_negated else result

    return resolved


@kernel("copy_")
def copy_(queue: Queue, destination: Tensor, source: Tensor, non_blocking: bool) -> Kernel:
    require(isinstance(source, Tensor))
    write = writer(queue, (destination, source), functools.partial(copier, queue))

    def run(destination: Tensor, source: Tensor, _: bool) -> Tensor:
        write(destination, source)
        return destination

    return _resolving(run, 1)


@kernel("clone")
def clone(queue: Queue, tensor: Tensor, memory_format: Any, dtype: torch.dtype | None = None) -> Kernel:
    if memory_format in (None, torch.preserve_format):
        result = preserving(tensor, dtype)
    else:
        ranks = {torch.contiguous_format: tensor.dim(), torch.channels_last: 4, torch.channels_last_3d: 5}
        require(ranks.get(memory_format) == tensor.dim())
        result = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta", memory_format=memory_format)
    return _resolving(cloner(queue, result, tensor), 0)


@kernel("_to_copy")
def to_copy(
    queue: Queue, tensor: Tensor, dtype: Any, layout: Any, device: Any, pin: Any, non_blocking: bool, memory_format: Any
) -> Kernel:
    """`_to_copy` within one device. `plan` has already checked that the tensor is on `device`."""
    require((dtype is None or dtype in TYPES) and layout in (None, torch.strided) and not pin)
    return clone(queue, tensor, memory_format, dtype)


@kernel("cat")
def cat(queue: Queue, tensors: list[Tensor], dim: int) -> Kernel:
    parts = {at: tensor for at, tensor in enumerate(tensors) if tensor.shape != (0,)}  # `cat` skips those.
    require(parts and len(tensors) <= 32)  # A longer list is planned anew at each call.
    first = next(iter(parts.values()))
    dim = axis(dim, first)
    for part in parts.values():
        require(part.dim() == first.dim())
        require(part.shape[:dim] == first.shape[:dim] and part.shape[dim + 1 :] == first.shape[dim + 1 :])
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts.values()), *first.shape[dim + 1 :])
    require(math.prod(shape))
    result = example(shape, functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors]))
    if len(tensors) == 2 and all(each.numel() and each.dtype == result.dtype for each in tensors):
        return _joiner(queue, result, tensors, dim)
    new, copies, start = queue.allocator(result), [], 0
    for at, part in parts.items():
        if size := part.shape[dim]:
            copies.append((at, copier(queue, result.narrow(dim, 0, size), part, start * result.stride(dim))))
            start += size

    def run(tensors: list[Tensor], _: int) -> Tensor:
        result = new()
        for at, copy in copies:
            copy(result, tensors[at])
        return result

    return run


def _joiner(queue: Queue, result: Tensor, pair: list[Tensor], dim: int) -> Kernel:
    """`cat` of two tensors in one launch.

    Each input is given the result's shape, and is read only within its own part.
    """
    first, second = (example(result.shape, result.dtype, each.stride()) for each in pair)
    operands = {"p": first, "q": second, "place": Position.on(dim, result.shape)}
    constants = {"border": pair[0].shape[dim], "shift": pair[0].shape[dim] * second.stride(dim)}
    join = mapping(queue, "y = place < border ? p : (&q)[-shift];", result, operands, constants=constants, as_bits=True)
    return lambda tensors, _: join(*tensors)


def mapping(queue: Queue, body: str, result: Tensor, operands: dict[str, Any], **options: Any) -> Kernel:
    """Return a function that takes the operands' values, runs `body` to fill a new tensor `y`, and returns `y`."""
    launch = compiled(queue, body, result.shape, {"y": result, **operands}, writes=["y"], **options)
    new = queue.allocator(result)

    def run(*values: Any) -> Tensor:
        launch(result := new(), *values)
        return result

    return run


@kernel("flip")
def flip(queue: Queue, tensor: Tensor, dims: list[int]) -> Kernel:
    flipped = {axis(dim, tensor) for dim in dims}
    require(len(flipped) == len(dims))
    steps = [stride * (dim in flipped) for dim, stride in enumerate(tensor.stride())]
    last = sum(step * (size - 1) for step, size in zip(steps, tensor.shape, strict=True))
    operands = {"x": tensor, "gone": Position(steps)}
    return mapping(queue, "SET(y, AT(x, last - 2 * gone));", preserving(tensor), operands, constants={"last": last})


def _triangle(comparison: str, queue: Queue, tensor: Tensor, diagonal: int) -> Kernel:
    require(tensor.dim() >= 2)
    body, result = f"SET(y, above {comparison} k ? x : 0);", example(tensor.shape, tensor.dtype)
    return mapping(queue, body, result, {"x": tensor, "k": Number(torch.int64), "above": Position([-1, 1])})


kernel("tril")(functools.partial(_triangle, "<="))
kernel("triu")(functools.partial(_triangle, ">="))
