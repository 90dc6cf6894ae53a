"""The plan for a call, and the cache of plans.

A plan is the kernel that serves one kind of call. It is made at the first such call, by handing the original kernel to
each of the op's layers in turn. A layer with nothing to do returns the kernel that it was given, so a later call pays
only for the layers that it needs.

**The key holds all of a call but the data in its tensors:** each tensor's class, dtype, sizes, strides, device and
`requires_grad`; every other argument; the default dtype; and grad and inference mode. A layer may decide by these and
by nothing else, and it may not keep the call. To change a dtype or a shape, it dispatches the op again.

The float scalars of arithmetic ops are the exception. They are bucketed by the thresholds that checks and rules test,
so a changing learning rate still hits the cache.
"""

from __future__ import annotations

import bisect
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch.nn import Parameter

from autoshim._torch import dynamo, overriding
from autoshim._torch.dispatch import Kernel, no_torch_function
from autoshim.ops.call import Call

#: A layer takes a call and the inner kernel, and returns the kernel for all calls with the same key.
Layer = Callable[[Call, Kernel], Kernel]

#: Makes the plan for a call, from its positional and keyword arguments.
Planner = Callable[[tuple[Any, ...], dict[str, Any]], Kernel]

#: Given a call, its new plan and a function that replaces that plan in the cache, returns the kernel to cache for now.
FirstCall = Callable[[tuple[Any, ...], dict[str, Any], Kernel, Callable[[Kernel], None]], Kernel]

MAX_PLANS = 512  #: The most plans cached for each op.
# A call with a longer tensor list is not cached, since a `cat` of ever more tensors would fill the memory.
_MAX_TENSORS = 32

_LARGEST = [torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32)]
_CHECKED_FLOATS = {sign * size for sign in (1, -1) for size in (0, 1, 2**7, 2**8, 2**15, 2**24, *_LARGEST)}


class Level(enum.IntEnum):
    """The order of the layers around a kernel, from the inside out."""

    PATCH = enum.auto()  #: Fixes the backend's views, copies and allocation.
    NATIVE = enum.auto()  #: Sees the calls that the router lets through.
    ROUTER = enum.auto()
    STAND_IN = enum.auto()  #: Takes the calls that make a dtype which the device cannot hold.
    PROGRAM = enum.auto()  #: Sees each call as the program made it.


class PlanCache:
    """The latest plans of each of a backend's ops."""

    def __init__(self) -> None:
        self._by_op: list[OrderedDict[Hashable, Kernel]] = []

    def clear(self) -> None:
        for plans in self._by_op:
            plans.clear()

    def kernel(
        self,
        make_plan: Planner,
        constants: Callable[[], Iterable[float] | None] = lambda: None,
        explain: Callable[[Exception, tuple[Any, ...], dict[str, Any]], Exception] = lambda error, args, kwargs: error,
        on_first_call: FirstCall | None = None,
        has_many_tensors: bool = False,
    ) -> Kernel:
        """A kernel that serves each call of one op by its plan.

        For an arithmetic op, `constants` returns the numbers that its rules test, and is called once. `explain` takes
        an error from the plan, and returns the error to raise in its place.
        """
        plans: OrderedDict[Hashable, Kernel] = OrderedDict()
        bounds: Sequence[float] | None = None
        is_first, find_key = True, _remembering_key_of() if has_many_tensors else key_of

        def hook(*args: Any, **kwargs: Any) -> Any:
            key = find_key(args, kwargs, bounds)
            try:
                return (plans.get(key) or new_plan(key, args, kwargs))(*args, **kwargs)
            except Exception as error:
                # Raise without binding the new error to a variable. That would make a reference cycle, which keeps the
                # call's temporaries alive.
                raise explain(error, args, kwargs).with_traceback(error.__traceback__) from error.__cause__

        def replace(key: Hashable, plan: Kernel) -> None:
            if key in plans:
                plans[key] = plan

        def new_plan(key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
            nonlocal bounds, is_first
            if is_first:
                named = constants()
                bounds, is_first = None if named is None else sorted(_CHECKED_FLOATS.union(named)), False
                key = key_of(args, kwargs, bounds)
                self._by_op.append(plans)
            if overriding.is_among((*args, *kwargs.values())):
                return functools.partial(overriding.on_plain_tensors, hook)
            with no_torch_function():
                plan = make_plan(args, kwargs)
                if key is not None and on_first_call is not None:
                    plan = on_first_call(args, kwargs, plan, functools.partial(replace, key))
            if key is not None:
                plans[key] = plan
                if len(plans) > MAX_PLANS:
                    plans.popitem(last=False)
            return plan

        return hook


def as_one_launch(plan: Kernel) -> Kernel:
    """Mark a composite's plan as a single launch, which a replay could not make faster."""
    vars(plan)["is_one_launch"] = True
    return plan


def key_of(args: Iterable[Any], kwargs: dict[str, Any], bounds: Sequence[float] | None = None) -> Hashable:
    """The plan cache's key for a call, or None if it cannot be cached. Every hook calls this, so it must be fast."""
    parts: list[Any] = [get_default_dtype(), is_grad_enabled(), is_inference_mode_enabled()]
    if kwargs:
        parts += kwargs
        args = (*args, *kwargs.values())
    try:
        for value in args:
            kind = type(value)
            if kind is Tensor or kind is Parameter:
                layout = value.is_contiguous() or value.stride()
                parts += value.dtype, value.shape, layout, value.get_device(), value.requires_grad
            elif kind is list and (not value or type(value[0]) is int):
                parts.append((*value,))
            elif kind is float and not value:  # 0.0 equals -0.0, but `x / 0.0` does not equal `x / -0.0`.
                parts += kind, repr(value)
            elif kind is float and bounds:
                parts += kind, bisect.bisect(bounds, value), value in bounds, value.is_integer(), value != value
            else:  # Include the type, since `True == 1 == 1.0`.
                parts += kind, value if kind in _HASHABLE else _key_of_other(value, bounds)
    except (TypeError, RuntimeError):  # A long list, a symbolic size, or a layout without strides.
        return None
    return tuple(parts)


def _remembering_key_of() -> Callable[..., Hashable]:
    """`key_of` for calls that pass hundreds of tensors. It tests in C++ whether they match those of the last call."""
    last: tuple[Hashable, Hashable, Callable[..., bool]] = None, None, bool

    def find_key(args: tuple[Any, ...], kwargs: dict[str, Any], bounds: Sequence[float] | None) -> Hashable:
        nonlocal last
        modes, (last_modes, last_key, matches) = key_of((), kwargs), last
        if modes == last_modes and matches(*args):
            return last_key
        key = key_of(args, kwargs, bounds)
        if key != last_key and not kwargs and {Tensor, Parameter}.issuperset(map(type, args)):
            last = modes, key, dynamo.layout_check(args)
        return key

    return find_key


_HASHABLE = frozenset(
    {bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


def _key_of_other(value: Any, bounds: Sequence[float] | None) -> Hashable:
    if issubclass(type(value), torch.Generator):  # `isinstance` runs Python code of torch's, which Dynamo would trace.
        return value.device
    if isinstance(value, Tensor):  # A tensor subclass. A wrapper adds its `_plan_key`.
        with no_torch_function():
            sizes, strides = value.shape, value.layout == torch.strided and value.stride()
            hash((sizes, strides))
            return value.dtype, sizes, strides, value.device, value.requires_grad, getattr(value, "_plan_key", None)
    # An arithmetic op's long lists, such as an optimizer's, are cached too.
    is_kept = isinstance(value, list | tuple) and (len(value) <= _MAX_TENSORS or bounds)
    key = key_of(value, {}, bounds) if is_kept else None
    if key is None:
        raise TypeError
    return key
