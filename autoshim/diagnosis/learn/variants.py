"""Random changes to a call, to find why it fails. Invalid ones are dropped once the CPU refuses them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import torch

from autoshim import ops
from autoshim._torch.pytree import tree_map_only
from autoshim.diagnosis.isolation.spec import CallSpec, TensorSpec
from autoshim.ops import families

_DTYPES = (
    *(torch.float32, torch.float16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)

_AXES = ("dim", "dims")
_PER_SPATIAL_AXIS = ("stride", "padding", "dilation", "output_padding")
_SMALL = 8
_MAX_ELEMENTS = 20_000
_HIGHEST_RANK = 9


def vary(call: CallSpec, random: Random) -> CallSpec | None:
    """A small call of the same op that differs in a few ways, or None if it came out too large."""
    draft = _Arguments(call, random)
    if draft.elements > _MAX_ELEMENTS or random.random() < 0.5:
        draft.resize()
    changes = [draft.change_rank] * 3 + [draft.change_dtype] * 3 + [draft.change_axes, draft.change_option] * 2
    changes += [
        draft.change_one_dtype,
        draft.change_layout,
        draft.change_one_shape,
        draft.simplify,
        draft.make_edge_case,
    ]
    for change in random.sample(changes, random.choice((1, 2, 2, 3, 4))):
        change()
    return CallSpec(call.op, draft.arguments) if draft.elements <= _MAX_ELEMENTS else None


def shaped(tensor: TensorSpec, shape: Any) -> TensorSpec:
    """A contiguous tensor like this one, with another shape."""
    stride = [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]
    return replace(tensor, shape=tuple(shape), stride=tuple(stride), offset=0)


def with_extreme_values(call: CallSpec) -> list[CallSpec]:
    """Variations of the call with extreme values, which expose a kernel that computes in fewer bits.

    One has values of large magnitude, and one has large values that lie close together.
    """

    def make_extreme(tensor: TensorSpec, close: bool) -> TensorSpec:
        if tensor.dtype == torch.float64:
            return replace(tensor, bounds=(1, 1 + 1e-10))
        if tensor.dtype == torch.bool or tensor.dtype.is_floating_point or tensor.dtype.is_complex:
            return tensor
        large = min(torch.iinfo(tensor.dtype).max, 2**33)
        return replace(tensor, bounds=(large - 9 if close else -large * tensor.dtype.is_signed, large))

    calls = [call]
    for close in (False, True):
        draft = _Arguments(call, Random())
        draft.map(functools.partial(make_extreme, close=close), draft.operands)
        calls += [extreme for extreme in [CallSpec(call.op, draft.arguments)] if extreme not in calls]
    return calls[1:]


def _retyped(tensor: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    if dtype.is_floating_point and tensor.dtype.is_floating_point and tensor.bounds:
        return replace(tensor, dtype=dtype)
    return replace(tensor, dtype=dtype, bounds=(0, 1) if dtype == torch.bool else (-9 * dtype.is_signed, 9))


class _Arguments:
    """The arguments of a call, while they are being changed."""

    def __init__(self, call: CallSpec, random: Random) -> None:
        self.op, self.arguments, self.random = ops.get(call.op), dict(call.arguments), random

    def tensors(self, names: Any = None) -> list[TensorSpec]:
        chosen = {name: self.arguments[name] for name in (self.op.tensor_inputs if names is None else names)}
        return CallSpec(self.op.name, chosen).tensors

    def map(self, change: Callable[[TensorSpec], TensorSpec], names: Any = None) -> None:
        for name in self.op.tensor_inputs if names is None else names:
            self.arguments[name] = tree_map_only(TensorSpec, change, self.arguments[name])

    def change_one(self, change: Callable[[TensorSpec], TensorSpec], names: Any = None) -> None:
        if tensors := self.tensors(names):
            chosen = self.random.choice(tensors)
            self.map(lambda tensor: change(tensor) if tensor is chosen else tensor, names)

    @property
    def operands(self) -> list[str]:
        labels = any(not tensor.dtype.is_floating_point for tensor in self.tensors({"target"} & self.arguments.keys()))
        return [n for n in self.op.tensor_inputs if n not in families.SELECTORS and not (n == "target" and labels)]

    @property
    def rank(self) -> int:
        return max((len(tensor.shape) for tensor in self.tensors()), default=0)

    @property
    def elements(self) -> int:
        return max((math.prod(tensor.shape) for tensor in self.tensors()), default=0)

    def map_sizes(self, new: dict[int, int]) -> None:
        """Replace sizes wherever they occur, so that sizes which were equal stay equal."""
        self.map(lambda tensor: shaped(tensor, [new.get(size, size) for size in tensor.shape]))
        for name, value in self.arguments.items():
            if isinstance(value, list) and name.endswith(("size", "sizes", "shape")) and name != "kernel_size":
                self.arguments[name] = [new.get(size, size) for size in value]
        self.keep_indices_in_range()

    def keep_indices_in_range(self) -> None:
        last = min((size for t in self.tensors(self.operands) for size in t.shape if size), default=1) - 1
        selectors = [name for name in self.op.tensor_inputs if name not in self.operands]
        self.map(lambda t: t if t.dtype == torch.bool else replace(t, bounds=(0, last)), selectors)

    def resize(self) -> None:
        """Change the sizes but keep their relative order, since an op may need one to be no larger than another."""
        sizes = sorted({size for tensor in self.tensors() for size in tensor.shape if size != 1})
        choices = range(2, max(_SMALL - self.rank, 2 + len(sizes)) + 1)
        self.map_sizes(dict(zip(sizes, sorted(self.random.sample(choices, len(sizes))), strict=True)))

    def change_rank(self, wanted: int | None = None) -> None:
        if wanted is None:
            wanted = self.random.choice((*range(7), *range(1, 6), self.random.randint(7, _HIGHEST_RANK)))
        if not any(tensor.on_device for tensor in self.tensors()):
            return
        while (rank := self.rank) != wanted:
            adding = rank < wanted
            size = self.random.choice((1, 2, 2, 3)) if self.elements < 500 else 1
            axis = self.random.choice((0, self.random.randrange(rank + adding)))
            self._splice(rank - 1 + adding if "groups" in self.arguments else axis, rank, [size] * adding)
        self.keep_indices_in_range()

    def _splice(self, axis: int, rank: int, added: list[int]) -> None:
        """Insert an axis of the `added` size before `axis`, or remove `axis` if `added` is empty.

        Shapes align at the right, as in broadcasting.
        """

        def splice(items: Any, at: int, new: list[int]) -> list[int]:
            return [*items[:at], *new, *items[at + (not new) :]]

        def tensor_after(tensor: TensorSpec) -> TensorSpec:
            at = axis - (rank - len(tensor.shape))
            is_host_scalar = not tensor.on_device and not tensor.shape
            starts_later = len(tensor.shape) < rank and at < len(added)
            return tensor if is_host_scalar or starts_later else shaped(tensor, splice(tensor.shape, at, added))

        def axis_after(dim: int) -> int:
            position = dim % max(rank, 1)
            position += (position >= axis and rank > 0) if added else -(position >= max(axis, 1))
            return position - max(rank + (1 if added else -1), 1) * (dim < 0)

        self.map(tensor_after)
        for name, value in self.arguments.items():
            if name in _AXES and value is not None:
                moved = list(dict.fromkeys(map(axis_after, value if isinstance(value, list) else [value])))
                self.arguments[name] = moved if isinstance(value, list) else moved[0]
            elif name in ("size", "repeats") and isinstance(value, list) and len(value) == rank:
                self.arguments[name] = splice(value, axis, added)
            # A convolution gains or loses its last spatial axis.
            elif name in _PER_SPATIAL_AXIS and "groups" in self.arguments:
                self.arguments[name] = [*value, *value[-1:]] if added else value[:-1]

    def change_dtype(self, dtype: torch.dtype | None = None) -> None:
        chosen = dtype or self.random.choice((*_DTYPES, torch.float32, torch.float32))
        self.map(lambda tensor: _retyped(tensor, chosen), self.operands)
        if self.arguments.get("dtype") is not None:
            self.arguments["dtype"] = chosen
        if not self.tensors():
            self.map(lambda tensor: replace(tensor, dtype=chosen), self.op.outs)

    def change_one_dtype(self) -> None:
        dtype = self.random.choice(_DTYPES)
        self.change_one(lambda tensor: _retyped(tensor, dtype), self.operands)

    def change_axes(self) -> None:
        rank = max(self.rank, 1)
        for parameter in self.op.parameters:
            if parameter.name in _AXES:
                count = self.random.choice((1, 1, self.random.randint(1, rank)))
                axes = [axis - rank * (self.random.random() < 0.3) for axis in self.random.sample(range(rank), count)]
                omitted = "Optional" in parameter.type and self.random.random() < 0.3
                self.arguments[parameter.name] = None if omitted else axes if "List" in parameter.type else axes[0]

    def change_option(self) -> None:
        """Another value for a flag, a number or an optional argument."""
        options = [p for p in self.op.parameters if p.name not in (*_AXES, "device", "layout", "pin_memory")]
        choices = [(p.name, values) for p in options if (values := self._other_values(p))]
        if choices:
            name, values = self.random.choice(choices)
            self.arguments[name] = self.random.choice(values)
            if name == "reduction" and self.arguments[name] and "grad_output" in self.arguments:
                self.map(lambda tensor: shaped(tensor, ()), ["grad_output"])  # A reduced loss is one number.

    def _other_values(self, parameter: ops.Parameter) -> list[Any]:
        value = self.arguments[parameter.name]
        values: list[Any] = []
        if isinstance(value, bool):
            values = [not value]
        elif isinstance(value, int) or (value is None and parameter.type == "Optional[number]"):
            values = [0, 1, 2, (value or 2) + 1]
        elif isinstance(value, float):
            values = [0.5, 1.0, 2.0, -value]
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            at = self.random.randrange(len(value))
            values = [[*value[:at], item, *value[at + 1 :]] for item in (0, 1, 2, value[at] + 1)]
            values += [[item] * len(value) for item in (0, 1, 2)]
        if value is not None and (parameter.default is not None or parameter.type.startswith("Optional")):
            values.append(parameter.default)
        return [other for other in values if other != value]

    def change_layout(self) -> None:
        def laid_out(tensor: TensorSpec) -> TensorSpec:
            plain = shaped(tensor, tensor.shape)
            transposed = shaped(tensor, tensor.shape[::-1]).stride[::-1]
            strides = (transposed, tuple(2 * step for step in plain.stride), (0, *plain.stride[1:]))
            return replace(plain, stride=self.random.choice(strides)) if tensor.shape and tensor.is_plain else plain

        self.change_one(laid_out)

    def change_one_shape(self) -> None:
        """Make one of several tensors broadcast, or stop them all from doing so."""
        tensors = [tensor for tensor in self.tensors() if tensor.on_device]
        if len({tensor.shape for tensor in tensors}) > 1:
            shape = max((tensor.shape for tensor in tensors), key=lambda shape: (math.prod(shape), len(shape)))
            self.map(lambda tensor: shaped(tensor, shape) if tensor.on_device else tensor)
        elif len(tensors) > 1:
            self.change_one(lambda t: shaped(t, [self.random.choice((1, size)) for size in t.shape]))

    def simplify(self) -> None:
        """Remove several unusual features at once, since each of them alone may make the call fail."""
        self.change_dtype(torch.float32)
        self.change_rank(min(self.rank, 4))
        self.map(lambda tensor: replace(shaped(tensor, tensor.shape), on_device=True))
        for name in self.arguments.keys() & set(_AXES):
            value, rank = self.arguments[name], max(self.rank, 1)
            if value is not None:
                self.arguments[name] = value % rank if isinstance(value, int) else [dim % rank for dim in value]
        self.map(lambda tensor: shaped(tensor, ()), self.op.outs)

    def make_edge_case(self) -> None:
        """An empty input, an `out=` that has to be resized, or an operand that is a scalar on the host."""
        sizes = [size for tensor in self.tensors() for size in tensor.shape]
        kind = self.random.randrange(3)
        if kind == 0 and self.op.outs:
            self.map(lambda tensor: shaped(tensor, (0,)), self.op.outs)
        elif kind == 1 and self.op.is_pointwise and sum(t.on_device for t in self.tensors(self.operands)) > 1:
            self.change_one(lambda tensor: replace(shaped(tensor, ()), on_device=False), self.operands)
        elif sizes:
            self.map_sizes({self.random.choice(sizes): 0})
