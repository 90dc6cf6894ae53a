"""Planners: the functions that this backend registers as `Kind.KERNEL` in the table of implementations.

A planner takes the queue and its op's arguments in schema order, with a meta tensor in place of each device tensor. It
does all the work that depends only on the plan's key, and returns a function that takes the real arguments, allocates
and launches. It raises `Unservable` for a call that it does not support or that might be invalid, so that the op's
other routes can raise PyTorch's own error.

A replay repeats only that function's allocations and launches. Any other work that each call needs must be inside a
`door.launch`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim import kernels
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.backends.dlprim.kernels.template import TYPES, example
from autoshim.dispatch import implementations
from autoshim.dispatch.implementations import Implementation, Kind, implements
from autoshim.errors import Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.routing.routes import results

Planner = Callable[..., Kernel]

_REASON = "Avoids a missing, wrong or slow kernel, with autoshim's own in OpenCL."

#: `@implements`, for a planner.
kernel = functools.partial(implements, backend="dlprim", kind=Kind.KERNEL, reason=_REASON)


@functools.cache
def records() -> dict[Op, Implementation]:
    """The table's kernels for this backend. An `out=` overload that has none gets that of its functional variant."""
    implementations.load(kernels)
    listed = (each for entries in implementations.TABLE.values() for each in entries if each.kind == Kind.KERNEL)
    own = {op: each for each in listed if each.backend == "dlprim" and (op := ops.find(each.op))}
    return {form: own[op] for op in own for form in op.variants if form.outs and form.functional is op} | own


def plan(queue: Queue, call: Call) -> Kernel:
    """A kernel for calls like this one."""
    op, record, device = call.op, records()[call.op], call.device
    if record.op != op.name:
        functional = call.as_functional()
        require(all(out.device == device for out in call.tensors(op.outs)) and functional is not None)
        return results.through_functional(call, plan(queue, functional))  # type: ignore[arg-type]
    for tensor in tensors_in(call.arguments.values()):
        require(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided)
        if tensor.is_cpu:
            require(tensor.dim() == 0 and not tensor.is_complex() and (op.is_pointwise or "values" in op.defaults))
        else:
            require(tensor.device == device and tensor.dtype in TYPES and (tensor.numel() or op.family == "cat"))
    run = record.kernel(queue, *(map_tensors(_without_data, value) for value in call.arguments.values()))
    return op.with_defaults(run, by_position=True)


def _without_data(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu else example(tensor.shape, tensor.dtype, tensor.stride())


def require(condition: object) -> None:
    if not condition:
        raise Unservable("the kernel is not for this call")


def require_float32(*tensors: Tensor | None) -> None:
    require(all(tensor is None or tensor.dtype == torch.float32 for tensor in tensors))


def require_floats(first: Tensor, *others: Tensor | None) -> None:
    """Decline unless the tensors have one floating dtype."""
    require(first.is_floating_point() and all(other is None or other.dtype == first.dtype for other in others))


def require_writable(tensor: Tensor) -> None:
    """Decline if two of the tensor's elements may share memory."""
    require(not tensor.is_cpu)
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        require(size == 1 or stride > reach)
        reach += stride * (size - 1)


def axis(dim: int, tensor: Tensor) -> int:
    require(-tensor.dim() <= dim < tensor.dim())
    return dim % tensor.dim()
