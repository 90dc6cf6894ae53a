"""Turning a recording into a Python function with one line for each step."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor

from autoshim._torch import door, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.recording import passes
from autoshim.recording.buffers import Buffer, Lifetime, Pool
from autoshim.recording.steps import Kind, Recording, Step, Value, values_in


class Program:
    """A recording, compiled to the Python function `run`, whose text is `source`.

    With a pool, the temporaries and their views are made once and reused by every replay. One that `combines` launches
    may build new kernels.
    """

    def __init__(
        self, recording: Recording, backend: Backend, pool: Pool | None = None, combines: bool = False
    ) -> None:
        self._backend = backend
        self._globals: dict[str, Any] = {"__name__": __name__}
        self._fixed: dict[Value, Tensor] = {}
        results = list(values_in([recording.results]))
        steps = list(self._with_direct_views(passes.checking_once(recording.steps), results))
        steps = passes.needed(passes.without_copies(steps, results), results)
        if combines:
            steps = passes.needed(list(backend.combine(steps)), results)
        #: The pooled buffers that the program uses. This reference keeps them alive.
        self.buffers: dict[Value, Buffer] = pool.assign(_lifetimes(steps, results, backend)) if pool else {}
        self.source = "\n    ".join(self._lines(recording, [step for step in steps if not self._make_once(step)]))
        exec(_compiled(self.source), self._globals)
        self.run: Kernel = self._globals.pop("replay")

    def _with_direct_views(self, steps: Iterable[Step], results: list[Value]) -> Iterator[Step]:
        """Make each view from its base in one step.

        A returned view of an input keeps its original op, so that autograd tracks it.
        """
        returned = {value.base for value in results if value.base is not None and value.base.kind == Kind.INPUT}
        for step in steps:
            views = list(values_in([step.results])) if step.kind == Kind.VIEW else []
            if not views:
                yield step
            elif step.kernel is not None and views[0].base in returned:
                yield step._replace(kernel=functools.partial(subclass.with_view_tracking, step.kernel))
            else:
                for view in views:
                    kernel, args = self._viewer(view.owner.layout.offset, view)
                    yield Step(Kind.VIEW, kernel, (view.base, *args), {}, view)

    def _viewer(self, base_offset: Any, value: Value) -> Any:
        layout = value.layout
        return self._backend.viewer(base_offset, layout.shape, layout.stride, layout.offset or 0)

    def _make_once(self, step: Step) -> bool:
        """If a step makes a pooled temporary, or a view of one or of a constant, run it now and return True."""
        value = step.results
        if step.kind not in (Kind.ALLOCATION, Kind.VIEW) or type(value) is not Value:
            return False
        buffer = self.buffers.get(value.owner)
        base = value.owner.constant if buffer is None else buffer.vector
        if base is not None:
            kernel, args = self._viewer(value.owner.layout.offset, value)
            self._fixed[value] = kernel(base, *args)
        return base is not None

    def _lines(self, recording: Recording, steps: list[Step]) -> Iterator[str]:
        inputs = recording.inputs
        firsts = {value: position for position, value in reversed(list(enumerate(inputs)))}
        yield f"def replay({', '.join(each.name if firsts[each] == i else f'_{i}' for i, each in enumerate(inputs))}):"
        made = [[*values_in([step.results])] for step in steps]
        last_use = {value: i for i, step in enumerate(steps) for value in (*made[i], *step.operands)}
        temporaries = {value for values in made for value in values} - set(values_in([recording.results]))
        for i, step in enumerate(steps):
            kernel = step.kernel
            if kernel is None:
                layout = step.results.layout
                kernel = self._backend.allocator(layout.shape, layout.stride, layout.dtype, step.results.device)
            arguments = [*map(self._text, step.args), *(f"{name}={self._text(x)}" for name, x in step.kwargs.items())]
            call = f"{self._text(door.behind(kernel))}({', '.join(arguments)})"
            yield f"{_target(step.results)} = {call}" if made[i] else call
            dead = [each.name for each in (*made[i], *step.operands) if each in temporaries and last_use[each] == i]
            if dead:
                yield f"del {', '.join(dict.fromkeys(dead))}"
        yield f"return {self._text(recording.results)}"

    def _text(self, item: Any) -> str:
        if type(item) is Value:
            fixed = self._fixed.get(item, item.constant)
            if fixed is not None:
                self._globals[item.name] = fixed
            return item.name
        if type(item) in (list, tuple) and not (item and all(type(each) is int for each in item)):
            inside = "".join(f"{self._text(each)}, " for each in item)
            return f"[{inside}]" if type(item) is list else f"({inside})"
        name = f"c{len(self._globals)}"
        self._globals[name] = item
        return name


def _lifetimes(steps: list[Step], results: list[Value], backend: Backend) -> dict[Value, Lifetime]:
    """The lifetimes of the allocations that can be pooled.

    Those are used only by launches. An ordinary call may keep its operand, and an upload overwrites a whole buffer.
    """
    exposed = {value.owner for value in results}
    lifetimes: dict[Value, Lifetime] = {}
    for i, step in enumerate(steps):
        owners = [value.owner for value in step.operands]
        layout = step.results.layout if step.kind == Kind.ALLOCATION else None
        if layout and layout.dtype in backend.reusable_dtypes and layout.buffer:
            lifetimes[step.results] = i, i
        elif step.kind == Kind.CALL or (step.args and isinstance(step.args[0], Tensor) and step.args[0].numel() > 1):
            exposed.update(owners)
        lifetimes.update((owner, (lifetimes[owner][0], i)) for owner in owners if owner in lifetimes)
    return {value: lifetime for value, lifetime in lifetimes.items() if value not in exposed}


def _target(results: Any) -> str:
    if type(results) is Value:
        return results.name
    return "_" if results is None else f"({''.join(f'{_target(each)}, ' for each in results)})"


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Compile a program's source. It contains no sizes, so recordings that differ only in size share the code."""
    return compile(source, f"{__file__}:replay", "exec")
