"""Watching one call, and listing the steps that would repeat it on other tensors of the same layout.

A dispatch mode shows each op. The recorder follows the op through hooks and composite kernels down to its launches,
which `_torch/door.py` reports. An op that it cannot follow stays in the list as an ordinary call. The whole recording
is refused if its steps could depend on data: after a read-back, a fallback, a random draw, or a data-dependent shape.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door, memory, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch import hooks
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.ops import Op
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.ops.families import names
from autoshim.recording.steps import Entry, Kind, Recording, Step, Value, values_in
from autoshim.recording.tensors import Values, held_by, inputs_of, is_plain
from autoshim.reporting.ledger import Cost, Item
from autoshim.reporting.wording import OFF_DEVICE
from autoshim.routing.installation import Installation
from autoshim.routing.routes import results

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_ALLOCATING = names("aten::empty.memory_format aten::empty_strided")
# Ops that return a number or a flag which depends only on metadata.
_QUERIES = names("is_same_size result_type _fused_sdp_choice cudnn_is_acceptable prim::layout prim::device")
# Ops that write their second argument, although their schemas do not say so.
_COPYING = names("_copy_from _copy_from_and_resize")


class Recorder:
    def __init__(self, installation: Installation) -> None:
        self.recording = Recording()
        self.refusals: list[str] = []  #: The reasons why the recording may not be replayed. Empty if it may.
        self._installation = installation
        self._backend = installation.backend
        self._ledger = installation.router.ledger
        self._mode = subclass.Interceptor(self._serve)
        self._values = Values(self._backend)
        self._written: set[int | None] = set()  # The ids of the buffers that have been written.
        self._repeated_calls = 0  # The hooked calls that a replay makes again.
        self._numbers: dict[int, complex] = {}  # The numbers that running composites have boxed, by the box's `id`.
        self._is_paused = False
        self._kept: list[str] = self.refusals  # Why the innermost op must stay an ordinary call.

    def record(self, function: Kernel, args: Args, kwargs: Kwargs, written: Sequence[Tensor] = ()) -> Any:
        """Call a function, and return its result. Its inputs are those that `inputs_of` finds in `args`."""
        recording, inputs = self.recording, [*itertools.chain(*inputs_of(args))]
        recording.inputs = [self._values.find(tensor) or self._values.add(tensor, Kind.INPUT) for tensor in inputs]
        self._written.update(self._values.layout(tensor).buffer for tensor in written)
        versions, calls, start = [*map(_version, inputs)], self._ledger.device_calls, perf_counter()
        door.this_thread.recorder = self
        try:
            with subclass.full_dispatch(), dispatch.no_autocast_cache(), self._mode.active():
                result = function(*args, **kwargs)
        finally:
            door.this_thread.recorder = None
            del self._mode  # Break the reference cycle between the mode and this object.
        recording.seconds = perf_counter() - start
        recording.device_calls = self._ledger.device_calls - calls - self._repeated_calls
        recording.results = self._as_values(result)
        self._written.discard(None)
        recording.written = [i for i, value in enumerate(recording.inputs) if value.layout.buffer in self._written]
        for i, (tensor, version) in enumerate(zip(inputs, versions, strict=True)):
            if _version(tensor) != version or (version is None and i in recording.written):
                recording.versioned.append(i)
        if any(tensor.is_cpu for tensor in tensors_in([result])):
            self.refusals.append("a result is on the CPU")
        if any(self._values.find(tensor) is not value for tensor, value in zip(inputs, recording.inputs, strict=True)):
            self.refusals.append("an input is reshaped in place")
        return result

    # The methods that `door` and the accountant call.

    def launch(self, kernel: Kernel, op_name: str, args: Args, kwargs: Kwargs) -> Any:
        op = ops.get(op_name) if "::" in op_name else None
        if self._is_paused or (op is not None and self._is_composite(op)):
            return kernel(*args, **kwargs)
        operands = self._as_values(args), {name: self._as_values(value) for name, value in kwargs.items()}
        calls = self._ledger.device_calls
        result = self.unrecorded(kernel, args, kwargs)
        if op_name in _ALLOCATING:
            self._add_step(Kind.ALLOCATION, None, ((), {}), self._values.add(result, Kind.ALLOCATION))
        elif op_name == door.CHECK:
            self._repeated_calls += self._ledger.device_calls - calls
            self._add_step(Kind.CHECK, kernel, operands, None)
        elif args and result is not args[0] and isinstance(result, Tensor) and held_by(result) is args[0]:
            self._add_step(
                Kind.CALL, kernel, operands, self._values.add(result, Kind.CALL), writes=[]
            )  # It makes a stand-in.
        elif op is not None and _is_view(op):
            if not self._add_views(kernel, operands, result):
                self.keep_the_call("it makes a view that only the backend can")
        else:
            self._repeated_calls += self._ledger.device_calls - calls
            self._check(op, args, kwargs, result)
            self._add_launch(kernel, op, operands, tensors_in((*args, *kwargs.values())), result)
        return result

    def unrecorded(self, function: Kernel, args: Args, kwargs: Kwargs) -> Any:
        was_paused, self._is_paused = self._is_paused, True
        try:
            with self._mode.inactive():
                return function(*args, **kwargs)
        finally:
            self._is_paused = was_paused

    def keep_the_call(self, reason: str) -> None:
        if not self._is_paused:
            self._kept.append(reason)

    def count(self, item: Item, has_site: bool, cost: Cost) -> None:
        if item.route in OFF_DEVICE or any(cost[3:]):
            self.refusals.append(f"{item.op} copies to or from the CPU")
        self.recording.entries.append(Entry(item, has_site, cost[1]))

    # Following an op.

    def _serve(self, overload: dispatch.Overload, types: Any, args: Args, kwargs: Kwargs) -> Any:
        op = ops.get(subclass.name_of(overload))
        if self._numbers and op.outs:
            args = tuple(self._numbers.get(id(each), each) for each in args)
        tensors = tensors_in((*args, *kwargs.values()))
        places = {tensor.device.type for tensor in tensors} | {getattr(kwargs.get("device"), "type", "cpu")}
        with subclass.full_dispatch(), dispatch.no_torch_function():
            # Their results depend only on the plan's key, so they need no step.
            if places <= {"cpu", "meta"} or op.family in _QUERIES:
                if op.is_random and not self._is_composite(op):
                    self.refusals.append(f"{op} is random")
                return self.unrecorded(op, args, kwargs)
            if not places <= {"cpu", self._backend.device_type}:
                self.refusals.append(f"{op} uses another device")
                return self.unrecorded(op, args, kwargs)
            if op.written:
                call = Call(self._backend, op, args, kwargs)
                written = (held_by(tensor) for tensor in call.tensors(call.written))
                self._written.update(self._values.layout(tensor).buffer for tensor in written if tensor is not None)
            return self._follow(op, tensors, args, kwargs)

    def _follow(self, op: Op, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        recording, reroute = self.recording, this_thread.reroute
        operands = self._as_values(args), {name: self._as_values(value) for name, value in kwargs.items()}
        steps, entries, made = len(recording.steps), len(recording.entries), len(self._values)
        calls, repeated = self._ledger.device_calls, self._repeated_calls
        outer, self._kept = self._kept, []
        try:
            if (kernel := self._kernel(op, tensors, args, kwargs)) is not None:
                with self._mode.active():
                    result = kernel(*args, **kwargs)
                self._as_values(result)
                is_followed = not self._kept
            else:
                result = self.unrecorded(self._dispatched(op), _boxed(op, args), kwargs)
                is_followed = self._add_directly(op, operands, result)
        finally:
            self._kept = outer
        self._check(op, args, kwargs, result)
        if not is_followed:
            if not op.takes_numbers and Call(self._backend, op, args, kwargs).has_numbers_for_tensors:
                self.keep_the_call("only C++ can pass this op a number")
            del recording.steps[steps:], recording.entries[entries:]
            self._values.forget_after(made)
            self._repeated_calls = repeated + self._ledger.device_calls - calls
            self._add_call(op, reroute, operands, tensors, result)
        return result

    def _kernel(self, op: Op, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Kernel | None:
        """The kernel that the dispatcher would run, or None if the recorder does not follow this op's inner calls."""
        table = self._installation.router.resolver.table(op)
        composite = table.composite(op)
        if not op.name.startswith("aten::") or op.name in _ALLOCATING or any(held_by(x) is None for x in tensors):
            return None
        if len(op.returned) > 1 and any(form.name in self._backend.uncallable for form in op.variants):
            return None
        if stand_ins := [type(tensor) for tensor in tensors if not is_plain(tensor)]:
            serve = functools.partial(stand_ins[0].__torch_dispatch__, op.overload, stand_ins)
            return None if op.written or _is_view(op) else lambda *args, **kwargs: serve(args, kwargs)
        if _is_view(op):
            return hooks.kernel_at(op, composite) if composite == dispatch.IMPLICIT else None
        if hook := self._installation.kernels.get(op):
            return hook
        if op in table.own:
            return hooks.backend_kernel(table.key, Call(self._backend, op, args, kwargs))
        if composite is None:
            self.refusals.append(f"the backend has no kernel for {op}")
        return None if composite is None else functools.partial(self._boxing, op, hooks.kernel_at(op, composite))

    def _boxing(self, op: Op, composite: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        """Call a composite such that its `out=` call gets the same Python numbers, as it does when C++ calls it.

        Python can pass some ops a number only as a CPU tensor, which would match other rules.
        """
        boxed, outer = _boxed(op, args), self._numbers
        self._numbers = {id(box): given for box, given in zip(boxed, args, strict=True) if box is not given}
        try:
            return composite(*boxed, **kwargs)
        finally:
            self._numbers = outer

    def _dispatched(self, op: Op) -> Kernel:
        """The op, or for an `out=` kernel that would crash if Python called it, its functional variant and a copy."""
        if len(op.outs) > 1 and op.name in self._backend.uncallable:
            return Call(self._backend, op, (), {}).kernel(results.into_outs)
        return op

    def _is_composite(self, op: Op) -> bool:
        table = self._installation.router.resolver.table(op)
        return op not in table.own and table.composite(op) is not None and not _is_view(op)

    def _check(self, op: Op | None, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Refuse the recording if this op could make later steps depend on data or on random numbers."""
        if not _holds_only_device_tensors(result):
            self.refusals.append(f"{op or 'a kernel'} reads a value back")
        elif op is not None and not op.name.startswith("aten::"):
            self.refusals.append(f"{op} is not PyTorch's own")
        elif op is not None and op.is_random and not self._is_composite(op):
            self.refusals.append(f"{op} is random")
        elif op is not None and op.has_tag(torch.Tag.dynamic_output_shape) and not _has_no_mask(op, args):
            self.refusals.append(f"data decides the shape of {op}")

    # Adding steps.

    def _add_step(self, kind: Kind, kernel: Kernel | None, operands: Any, made: Any, writes: Any = None) -> None:
        self.recording.steps.append(Step(kind, kernel, operands[0], operands[1], made, writes))

    def _add_directly(self, op: Op, operands: Any, result: Any) -> bool:
        """Add an allocation or a view, which needs no more than its layout to be made again."""
        if op.name in _ALLOCATING and is_plain(result):
            self._add_step(Kind.ALLOCATION, None, ((), {}), self._values.add(result, Kind.ALLOCATION))
            return True
        return _is_view(op) and self._add_views(None if op.is_in_place else op, operands, result)

    def _add_views(self, kernel: Kernel | None, operands: Any, result: Any) -> bool:
        source = operands[0][0]
        if type(source) is not Value or not all(self._can_view(source.owner, each) for each in tensors_in([result])):
            return False
        views = map_tensors(functools.partial(self._values.add, kind=Kind.VIEW, base=source.owner), result)
        self._add_step(Kind.VIEW, kernel, operands, views)
        return True

    def _can_view(self, base: Value, tensor: Tensor) -> bool:
        old, new = base.layout, self._values.layout(tensor)
        if old.buffer is None or (old.buffer, old.dtype) != (new.buffer, new.dtype):
            return False
        if old.offset is None or new.offset is None:
            return False
        return self._backend.viewer(old.offset, new.shape, new.stride, new.offset) is not None

    def _add_launch(self, kernel: Kernel, op: Op | None, operands: Any, tensors: list[Tensor], result: Any) -> None:
        given = list(values_in((*operands[0], *operands[1].values())))
        if any(not tensor.is_cpu and self._values.find(tensor, thoroughly=True) is None for tensor in tensors):
            return self.keep_the_call("a kernel reshapes its argument")
        views = []

        def as_result(tensor: Tensor) -> Value | None:
            if self._values.find(tensor):
                return None
            buffer = self._values.layout(tensor).buffer
            base = next((value.owner for value in given if buffer and value.layout.buffer == buffer), None)
            if base is None:
                return self._values.add(tensor, Kind.LAUNCH)
            if self._can_view(base, tensor):
                views.append(self._values.add(tensor, Kind.VIEW, base))
            else:
                self.keep_the_call("a kernel returns a view that only the backend can make")
            return None

        writes, is_copy = None, op is not None and op.family in _COPYING
        if op is not None:
            arguments = dict(zip(op.positional, operands[0], strict=False)) | operands[1]
            writes = list(values_in(map(arguments.get, ["dst"] if is_copy else op.written)))
        made = map_tensors(as_result, result)
        self.recording.steps.append(Step(Kind.LAUNCH, kernel, operands[0], operands[1], made, writes, is_copy))
        if views:
            self._add_step(Kind.VIEW, None, ((), {}), views)

    def _add_call(self, op: Op, reroute: Reroute | None, operands: Any, tensors: list[Tensor], result: Any) -> None:
        on_device = [tensor for tensor in tensors if not tensor.is_cpu]
        for tensor, value in zip(on_device, values_in((*operands[0], *operands[1].values())), strict=False):
            if value.layout.buffer not in (None, self._values.layout(tensor).buffer):
                self.refusals.append(f"{op} gives a tensor other memory")
        context = reroute and (reroute.backend, reroute.strict, tuple(reroute.steps))
        made = map_tensors(
            lambda each: None if self._values.find(each, True) else self._values.add(each, Kind.CALL), result
        )
        self._add_step(Kind.CALL, functools.partial(_within, context, self._dispatched(op)), operands, made)
        for tensor in (*tensors, *tensors_in([result])):
            if (held := held_by(tensor)) is not None and held is not tensor and self._values.find(held, True) is None:
                self._add_step(
                    Kind.CALL, held_by, ((self._as_value(tensor),), {}), self._values.add(held, Kind.CALL), []
                )

    # Replacing tensors with their values.

    def _as_values(self, nested: Any) -> Any:
        return map_tensors(self._as_value, nested) if tensors_in([nested]) else nested

    def _as_value(self, tensor: Tensor) -> Value | Tensor | None:
        # Store a CPU tensor as a constant. No input is on the CPU and nothing is read back, so its values cannot
        # change.
        if tensor.is_cpu:
            return self.unrecorded(Tensor.clone, (tensor,), {})
        if value := self._values.find(tensor):
            return value
        if not door.is_constant(tensor):
            self.keep_the_call("a tensor comes from neither an input nor a step")
            return None
        value = self._values.add(tensor, Kind.CONSTANT)
        value.constant = tensor
        return value


def _within(context: Any, op: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Dispatch an op with the reroute's stack of steps restored to what it was when the op was recorded."""
    outer, this_thread.reroute = this_thread.reroute, context and Reroute(*context)
    try:
        with dispatch.no_torch_function():
            return op(*args, **kwargs)
    finally:
        this_thread.reroute = outer


def _boxed(op: Op, args: Args) -> Args:
    return args if op.takes_numbers else op.box_numbers(args)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else memory.version_of(tensor)


@functools.cache
def _is_view(op: Op) -> bool:
    return op.is_view or op.family == "_unsafe_view" or torch.Tag.inplace_view in op.overload.tags


def _holds_only_device_tensors(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return all(map(_holds_only_device_tensors, result))
    return result is None or (isinstance(result, Tensor) and not result.is_cpu)


def _has_no_mask(op: Op, args: Args) -> bool:
    """Whether the call is `index` with no mask. Only masks make that op's output shape depend on data."""
    return op.family == "index" and all(each.dtype not in (torch.bool, torch.uint8) for each in tensors_in(args[1:2]))
