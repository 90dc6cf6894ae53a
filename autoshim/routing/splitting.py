"""Serving a call in pieces along a batch axis, when it runs out of memory or passes the limit on a tensor's size."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshim.backends.base import require_fit
from autoshim.ops import families
from autoshim.ops.call import Call, broadcast_shape, tensors_in
from autoshim.routing import advice
from autoshim.routing.routes import results

_SMALL = 1 << 18  # Calls with fewer elements than this cannot fill a device, so they skip the check.

#: Ops that treat each item of their first axis by itself, with the arguments that have that axis.
_BATCHED = {
    **dict.fromkeys(families.names("bmm baddbmm"), ("self", "mat2", "batch1", "batch2")),
    **dict.fromkeys(families.names("convolution convolution_overrideable"), ("input",)),
    **dict.fromkeys(families.names("native_layer_norm native_group_norm"), ("input",)),
    **dict.fromkeys(families.names("grid_sampler_2d grid_sampler_3d"), ("input", "grid")),
    **dict.fromkeys(families.names("mm im2col col2im"), ("self",)),
    "_cdist_forward": ("x1", "x2"),
    "addmm": ("mat1",),
}
_IMAGES = ("upsample_", "_upsample_", "avg_pool", "_adaptive_avg_pool", "max_pool", "reflection_pad", "replication_pad")


class Axis(NamedTuple):
    """An axis along which a call can be cut with no change to any value."""

    length: int
    of_inputs: dict[str, int]  #: The axis's dim in each argument that has it.
    of_results: int


def is_large(call: Call) -> bool:
    return largest(call) >= _SMALL


def largest(call: Call) -> int:
    """The most elements in any tensor of a call. Results are estimated only where they can exceed the inputs."""
    arguments, family = call.arguments, call.op.family
    sizes = [tensor.numel() for tensor in tensors_in(arguments.values()) if not tensor.is_cpu]
    if not call.op.outs and call.op.is_pointwise and sizes[1:]:
        sizes.append(math.prod(broadcast_shape(call.inputs) or ()))
    elif family in ("embedding", "index_select") and call.inputs[0].numel():
        table, index = call.inputs[:2]
        sizes.append(table.numel() // (table.shape[arguments.get("dim", 0)] if table.dim() else 1) * index.numel())
    elif family == "convolution_overrideable" and call.inputs[0].numel():
        image, weight = call.inputs[:2]
        pixels, step = image.numel() // image.shape[1], math.prod(arguments["stride"])
        is_transposed = arguments["transposed"]
        sizes.append(
            pixels * weight.shape[1] * arguments["groups"] * step if is_transposed else pixels * len(weight) // step
        )
    elif family == "full":
        sizes.append(math.prod(arguments["size"]))
    return max(sizes, default=0)


def require_within_limits(call: Call) -> None:
    """Refuse an oversized call, since a kernel that allocates its own result would overflow the size silently."""
    limit, count = call.backend.max_tensor_size, largest(call)
    require_fit(count, limit, "elements")
    if count > max((tensor.numel() for tensor in tensors_in(call.arguments.values())), default=0):  # The result.
        dtype = call.arguments.get("dtype") or (call.operands[0].dtype if call.operands else torch.get_default_dtype())
        require_fit(count * dtype.itemsize, limit, "bytes")


def batch_axis(call: Call) -> Axis | None:
    op, arguments = call.op, call.arguments
    if op.is_random or op.written - {*op.outs} or not op.returned or op.functional is None or not call.inputs:
        return None
    if any(out is each for out in call.tensors(op.outs) for each in call.inputs):
        return None  # An op in place that fails part of the way would leave its operand changed.
    shapes = {name: arguments[name].shape for name in op.tensor_inputs if isinstance(arguments[name], Tensor)}
    if len(shapes) != len(call.inputs):
        return None
    if op.is_pointwise:
        shape = broadcast_shape(call.inputs) or ()
        axis = next((axis - len(shape) for axis, size in enumerate(shape) if size > 1), 0)
        having = [name for name, each in shapes.items() if len(each) >= -axis > 0 and each[axis] > 1]
        return Axis(shape[axis], dict.fromkeys(having, axis), axis) if having else None
    first = call.inputs[0].shape
    if op.is_reduction or op.family in ("_softmax", "_log_softmax", "cumsum", "cumprod", "sort", "topk"):
        dim = arguments.get("dim")
        dims = [each % len(first) for each in ([dim] if isinstance(dim, int) else dim or ()) if first]
        axis = next((axis for axis in range(min(dims, default=0)) if first[axis] > 1), -1)
        return Axis(first[axis], {"self": axis}, axis) if axis >= 0 else None
    if op.family.startswith(_IMAGES) and not op.family.endswith("_backward"):
        axis = int(first[0] == 1 and len(first) > 3)  # The channels are a batch too.
        return Axis(first[axis], {"self": axis}, axis) if first[axis] > 1 else None
    names = [name for name in _BATCHED.get(op.family, ()) if name in shapes]
    length = shapes[names[0]][0] if names and shapes[names[0]] else 0
    unbatched = len(arguments.get("normalized_shape") or ()) >= len(first) or (op.family == "addmm" and len(first) > 1)
    is_alike = len({(len(shapes[name]), shapes[name][:1]) for name in names}) == 1
    has_a_batch = len(first) > {"_cdist_forward": 2, "im2col": 3, "col2im": 2}.get(op.family, 0)
    can_split = length > 1 and is_alike and has_a_batch and not unbatched
    return Axis(length, dict.fromkeys(names, 0), 0) if can_split else None


def in_pieces(call: Call, axis: Axis) -> Any:
    """Fill the results a piece at a time. The pieces shrink until they fit."""
    functional, whole = call.as_functional(), call.tensors(call.op.outs)
    assert functional is not None
    start, step, is_last_try = 0, (axis.length + 1) // 2, False
    call.backend.release_memory(call.device)
    while start < axis.length:
        count = min(step, axis.length - start)
        try:
            whole = _fill(whole, _piece(functional, axis, start, count), axis, start)
            start, is_last_try = start + count, False
            continue
        except Exception as error:
            if is_last_try or not advice.is_out_of_memory(error, call.backend):
                raise
        call.backend.release_memory(call.device)
        step, is_last_try = (step + 1) // 2, step == 1
    return tuple(whole) if len(whole) > 1 else whole[0]


def _fill(whole: list[Tensor], piece: Call, axis: Axis, start: int) -> list[Tensor]:
    parts = tensors_in([piece.run()])
    whole = whole or [part.new_empty(_with_length(part, axis)) for part in parts]
    for each, part in zip(whole, parts, strict=True):
        if list(each.shape) != (shape := _with_length(part, axis)):  # An `out=` may be empty.
            each.resize_(shape)
    count = parts[0].shape[axis.of_results]
    results.deliver([each.narrow(axis.of_results, start, count) for each in whole], parts)
    return whole


def _piece(call: Call, axis: Axis, start: int, count: int) -> Call:
    changes: dict[str, Any] = {
        name: call.arguments[name].narrow(dim, start, count) for name, dim in axis.of_inputs.items()
    }
    return call.replace(**changes, **({"N": count} if "N" in call.arguments else {}))


def _with_length(piece: Tensor, axis: Axis) -> list[int]:
    shape = [*piece.shape]
    shape[axis.of_results] = axis.length
    return shape
