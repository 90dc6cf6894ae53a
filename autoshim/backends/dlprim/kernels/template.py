"""The template from which the kernels are made.

A kernel runs its *body*, a piece of OpenCL C, at each position of a shape. Its operands are broadcast to that shape,
and in the body each one's name stands for its element there. Sizes and strides are kernel arguments, so a key-value
cache that grows by a token causes no recompilation.

The axes named in `along` form a *row* of `length` elements, which a group of `lanes` work-items process together. The
name `x` then means the element at position `j` of the row. `prelude.cl` has the loop over a row, and the reduction
across its lanes. `leads` is true in one lane of each row.

A float16 or bfloat16 element is read as a `float`, and has no address. A body that takes those dtypes writes with
`SET`, which rounds, and reaches other elements with `AT`.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim.backends.base import merged_axes
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.subkernels import Code, Subkernel, enqueuer
from autoshim.errors import Unservable

#: The dtypes that the backend holds as they are, and the types in which a body computes with them.
TYPES = {
    torch.float32: "float",
    torch.float16: "float",
    torch.bfloat16: "float",
    torch.int64: "long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "char",
    torch.uint8: "uchar",
    torch.bool: "bool",
}
NARROW = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
STORED = TYPES | {torch.bool: "uchar"} | dict.fromkeys(NARROW, "ushort")


class Number(NamedTuple):
    """An operand that each call gives as a number, or as a 0-dim tensor on the CPU."""

    dtype: torch.dtype


class Position(NamedTuple):
    """An operand computed in the kernel: the dot product of the element's coordinates and `steps`. It is not passed."""

    steps: Sequence[int]

    @classmethod
    def on(cls, dim: int, shape: Sequence[int]) -> Position:
        return cls([int(axis == dim % len(shape)) for axis in range(len(shape))])


#: A Tensor operand is a meta tensor that gives only the sizes, strides and dtype. None is an argument that the kernel
#: ignores.
Operand = Tensor | Number | Position | None

#: Enqueues a kernel, given a value for each operand but the positions.
Launch = Callable[..., None]


def example(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a body computes and keeps partial results."""
    return torch.float32 if dtype in NARROW else dtype


def rounded(value: str, dtype: torch.dtype) -> str:
    """A C expression that rounds `value` to the dtype, with the C type `TYPES[dtype]`."""
    return f"to_{NARROW[dtype]}({value})" if dtype in NARROW else f"({TYPES[dtype]})({value})"


def converted(value: str, source: torch.dtype, target: torch.dtype) -> str:
    """A C expression that converts `value` between dtypes. A negative float wraps around in uint8, as on the CPU."""
    if source.is_floating_point and target == torch.uint8:
        value = f"(long)({value})"
    return rounded(value, widened(target) if source == target else target)


def compiled(
    queue: Queue,
    body: str,
    shape: Sequence[int],
    operands: Mapping[str, Operand],
    constants: Mapping[str, float] = {},
    along: Sequence[int] = (),
    lanes: int | None = None,
    error: tuple[type[Exception], str] | None = None,
    as_bits: bool = False,
    writes: Collection[str] = (),
) -> Launch:
    """Compile `body` over `shape`, and return the function that launches it.

    Neighbouring work-items get neighbouring elements of the first operand. `error` is what `FAIL` reports.

    With `as_bits`, 16-bit floats are not converted, for a body that only moves them. A launch that names all the
    operands which it `writes` may share a kernel with others in a replay. Its body may not declare local memory.
    """
    strides = {name: _strides(each, shape) for name, each in operands.items() if isinstance(each, Tensor | Position)}
    first = next(iter(strides.values()))
    spread = sorted((dim for dim in range(len(shape)) if dim not in along), key=lambda dim: -first[dim])
    outer, inner = (_merged([(shape[dim], *(s[dim] for s in strides.values())) for dim in dims], len(strides))
                    for dims in (spread, along))  # fmt: skip
    count, length = (math.prod(axis[0] for axis in axes) for axes in (outer, inner))
    if not count or not length:
        raise Unservable("there are no elements")
    chosen, is_across = arrangement(queue, shape, first, along)
    lanes = lanes or chosen
    fixed = {"count": count, "places": length, "lanes": lanes, "is_across": int(is_across), **constants}
    if error:
        fixed["failure_code"] = queue.code_of(*error)
    for letter, axes in (("o", outer), ("i", inner if along else [])):
        for number, axis in enumerate(axes):
            fixed |= {f"{name}_{letter}{number}": value for name, value in zip(("size", *strides), axis, strict=True)}

    given = [(name, each) for name, each in operands.items() if not isinstance(each, Position)]
    tensors = [(at, name, each.dtype) for at, (name, each) in enumerate(given) if isinstance(each, Tensor)]
    numbers = [(at, name, widened(each.dtype)) for at, (name, each) in enumerate(given) if isinstance(each, Number)]
    reach = max(sum(abs(step) * size for step, size in zip(each, shape, strict=True)) for each in strides.values())
    text = _text(
        body,
        tuple((name, STORED[dtype], "plain" if as_bits else NARROW.get(dtype, "plain")) for _, name, dtype in tensors),
        tuple(name for name, each in operands.items() if isinstance(each, Position)),
        (
            *((name, TYPES[dtype]) for _, name, dtype in numbers),
            *((name, "float" if isinstance(value, float) else "long" if name in constants else "I")
              for name, value in fixed.items()),
        ),
        (len(outer), len(inner) if along else 0),
        "int" if max(reach, count * lanes, length) < 2**30 else "long",
    )  # fmt: skip
    pack = struct.Struct("<" + "q" * len(tensors) + "".join(_slot(each == torch.float32) for *_, each in numbers)).pack
    tail = struct.pack(
        "<" + "".join(_slot(isinstance(value, float)) for value in fixed.values()),
        *(ctypes.c_float(value).value if isinstance(value, float) else value for value in fixed.values()),
    )
    size = 8 * (len(tensors) + len(numbers)) + len(tail)
    groups = -(-count * lanes // queue.group_size)
    code = Code(bool(along), text, len(tensors), size // 8, bool(error))
    enqueue = enqueuer(queue, (code,), tuple(range(len(tensors))), groups)
    places = tuple((at, dtype.itemsize) for at, _, dtype in tensors)
    conversions = tuple((at, _CONVERSIONS.get(dtype, "int({})")) for at, _, dtype in numbers)
    launch, slots = _launcher(places, conversions, bool(error))(queue, queue.address, enqueue, pack, tail)
    if writes:
        positions, written = tuple(at for at, _ in places), tuple(at for at, name, _ in tensors if name in writes)
        launch.subkernel = Subkernel(queue, code, groups, positions, written, slots)
    return door.launch(launch)


@functools.cache
def _launcher(tensors: tuple[tuple[int, int], ...], numbers: tuple[tuple[int, str], ...], may_fail: bool) -> Any:
    """Return a factory of launch functions for one operand list. The code is generated, as loops are 10% slower."""
    buffers = [
        f"address(values[{at}]) - (offset{at} := values[{at}].storage_offset()) * {size}" for at, size in tensors
    ]
    converted = [form.format(f"values[{at}]") for at, form in numbers]
    slots, given = ([form.format(at) for at, _ in tensors] + converted for form in ("offset{}", "values[{}]"))
    source = f"""def make(queue, address, enqueue, pack, tail):
        failure = queue.failure.int_ptr
        def launch(*values):
            enqueue({", ".join(buffers + ["failure"] * may_fail)}, pack({", ".join(slots)}) + tail)
            {"queue.may_have_failed = True" * may_fail}
        return launch, lambda *values: pack({", ".join(given)}) + tail"""
    exec(compile(source, f"{__file__}:launch", "exec"), namespace := {"__name__": __name__, "c_float": ctypes.c_float})
    return namespace["make"]


def arrangement(queue: Queue, shape: Sequence[int], strides: Sequence[int], along: Sequence[int]) -> tuple[int, bool]:
    """Return the lanes per row, and whether adjacent work-items take adjacent rows rather than adjacent elements."""
    length = math.prod(shape[dim] for dim in along)
    rows = math.prod(shape) // length
    steps = [(stride, dim not in along) for dim, stride in enumerate(strides) if stride and shape[dim] > 1]
    is_across = min(steps, default=(0, False))[1]
    if is_across:
        lanes = min(length // 4, max(queue.group_size // rows, 8))
    else:  # 32 lanes read whole cache lines. More are worth their barriers only if each gets several places.
        lanes = max(min(length, 32), length // (16 if rows >= 1024 else 4))
    return queue.lanes(lanes), is_across


def _strides(operand: Tensor | Position, shape: Sequence[int]) -> Sequence[int]:
    if isinstance(operand, Position):
        return [0] * (len(shape) - len(operand.steps)) + list(operand.steps)
    missing = len(shape) - operand.dim()
    if missing < 0 or any(size not in (1, full) for size, full in zip(operand.shape, shape[missing:], strict=True)):
        raise Unservable("the shapes do not broadcast")
    return [0] * missing + [step * (size > 1) for size, step in zip(operand.shape, operand.stride(), strict=True)]


def _merged(axes: list[tuple[int, ...]], operands: int) -> list[tuple[int, ...]]:
    """Merge axes, each a size and the operands' strides. The rank is padded to 1, 3 or 5, so calls share programs."""
    merged = merged_axes(axes)
    rank = next((rank for rank in (1, 3, 5) if rank >= len(merged)), len(merged))
    return [(1,) + (0,) * operands] * (rank - len(merged)) + merged


def _slot(is_float: bool) -> str:
    return "f4x" if is_float else "q"


# `struct` refuses a float that overflows, which `c_float` makes infinite.
_CONVERSIONS = {torch.float32: "c_float({}).value", torch.bool: "bool({})"}


def _offset(name: str, letter: str, rank: int, place: str) -> str:
    """A C expression for an operand's offset, from the flat position `place` over `rank` axes."""
    terms = []
    for axis in reversed(range(rank)):
        terms.append(f"({place}){f' % size_{letter}{axis}' * (axis > 0)} * {name}_{letter}{axis}")
        place = f"({place}) / size_{letter}{axis}"
    return " + ".join(terms) or "0"


@functools.cache
def _text(
    body: str,
    tensors: tuple[tuple[str, str, str], ...],
    positions: tuple[str, ...],
    scalars: tuple[tuple[str, str], ...],
    ranks: tuple[int, int],
    index_type: str,
) -> str:
    lines = [f"typedef {index_type} I;"]
    for slot, (name, kind) in enumerate(scalars, len(tensors)):
        value = f"as_float((int)SLOT({slot}))" if kind == "float" else f"SLOT({slot})"
        lines.append(f"const {kind} {name} = {value};")
    if ranks[1]:
        # A work-item past the end must still reach the barriers, so it gets a row of length 0.
        lines += [
            "const int item = get_local_id(0), rows = GROUP / lanes;",
            "const int lane = is_across ? item / rows : item % lanes, row = is_across ? item % rows : item / lanes;",
            "const I wanted = (I)group_id * rows + row, i = wanted < count ? wanted : 0;",
            "const I length = wanted < count ? places : 0;",
            "const bool leads = wanted < count && lane == 0;",
        ]
    else:
        lines += ["const I i = (I)group_id * GROUP + (I)get_local_id(0);", "if (i >= count) return;"]
    lines.append("const I j = 0;")
    for slot, (name, kind, encoding) in enumerate(tensors):
        offset = f"SLOT({slot}) + ({_offset(name, 'o', ranks[0], 'i')})"
        lines.append(f"global {kind} *{name}_ = (global {kind} *)BUFFER{slot} + {offset};")
        lines.append(f"#define {name}_place ({_offset(name, 'i', ranks[1], 'j')})")
        lines += [f"#define {name}_{action} {encoding}_{action}" for action in ("load", "load4", "store")]
        lines.append(f"#define {name} {encoding}_load({name}_ + {name}_place)")
    for name in positions:
        lines.append(f"const I {name}_ = {_offset(name, 'o', ranks[0], 'i')};")
        lines.append(f"#define {name} ({name}_ + {_offset(name, 'i', ranks[1], 'j')})")
    return "\n".join([*lines, body])
