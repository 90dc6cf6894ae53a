"""Elementwise ops on lists of tensors, as optimizers call them. One launch serves many tensors.

The expressions come from `pointwise.py`. The kernel does not use `template.py`, whose operands all share one shape.
"""

from __future__ import annotations

import functools
import itertools
import re
import struct
from collections.abc import Iterable
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim.kernels.planning import kernel, require
from autoshim.backends.dlprim.kernels.pointwise import FOR_ANY_DTYPE, FOR_FLOATS
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.subkernels import PRELUDE
from autoshim.ops import Op

_FAMILIES = "add sub mul div addcmul addcdiv lerp maximum minimum neg abs sign sqrt reciprocal zero"
# The tensors per launch. With four lists, the arguments just fit the 1,024 bytes that every driver allows.
_TENSORS = 16
_TURNS = 16  # The elements that each work-item takes.
_TAKES_A_LIST = torch.__version__ >= "2.5"  # Whether `increment_version` takes a list.
_FLOAT32 = torch.finfo(torch.float32).max


def foreach(op: Op, queue: Queue, *values: Any) -> Kernel:
    first = values[0]
    lists = [at for at, parameter in enumerate(op.parameters) if "Tensor" in parameter.type]
    number = next((at for at in range(len(values)) if at not in lists), None)
    shapes = [tensor.shape for tensor in first]
    for at in lists:
        require([tensor.shape for tensor in values[at]] == shapes)
        require(all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in values[at]))
    numbers = _for_each(values, number)
    require(len(numbers) == len(first) and not any(isinstance(each, bool | complex) for each in numbers))
    require(all(abs(each) <= _FLOAT32 for each in numbers))
    sizes = [shape.numel() for shape in shapes]
    require(max(sizes) < 2**30)

    count = len(lists) + (not op.is_in_place)
    layout = struct.Struct("<" + f"{count}i2if" * _TENSORS)
    built = queue.build(_source(op, tuple(lists), number, queue.group_size), count * _TENSORS, layout.size)
    in_turn, per_group = dispatch.kernel_at(op.overload, dispatch.EXPLICIT), queue.group_size * _TURNS
    positional, keywords = len(op.positional), [each.name for each in op.parameters if each.keyword_only]

    chunks = [sizes[start : start + _TENSORS] for start in range(0, len(sizes), _TENSORS)]
    firsts = [[0, *itertools.accumulate(-(-size // per_group) for size in chunk)] for chunk in chunks]
    enqueues = [queue.enqueuer(built, groups[-1]) for groups in firsts]
    # The last chunk is filled with slots that no group reaches.
    spare = -len(sizes) % _TENSORS
    starts = [first for groups in firsts for first in groups[:-1]] + firsts[-1][-1:] * spare
    lengths, address = sizes + [0] * spare, queue.address

    def run(*values: Any) -> list[Tensor] | None:
        results = values[0] if op.is_in_place else [*map(queue.empty_like, values[0])]
        columns = [results] * (not op.is_in_place) + [values[at] for at in lists]
        offsets: list[list[Any]] = [[*map(Tensor.storage_offset, column)] for column in columns]
        buffers = [[*map(address, column)] for column in columns]
        if largest := max(map(max, offsets)):
            pairs = zip(buffers, offsets, strict=True)
            buffers = [[start - 4 * offset for start, offset in zip(*pair, strict=True)] for pair in pairs]
        if largest >= 2**30 or (op.is_in_place and _order_matters(buffers)):
            return in_turn(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
        handles = _interleaved(column + column[-1:] * spare for column in buffers)
        *padded, numbers = (column + [0] * spare for column in (*offsets, _for_each(values, number)))
        slots = _interleaved([*padded, starts, lengths, numbers])
        width, fields = count * _TENSORS, (count + 3) * _TENSORS
        for at, enqueue in enumerate(enqueues):
            enqueue(*handles[at * width : (at + 1) * width], layout.pack(*slots[at * fields : (at + 1) * fields]))
        if not op.is_in_place:
            return results
        for each in [results] if _TAKES_A_LIST else results:  # PyTorch does not bump these ops' versions.
            torch.autograd.graph.increment_version(each)
        return None

    return door.launch(run)


def _interleaved(columns: Iterable[list[Any]]) -> list[Any]:
    return [*itertools.chain.from_iterable(zip(*columns, strict=True))]


def _for_each(values: tuple[Any, ...], at: int | None) -> list[Any]:
    """The op's scalar argument, as a list with one value for each tensor."""
    given = 0 if at is None else values[at]
    return given if isinstance(given, list) else [given] * len(values[0])


def _order_matters(buffers: list[list[Any]]) -> bool:
    """Whether a written buffer appears twice in the call, so that the tensors must be processed in order."""
    written = set(buffers[0])
    return len(written) < len(buffers[0]) or not all(map(written.isdisjoint, buffers[1:]))


@functools.cache
def _source(op: Op, lists: tuple[int, ...], number: int | None, group_size: int) -> str:
    family = op.family.removeprefix("_foreach_")
    entry = FOR_ANY_DTYPE.get(family) or FOR_FLOATS[family]
    expression = entry if isinstance(entry, str) else entry(*op.defaults)
    values = dict.fromkeys(re.findall(r"\b[a-h]\b", expression), "1")  # Some overloads have no `alpha`.
    names = ["y"] * (not op.is_in_place) + [f"x{at}" for at in lists]
    values |= {ascii_lowercase[at]: f"x{at}[i]" for at in lists}
    if number is not None:
        values[ascii_lowercase[number]] = "mine.number"
    parameters = ", ".join(f"global float *{name}_{k}" for k in range(_TENSORS) for name in names)
    choices = (
        f"if (group >= arguments.of[{k}].first) {{ mine = arguments.of[{k}];"
        + "".join(f" {name} = {name}_{k} + mine.offset[{at}];" for at, name in enumerate(names))
        + " }"
        for k in range(_TENSORS)
    )
    return f"""
        typedef int I;
        {PRELUDE}
        typedef struct {{ int offset[{len(names)}], first, size; float number; }} Slot;
        typedef struct {{ Slot of[{_TENSORS}]; }} Arguments;
        kernel void run({parameters}, const Arguments arguments) {{
            const int group = get_group_id(0);
            global float {", ".join(f"*{name}" for name in names)};
            Slot mine;
            {" ".join(choices)}
            const int start = (group - mine.first) * {group_size * _TURNS};
            const int stop = min(start + {group_size * _TURNS}, mine.size);
            for (int i = start + get_local_id(0); i < stop; i += {group_size}) {{
                const float {", ".join(f"{letter} = {value}" for letter, value in values.items())};
                {names[0]}[i] = {expression};
            }}
        }}"""


for _family in _FAMILIES.split():
    for _op in ops.family(f"_foreach_{_family}"):
        if not _op.outs and all(parameter.type != "Tensor" for parameter in _op.parameters):
            kernel(_op.name)(functools.partial(foreach, _op))
