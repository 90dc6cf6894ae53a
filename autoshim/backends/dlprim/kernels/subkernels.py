"""Building a kernel from one piece of code, or from several, each of which has its own range of work-groups."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from autoshim.backends.dlprim.kernels.queue import Enqueue, Queue

PRELUDE = Path(__file__).with_name("prelude.cl").read_text(encoding="utf-8")


class Code(NamedTuple):
    has_barriers: bool
    text: str  #: It reads its arguments as `BUFFER0`, `BUFFER1`, ... and `SLOT(n)`, and its work-group as `group_id`.
    buffers: int
    slots: int  #: The number of 8-byte fields in its struct.
    may_fail: bool


class Subkernel(NamedTuple):
    """A launch, in the form in which it can share a kernel with others."""

    queue: Queue
    code: Code
    groups: int
    tensors: tuple[int, ...]  #: The positions of the tensors among the launch's values.
    written: tuple[int, ...]
    pack: Callable[..., bytes]  #: Makes the struct from the launch's values, with an offset in place of each tensor.


def enqueuer(queue: Queue, codes: tuple[Code, ...], buffers: tuple[int, ...], groups: int) -> Enqueue:
    """Build a kernel that takes some buffers, the failure buffer if a code may fail, and then one struct.

    `buffers` says which of them each buffer of each code is. The struct holds each code's slots, and then the first
    work-group of each code but the first.
    """
    return queue.enqueuer(queue.build(*_program(codes, buffers, queue.group_size)), groups)


@functools.cache
def _program(codes: tuple[Code, ...], buffers: tuple[int, ...], group_size: int) -> tuple[str, int, int]:
    """A kernel's source, its number of buffers, and its struct's bytes. Equal neighbours share one branch."""
    *first_buffers, _ = itertools.accumulate((code.buffers for code in codes), initial=0)
    *first_slots, slots = itertools.accumulate((code.slots for code in codes), initial=0)
    starts = ["0", *(f"arguments.slot[{slots + number}]" for number in range(len(codes) - 1))]
    parameters = [f"global char *buffer{n}" for n in range(max(buffers) + 1)]
    parameters += ["global int *failure"] * any(code.may_fail for code in codes)
    slots += len(codes) - 1

    def chosen(numbers: Sequence[int], texts: Sequence[str]) -> str:
        """A C expression for the one of `texts` that belongs to this work-group."""
        tests = (f"get_group_id(0) < {starts[at]} ? {text} : " for at, text in zip(numbers[1:], texts, strict=False))
        return f"({''.join(tests)}{texts[-1]})"

    branches = []
    for code, run in itertools.groupby(range(len(codes)), codes.__getitem__):
        numbers = list(run)
        macros = {
            f"BUFFER{n}": [f"buffer{buffers[first_buffers[at] + n]}" for at in numbers] for n in range(code.buffers)
        }
        macros["SLOT(n)"] = [f"arguments.slot[{first_slots[at]} + n]" for at in numbers]
        text = "".join(f"#define {name} {chosen(numbers, texts)}\n" for name, texts in macros.items())
        start = chosen(numbers, [starts[at] for at in numbers])
        text += f"const long group_id = get_group_id(0) - {start};\n{code.text}\n"
        if numbers[-1] < len(codes) - 1:
            text += "".join(f"#undef {name}\n" for name in re.findall(r"#define (\w+)", text))
            text = f"if (get_group_id(0) < {starts[numbers[-1] + 1]}) {{\n{text}return;\n}}\n"
        branches.append(text)
    source = f"""#define GROUP {group_size}
        {PRELUDE}
        typedef struct {{ long slot[{slots}]; }} Arguments;
        kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
        void run({", ".join(parameters)}, const Arguments arguments) {{
        local long scratch[GROUP];
        {"".join(branches)}}}"""
    return source, len(parameters), 8 * slots
