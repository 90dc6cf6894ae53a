"""One kernel for a chain of pointwise ops, reductions along one set of axes, and `cat`.

Each step is rounded to its dtype as in an eager call, so only the order of a sum can differ. A value that is needed
both before and after a reduction is computed twice, and is not stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels import pointwise
from autoshim.backends.dlprim.kernels.copies import preserving
from autoshim.backends.dlprim.kernels.planning import axis, require
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.reductions import neutral, reduced_axes
from autoshim.backends.dlprim.kernels.template import (
    TYPES,
    Operand,
    Position,
    compiled,
    converted,
    example,
    rounded,
    widened,
)
from autoshim.ops import Op
from autoshim.ops.call import broadcast_shape
from autoshim.rewrites.basics import reduced_shape, with_size

_REDUCTIONS = {"aten::sum.dim_IntList": "SUM", "aten::mean.dim": "SUM", "aten::amax": "MAX", "aten::amin": "MIN"}
_LONGEST = 2**14  # One work-group takes a whole row, so a few longer ones would leave the device idle.


@dataclass(eq=False)
class Value:
    """A tensor of the chain. Axes are counted from the end, as they are in broadcasting."""

    like: Tensor  #: A meta tensor with its shape, strides and dtype.
    kind: str  #: "input", "number", "pointwise", "cast", "reduction" or "cat".
    arguments: Sequence[Any] = ()
    #: An input's position, a number's value, a pointwise formula, a reduction's op name, or a `cat`'s axis.
    detail: Any = None
    dims: tuple[int, ...] = ()  #: The reduced axes.


def plan(queue: Queue, function: Kernel, args: Sequence[Any], allows: Callable[[Op], bool]) -> Kernel:
    """Fuse a function that returns a tuple of tensors into one launch, valid for arguments with the same key."""
    outputs = _traced(queue, function, args, allows)
    computed = [value for value in dict.fromkeys(outputs) if value.kind != "input"]
    reductions = [value for value in _in_order(computed) if value.kind == "reduction"]
    sources = [value.arguments[0].like for value in reductions]
    shape = broadcast_shape([value.like for value in computed] + sources)
    require(computed and shape is not None and len({value.dims for value in reductions}) <= 1)
    assert shape is not None
    dims = reductions[0].dims if reductions else ()
    length = math.prod(shape[dim] for dim in dims)
    require(all(source.shape[dim] == shape[dim] for source in sources for dim in dims))
    require(length <= _LONGEST or math.prod(shape) // length >= queue.compute_units)

    writer = _Writer(shape)
    body = "".join(map(writer.reduction, reductions))
    lines: list[str] = []
    known: dict[Value, str] = {}
    for at, value in enumerate(computed):
        name = writer.element(value, None, lines, known)
        is_per_row = all(dim < -value.like.dim() or value.like.shape[dim] == 1 for dim in dims)
        lines.append(f"{'if (j == 0) ' * is_per_row}SET(y{at}, {name});")
    body += f"{'EACH' * bool(dims)} {{ {' '.join(lines)} }}"

    results = {f"y{at}": value.like for at, value in enumerate(computed)}
    largest = max(results, key=lambda name: results[name].numel())
    # The first operand's strides decide how work-items are laid out.
    first = {"layout": Position(sources[0].expand(shape).stride() if dims else results[largest].expand(shape).stride())}
    operands = first | results | writer.operands
    along = [dim + len(shape) for dim in dims]
    launch = compiled(queue, body, shape, operands, writer.constants, along, writes=results)
    allocators, read = [queue.allocator(like) for like in results.values()], writer.positions
    places = [len(computed) + each.detail if each.kind == "input" else computed.index(each) for each in outputs]

    def run(*args: Any) -> tuple[Tensor, ...]:
        made = [new() for new in allocators]
        launch(*made, *[args[at] for at in read])
        made += args
        return tuple([made[at] for at in places])

    return run


def _traced(queue: Queue, function: Kernel, args: Sequence[Any], allows: Callable[[Op], bool]) -> list[Value]:
    """Trace the function, allocating each op's result without computing it. Returns the `Value` of each output."""
    values: dict[int, tuple[Tensor, Value]] = {}  # By `id`. Holding each tensor keeps its `id` taken.
    for at, each in enumerate(args):
        if isinstance(each, Tensor):
            require(not each.is_cpu and each.dtype in TYPES and each.numel())
            values[id(each)] = each, Value(example(each.shape, each.dtype, each.stride()), "input", detail=at)

    def value_of(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            require(id(argument) in values)
            return values[id(argument)][1]
        return [*map(value_of, argument)] if isinstance(argument, list) else argument

    def serve(overload: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        op = ops.get(subclass.name_of(overload))
        require(op.functional is op and allows(op))
        value = op.with_defaults(lambda *given: _value(op, [*map(value_of, given)]), by_position=True)(*args, **kwargs)
        require(value.like.dtype in TYPES)
        result = queue.allocator(value.like)()
        values[id(result)] = result, value
        return result

    with subclass.Interceptor(serve).active():
        results = function(*args)
    return [value_of(each) for each in results]


def _value(op: Op, arguments: list[Any]) -> Value:
    first = arguments[0]
    if op.name == "aten::scalar_tensor":  # `where` makes one from a number.
        return Value(example((), arguments[1] or torch.get_default_dtype()), "number", detail=first)
    if op.name == "aten::_to_copy":
        require(arguments[6] in (None, torch.preserve_format))
        return Value(preserving(first.like, arguments[1]), "cast", [first])
    if op.name == "aten::cat":
        like, dim = first[0].like, axis(arguments[1], first[0].like)
        for part in (each.like for each in first):
            require(part.dtype == like.dtype and part.dim() == like.dim())
            require(with_size(part.shape, dim, 1) == with_size(like.shape, dim, 1))
        shape = with_size(like.shape, dim, sum(each.like.shape[dim] for each in first))
        return Value(example(shape, like.dtype), "cat", first, dim - like.dim())
    if op.name in _REDUCTIONS:
        like, (dims, _) = first.like, reduced_axes(first.like, arguments[1], True)
        require(like.is_floating_point() and arguments[2] and arguments[3:] in ([], [None], [like.dtype]))
        result = example(reduced_shape(like, dims, True), like.dtype)
        return Value(result, "reduction", [first], op.name, tuple(dim - like.dim() for dim in dims))
    require(op.family in pointwise.FAMILIES and op.is_pointwise)
    formula, shape = pointwise.formula_of(op, [each.like if isinstance(each, Value) else each for each in arguments])
    require("FAIL" not in formula.expression)
    return Value(formula.result(shape), "pointwise", arguments, formula)


def _in_order(values: Sequence[Any], seen: dict[Value, None] | None = None) -> dict[Value, None]:
    """The values, and all that they are computed from, each after its arguments."""
    seen = {} if seen is None else seen
    for value in values:
        if isinstance(value, Value) and value not in seen:
            _in_order(value.arguments, seen)[value] = None
    return seen


@dataclass
class _Writer:
    """Writes the body, and collects its operands."""

    shape: Sequence[int]
    operands: dict[str, Operand] = field(default_factory=dict)
    positions: list[int] = field(default_factory=list)  #: The argument that each tensor operand reads.
    constants: dict[str, float] = field(default_factory=dict)
    _totals: dict[Value, str] = field(default_factory=dict)
    _inputs: dict[tuple[Value, Any], str] = field(default_factory=dict)
    _count: int = 0

    def reduction(self, value: Value) -> str:
        total, combine = f"total{len(self._totals)}", _REDUCTIONS[value.detail]
        lines: list[str] = []
        term = self.element(value.arguments[0], None, lines, {})
        self._totals[value] = total
        finished = rounded(total + " / places" * (value.detail == "aten::mean.dim"), value.like.dtype)
        return f"""
            float {total} = {neutral(combine, torch.float32)};
            EACH {{ {" ".join(lines)} {total} = {combine}({total}, {term}); }}
            REDUCE(float, {total}, {combine});
            {total} = {finished};"""

    def element(self, value: Value, part: tuple[int, int] | None, lines: list[str], known: dict[Value, str]) -> str:
        """Append the C lines that compute a value's element, and return the variable's name.

        Inside a `cat`, `part` is the axis and the offset of the current input.
        """
        if value in known:
            return known[value]
        require(part is None or value.kind not in ("reduction", "cat"))
        if value.kind == "reduction":
            return self._totals[value]
        dtype, name, self._count = value.like.dtype, f"v{self._count}", self._count + 1
        if value.kind == "input":
            line = f"{name} = {self._input(value, part)};"
        elif value.kind == "number":
            line = f"{name} = {converted(*self._number(value.detail, dtype), dtype)};"
        elif value.kind == "cast":
            source = value.arguments[0]
            line = f"{name} = {converted(self.element(source, part, lines, known), source.like.dtype, dtype)};"
        elif value.kind == "cat":
            line = self._joined(value, name)
        else:
            loaded = {}
            for letter, (at, wanted) in value.detail.arguments().items():
                argument = value.arguments[at]
                if isinstance(argument, Value):
                    loaded[letter] = self.element(argument, part, lines, known), argument.like.dtype
                else:
                    loaded[letter] = self._number(argument, wanted)
            line = value.detail.statements(loaded, name)
        lines.append(f"{TYPES[dtype]} {name}; {line}")
        known[value] = name
        return name

    def _number(self, number: Any, dtype: torch.dtype) -> tuple[str, torch.dtype]:
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        return self._constant(kind(number)), widened(dtype)

    def _constant(self, number: float) -> str:
        self.constants[name := f"number{len(self.constants)}"] = number
        return name

    def _input(self, value: Value, part: tuple[int, int] | None) -> str:
        """The C expression that reads an input. Inside a `cat`, it gets the full shape and is read at an offset."""
        if (value, part) not in self._inputs:
            name, like = f"x{len(self.positions)}", value.like
            text = name
            if part is not None and -part[0] <= like.dim() and like.shape[dim := part[0]] > 1:
                like = example(with_size(like.shape, dim + like.dim(), self.shape[dim]), like.dtype, like.stride())
                text = f"AT({name}, -(I){self._constant(part[1] * like.stride(dim))})"
            self.operands[name], self._inputs[value, part] = like, text
            self.positions.append(value.detail)
        return self._inputs[value, part]

    def _joined(self, value: Value, name: str) -> str:
        dim, start, branches = value.detail, 0, []
        self.operands[place := f"place{-dim}"] = Position.on(dim, self.shape)
        for part in value.arguments:
            lines: list[str] = []
            element = self.element(part, (dim, start), lines, {})
            start += part.like.shape[dim]
            branches.append(f"if ({place} < {self._constant(start)}) {{ {' '.join(lines)} {name} = {element}; }}")
        require(start == self.shape[dim])
        return " else ".join(branches)
