"""The reshape route: the same op on the same values, laid out in a way that the device's kernel accepts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.errors import Unservable
from autoshim.ops import families
from autoshim.ops.call import Call, broadcast_shape, map_tensors
from autoshim.policy import Rule
from autoshim.routing.routes import variants
from autoshim.routing.routes.variants import Variant


def plan(call: Call, rule: Rule) -> Kernel:
    return variants.plan(call, rule, lambda functional: _variants(functional, rule))


def _variants(call: Call, rule: Rule) -> Iterator[Variant]:
    """Yield equivalent calls with other layouts, from the cheapest to the most costly."""
    call = _with_positive_dims(call)
    # A rule without conditions does not say which change would help, so it gets them all.
    if rule.conditions:
        yield call, _unchanged
    if call.op.is_pointwise:
        call = _with_scalars_lifted(call)
        if rule.conditions:
            yield call, _unchanged
    call = _with_inputs(call, Tensor.contiguous)
    if rule.conditions:
        yield call, _unchanged
    op = call.op
    if op.is_pointwise:
        yield from _pointwise(call)
    elif op.is_reduction:
        yield _reduction(call)
    elif op.family in families.ALONG_A_DIM:
        yield _along_a_dim(call)
    elif op.family in families.TRAILING_AXES:
        yield _one_batch_axis(call, families.TRAILING_AXES[op.family])
    elif op.family == "flip":
        yield _flip(call)
    yield call, _unchanged


def _unchanged(result: Any) -> Any:
    return result


def _with_inputs(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    def on_device(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else change(tensor)

    return call.replace(**{name: map_tensors(on_device, call.arguments[name]) for name in call.op.tensor_inputs})


def _results_as(shape_of: Callable[[Tensor], Sequence[int]]) -> Callable[[Any], Any]:
    return lambda result: map_tensors(lambda tensor: tensor.reshape(tuple(shape_of(tensor))), result)


def _with_positive_dims(call: Call) -> Call:
    inputs = call.inputs
    rank = max(call.rank if call.op.family == "cat" or not inputs else inputs[0].dim(), 1)
    changes: dict[str, Any] = {}
    for name in ("dim", "dims"):
        value = call.arguments.get(name)
        if value is not None:
            changes[name] = value % rank if isinstance(value, int) else [dim % rank for dim in value]
    return call.replace(**changes)


def _merged(shape: Sequence[int], roles: Sequence[Any]) -> list[tuple[int, Any]]:
    """Drop the axes of size 1, and merge neighbours that have the same role. Returns each size with its role."""
    axes = [(size, role) for size, role in zip(shape, roles, strict=True) if size != 1]
    return [(math.prod(size for size, _ in run), role) for role, run in itertools.groupby(axes, lambda axis: axis[1])]


def _pointwise(call: Call) -> Iterator[Variant]:
    tensors = [tensor for tensor in call.inputs if not tensor.is_cpu]
    shape = broadcast_shape(tensors) or ()
    padded = {id(tensor): (1,) * (len(shape) - tensor.dim()) + tensor.shape for tensor in tensors}
    axes = _merged(shape, [{key for key, sizes in padded.items() if sizes[i] != 1} for i in range(len(shape))])
    sizes = [size for size, _ in axes] or [1]

    def folded(tensor: Tensor) -> Tensor:
        return tensor.reshape([size if id(tensor) in present else 1 for size, present in axes] or [1])

    restore = _results_as(lambda _: shape)
    yield _with_inputs(call, folded), restore
    yield _with_inputs(call, lambda tensor: _spread(folded(tensor), sizes)), restore


def _with_scalars_lifted(call: Call) -> Call:
    """Move scalar operands to the device. They are cast to the promoted dtype first, to keep the result's dtype."""
    if not call.operands:
        return call
    dtype, device = call.common_dtype, call.device
    changes: dict[str, Any] = {}
    for name in call.operand_names:
        value = call.arguments[name]
        if isinstance(value, Tensor) and not value.is_cpu:
            changes[name] = value.to(dtype) if value.dim() == 0 else value
        elif value is not None:
            number = value.item() if isinstance(value, Tensor) else value
            # float16 would overflow where the kernel, given the number itself, does not: `half * 70000.0`.
            stays = dtype == torch.float16 and call.op.takes_numbers and name != call.op.positional[0]
            changes[name] = float(number) if stays else torch.full((), number, dtype=dtype, device=device)
    return call.replace(**changes)


def _spread(tensor: Tensor, sizes: list[int]) -> Tensor:
    """Broadcast to `sizes` and flatten, an axis at a time so that no copy has a rank above 3."""
    have = list(tensor.shape)
    for axis, size in enumerate(sizes):
        if have[axis] != size:
            tensor = tensor.reshape(math.prod(have[:axis]), 1, math.prod(have[axis + 1 :])).expand(-1, size, -1)
            tensor, have[axis] = tensor.contiguous(), size
    return tensor.reshape(math.prod(sizes))


def _reduction(call: Call) -> Variant:
    tensor, dim = call.arguments["self"], call.arguments.get("dim")
    if dim == [] and call.op.family in ("all", "any"):
        raise Unservable("it reduces no axis")
    whole = dim is None or dim == []
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    keep = call.arguments.get("keepdim")
    shape = [1 if axis in dims else size for axis, size in enumerate(tensor.shape) if keep or axis not in dims]
    axes = _merged(tensor.shape, [axis in dims for axis in range(tensor.dim())])

    def size(part: list[tuple[int, bool]]) -> int:
        return math.prod(length for length, _ in part)

    # Bring the reduced axes together, swapping two neighbours at a time so that no copy has a rank above 4.
    while sum(reduced for _, reduced in axes) > 1:
        i = next(i for i, (_, reduced) in enumerate(axes) if reduced)
        tensor = tensor.reshape(size(axes[:i]), axes[i][0], axes[i + 1][0], size(axes[i + 2 :]))
        tensor = tensor.transpose(1, 2).contiguous()
        axes[i], axes[i + 1] = axes[i + 1], axes[i]
        axes = _merged([length for length, _ in axes], [reduced for _, reduced in axes])
    if whole:
        return call.replace(self=tensor.reshape(tensor.numel())), _results_as(lambda _: shape)
    i = next((i for i, (_, reduced) in enumerate(axes) if reduced), len(axes))
    tensor = tensor.reshape(size(axes[:i]), size(axes[i : i + 1]), size(axes[i + 1 :]))
    return call.replace(self=tensor, dim=1 if isinstance(dim, int) else [1]), _results_as(lambda _: shape)


def _along_a_dim(call: Call) -> Variant:
    dim = call.arguments["dim"]
    if call.op.family == "cat":  # Empty tensors add nothing, and those of shape (0,) may have another rank.
        call = call.replace(tensors=[tensor for tensor in call.inputs if tensor.numel()] or call.inputs)
    shape = call.inputs[0].shape
    before, after = shape[:dim], shape[dim + 1 :]
    listed = call.arguments["index"] if call.op.family.startswith("index_") else None

    def folded(tensor: Tensor) -> Tensor:
        if tensor is listed:
            return tensor.reshape(tensor.numel())
        if tensor is call.arguments.get("value"):
            return tensor
        if (tensor.shape[:dim], tensor.shape[dim + 1 :]) != (before, after):
            raise Unservable("the inputs differ on an axis other than dim")
        return tensor.reshape(math.prod(before), math.prod(tensor.shape[dim : dim + 1]), math.prod(after))

    is_scalar = not (call.arguments["index"].shape if call.op.family == "gather" else shape)
    restore = _results_as(lambda tensor: () if is_scalar else (*before, tensor.shape[1], *after))
    return _with_inputs(call, folded).replace(dim=1), restore


def _one_batch_axis(call: Call, trailing: int) -> Variant:
    batch = call.inputs[0].shape[:-trailing]
    folded = _with_inputs(call, lambda tensor: tensor.reshape(math.prod(batch), *tensor.shape[-trailing:]))
    return folded, _results_as(lambda tensor: batch + tensor.shape[1:])


def _flip(call: Call) -> Variant:
    tensor, dims = call.arguments["self"], call.arguments["dims"]
    axes = _merged(tensor.shape, [axis in dims for axis in range(tensor.dim())])
    if not any(flipped for _, flipped in axes):
        axes = [(1, True), (tensor.numel(), False)]
    folded = tensor.reshape([size for size, _ in axes])
    flipped_axes = [axis for axis, (_, flipped) in enumerate(axes) if flipped]
    return call.replace(self=folded, dims=flipped_axes), _results_as(lambda _: tensor.shape)
