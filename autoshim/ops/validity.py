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

# The CPU's kernels for these do not check their requirements, and run past the end of a buffer.
_TRUSTED_BY_THE_CPU = families.names("lu_unpack segment_reduce")

#: Ops that need a hook only to be checked. The CPU has kernels for them, and other devices build them from laxer ops.
LAX_COMPOSITES = "addr", "addr.out", "addr_"

_BATCH_NORMS = "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"


def looks_invalid(call: Call) -> bool:
    return not all(holds(call) for holds in _BY_FAMILY.get(call.op.family, ()))


def require_safe_on_the_cpu(call: Call) -> None:
    if call.op.family in _TRUSTED_BY_THE_CPU and looks_invalid(call):
        raise RuntimeError(f"The shapes of the tensors do not match in {call}")


def _required_by(*names: str) -> Callable[[Requirement], Requirement]:
    def register(requirement: Requirement) -> Requirement:
        for family in names:
            _BY_FAMILY[family].append(requirement)
        return requirement

    return register


def _expands(shape: Sequence[int], to: Sequence[int]) -> bool:
    return broadcast_sizes([shape, to]) == tuple(to)


def _fit(call: Call, names: Sequence[str], dtype: torch.dtype) -> bool:
    """Whether PyTorch can convert the numbers among the named arguments to a dtype."""
    if dtype == torch.bool or dtype.is_complex:
        return True
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    lowest = limits.min if dtype.is_signed else -limits.max  # A negative number wraps around.
    numbers = map(call.arguments.get, names)
    return all(lowest <= x <= limits.max for x in numbers if isinstance(x, int | float) and math.isfinite(x))


@_required_by("_softmax_backward_data", "_log_softmax_backward_data")
@_required_by(*families.PRODUCTS, "convolution_overrideable", "linalg_cross", "_cdist_forward", "heaviside")
@_required_by("grid_sampler_2d", "grid_sampler_3d", "index_reduce", "nll_loss_forward", "nll_loss2d_forward")
def _has_one_dtype(call: Call) -> bool:
    return "out_dtype" in call.arguments or len({tensor.dtype for tensor in call.operands}) == 1


@_required_by("native_layer_norm", "native_group_norm", *_BATCH_NORMS)
def _has_weights_of_its_dtype_or_float32(call: Call) -> bool:
    """Batch norm's running statistics are left out: CUDA converts them."""
    tensor, dtypes = call.inputs[0], {each.dtype for each in call.tensors(("weight", "bias"))}
    return dtypes <= {tensor.dtype} or (dtypes == {torch.float32} and tensor.itemsize < 4)


@_required_by(*_BATCH_NORMS)
def _updates_a_float_for_each_channel(call: Call) -> bool:
    channels, statistics = call.inputs[0].shape[1:2], call.tensors(call.written & {"running_mean", "running_var"})
    return all(each.is_floating_point() and (each.numel(),) == channels for each in statistics)


@_required_by("native_dropout", "huber_loss")
def _has_no_integer_input(call: Call) -> bool:
    tensor = call.inputs[0]
    return tensor.is_floating_point() or tensor.is_complex() or call.arguments.get("train") is False


@_required_by("hardtanh")
def _has_no_bool_input(call: Call) -> bool:
    return call.inputs[0].dtype != torch.bool


@_required_by("cumsum", "cumprod", "mean")
def _writes_the_dtype_asked_for(call: Call) -> bool:
    dtype = call.arguments.get("dtype")
    return dtype is None or all(each.dtype == dtype for each in call.tensors(call.op.written))


@_required_by("gather", "aminmax")
def _writes_the_dtype_of_its_input(call: Call) -> bool:
    return all(each.dtype == call.inputs[0].dtype for each in call.tensors(call.op.outs))


@_required_by("fill", "masked_fill", "index_fill", "index_add", "scatter", "constant_pad_nd", "threshold")
@_required_by("hardshrink", "addmv", "addr")
def _has_numbers_in_range(call: Call) -> bool:
    """The numbers fit the tensor's dtype. `clamp` and the `alpha` of `add` are left out: CUDA keeps them in float32."""
    dtype = call.common_dtype if call.op.family == "addr" else call.inputs[0].dtype
    return _fit(call, ("value", "alpha", "beta", "threshold", "lambd"), dtype)


@_required_by("addmm", "addbmm", "baddbmm")
def _has_factors_in_range(call: Call) -> bool:
    dtype = call.inputs[0].dtype
    return _fit(call, ("alpha", "beta"), torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype)


@_required_by("addr")
def _scales_integers_by_integers(call: Call) -> bool:
    has_floats = any(isinstance(call.arguments[name], float) for name in ("alpha", "beta"))
    return not has_floats or call.common_dtype.is_floating_point or call.common_dtype.is_complex


@_required_by("pow")
def _has_an_exponent_in_range(call: Call) -> bool:
    dtype = call.inputs[0].dtype
    return dtype not in (torch.float16, torch.bfloat16) or _fit(call, ("exponent",), dtype)


@_required_by("linspace", "logspace")
def _has_ends_in_range(call: Call) -> bool:
    dtype = call.arguments["out"].dtype if call.op.outs else call.arguments["dtype"]
    return dtype is None or call.arguments["steps"] < 2 or _fit(call, ("start", "end"), dtype)


@_required_by("masked_fill")
def _has_a_mask_and_one_value(call: Call) -> bool:
    tensor, mask, value = (call.arguments[name] for name in ("self", "mask", "value"))
    if mask.dtype != torch.bool or (isinstance(value, Tensor) and value.dim()):
        return False
    return not call.op.is_in_place or _expands(mask.shape, tensor.shape)


@_required_by("index_add", "index_copy", "index_fill", "index_reduce")
def _has_an_integer_index(call: Call) -> bool:
    dtype = call.arguments["index"].dtype
    return dtype == torch.int64 or (dtype == torch.int32 and call.op.family in ("index_add", "index_reduce"))


@_required_by("index_add", "index_reduce")
def _has_a_source_of_its_rank(call: Call) -> bool:
    return call.arguments["source"].dim() == call.arguments["self"].dim()


@_required_by("index_select")
def _has_a_vector_of_indices(call: Call) -> bool:
    return call.arguments["index"].dim() < 2


@_required_by("index_select", "sort")
def _has_its_dim(call: Call) -> bool:
    rank = max(call.inputs[0].dim(), 1)
    return -rank <= call.arguments["dim"] < rank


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


@_required_by("addmv", "addmm", "baddbmm", "addr")
def _has_no_larger_addend(call: Call) -> bool:
    addend, first, second = (each.shape for each in call.inputs)
    shape = first + second if call.op.family == "addr" else first[:-1] + second[1:][-1:]
    return addend == shape or (not call.op.is_in_place and _expands(addend, shape))


@_required_by("searchsorted")
def _has_a_whole_sorter(call: Call) -> bool:
    sorter = call.arguments["sorter"]
    return sorter is None or sorter.shape == call.arguments["sorted_sequence"].shape


@_required_by("multinomial")
def _draws_exact_indices(call: Call) -> bool:
    has_int64_out = all(each.dtype == torch.int64 for each in call.tensors(call.op.outs))
    return has_int64_out and math.prod(call.inputs[0].shape[-1:]) <= 2**24


@_required_by("lu_unpack")
def _has_pivots_for_each_matrix(call: Call) -> bool:
    lu, pivots = (each.shape for each in call.inputs)
    if not call.arguments["unpack_pivots"] or len(lu) < 2:
        return True
    return pivots[:-1] == lu[:-2] and (0 in lu or pivots[-1:] == (min(lu[-2:]),))


@_required_by("segment_reduce")
def _has_segments_for_each_row(call: Call) -> bool:
    data, bounds = call.inputs[0], call.tensors(("lengths", "offsets"))
    return all(math.prod(each.shape[:-1]) >= math.prod(data.shape[: each.dim()][:-1]) for each in bounds)


@_required_by("convolution_overrideable", "im2col")
def _has_a_proper_window(call: Call) -> bool:
    return min(call.arguments["dilation"], default=1) > 0 and min(call.arguments["padding"], default=0) >= 0
