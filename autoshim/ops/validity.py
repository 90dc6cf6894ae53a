"""What PyTorch's CPU and CUDA kernels require of a call, where other backends' kernels and meta kernels are laxer.

The tests run once for each plan, so they look only at its key, and call no op. A call that fails one runs on the CPU,
which raises PyTorch's own error. A call that CUDA accepts must pass, even if the CPU refuses it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autoshim.ops import families
from autoshim.ops.call import Call, broadcast_sizes, tensors_in

Requirement = Callable[[Call], bool]

_BY_FAMILY: defaultdict[str, list[Requirement]] = defaultdict(list)


def looks_invalid(call: Call) -> bool:
    return not all(holds(call) for holds in _BY_FAMILY.get(call.op.family, ()))


def _required_by(*names: str) -> Callable[[Requirement], Requirement]:
    def register(requirement: Requirement) -> Requirement:
        for family in names:
            _BY_FAMILY[family].append(requirement)
        return requirement

    return register


def _expands(shape: Sequence[int], to: Sequence[int]) -> bool:
    return broadcast_sizes([shape, to]) == tuple(to)


@_required_by(*families.PRODUCTS, "convolution_overrideable", "linalg_cross", "_cdist_forward", "heaviside")
@_required_by("grid_sampler_2d", "grid_sampler_3d", "index_reduce", "nll_loss_forward", "nll_loss2d_forward")
def _has_one_dtype(call: Call) -> bool:
    return "out_dtype" in call.arguments or len({tensor.dtype for tensor in call.operands}) == 1


@_required_by("native_layer_norm", "native_group_norm")
def _has_no_narrower_weights(call: Call) -> bool:
    return call.inputs[0].itemsize < 4 or _has_one_dtype(call)


@_required_by("fill", "masked_fill", "index_fill", "index_add", "scatter", "constant_pad_nd", "threshold")
def _has_numbers_in_range(call: Call) -> bool:
    """The numbers fit the tensor's dtype. `clamp` and the `alpha` of `add` are left out: CUDA keeps them in float32."""
    dtype, numbers = call.inputs[0].dtype, map(call.arguments.get, ("value", "alpha", "threshold"))
    if dtype == torch.bool or dtype.is_complex:
        return True
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    lowest = limits.min if dtype.is_signed else -limits.max  # A negative number wraps around.
    return all(lowest <= x <= limits.max for x in numbers if isinstance(x, int | float) and math.isfinite(x))


@_required_by("masked_fill")
def _has_a_mask_and_one_value(call: Call) -> bool:
    tensor, mask, value = (call.arguments[name] for name in ("self", "mask", "value"))
    if mask.dtype != torch.bool or (isinstance(value, Tensor) and value.dim()):
        return False
    return not call.op.is_in_place or _expands(mask.shape, tensor.shape)


@_required_by("index_add", "index_copy", "index_fill", "index_reduce")
def _has_an_integer_index(call: Call) -> bool:
    return call.arguments["index"].dtype in (torch.int64, torch.int32)


@_required_by("index", "_index_put_impl")
def _has_indices_or_masks(call: Call) -> bool:
    allowed = torch.int64, torch.int32, torch.uint8, torch.bool
    return all(index.dtype in allowed for index in tensors_in(call.arguments["indices"]))


@_required_by("flip")
def _has_distinct_dims(call: Call) -> bool:
    dims, rank = call.arguments["dims"], max(call.rank, 1)
    return len({dim % rank for dim in dims if -rank <= dim < rank}) == len(dims)


@_required_by("native_layer_norm")
def _has_the_normalized_shape(call: Call) -> bool:
    (tensor, *weights), shape = call.inputs, tuple(call.arguments["normalized_shape"])
    return bool(shape) and all(each == shape for each in (tensor.shape[-len(shape) :], *(x.shape for x in weights)))


@_required_by("nll_loss_forward", "nll_loss2d_forward")
def _has_a_target_for_each_row(call: Call) -> bool:
    shape, target = call.arguments["self"].shape, call.arguments["target"]
    return target.dtype != torch.bool and (len(shape) < 2 or target.shape == shape[:1] + shape[2:])


@_required_by("binary_cross_entropy")
def _has_matching_target_and_weight(call: Call) -> bool:
    tensor, target, *weights = call.inputs
    return tensor.dtype == target.dtype and all(_expands(weight.shape, tensor.shape) for weight in weights)


@_required_by("addmv", "addmm", "baddbmm")
def _has_no_larger_addend(call: Call) -> bool:
    addend, first, second = call.inputs
    return _expands(addend.shape, first.shape[:-1] + second.shape[1:][-1:])


@_required_by("searchsorted")
def _has_a_whole_sorter(call: Call) -> bool:
    sorter = call.arguments["sorter"]
    return sorter is None or sorter.shape == call.arguments["sorted_sequence"].shape


@_required_by("convolution_overrideable", "im2col")
def _has_a_proper_window(call: Call) -> bool:
    return min(call.arguments["dilation"], default=1) > 0 and min(call.arguments["padding"], default=0) >= 0
