"""What a call would return, found without its data. A route must not accept a call that the CPU would refuse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshim._torch import subclass
from autoshim._torch.dispatch import Kernel
from autoshim.errors import Unservable
from autoshim.ops import families
from autoshim.ops.call import Call, broadcast_shape, map_tensors

Dtypes = tuple[torch.dtype | None, ...]


def in_result_dtypes(call: Call, compute: Kernel) -> Kernel:
    """A kernel that casts what `compute` returns to the dtypes which a functional call like this one gives."""
    dtypes = result_dtypes(call)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = compute(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(_cast(item, dtype) for item, dtype in zip(result, dtypes, strict=True))
        return _cast(result, dtypes[0])

    return kernel if dtypes else compute


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return value if dtype is None or value is None or value.dtype == dtype else value.to(dtype)


def result_dtypes(call: Call) -> Dtypes:
    """The dtype of each result, or () if that is unknown. Raises `Unservable` if the call is invalid."""
    op = call.op
    if op.has_tag(torch.Tag.dynamic_output_shape) or op.has_tag(torch.Tag.data_dependent_output):
        return ()
    if op.name in families.DEVICE_ONLY:  # PyTorch has checked the call, and their meta kernels fail without a bias.
        return ()
    # Skip ops whose meta kernels are slow or need data. Their formulas do their own checks and casts.
    if op.family in ("lstm", "gru", "istft", "scaled_dot_product_attention") or op.name == "torchvision::nms":
        return ()
    if op.family in ("native_layer_norm", "native_batch_norm") and len({tensor.dtype for tensor in call.inputs}) == 1:
        return (call.inputs[0].dtype,) * 3  # The meta kernel gives CUDA's float32 statistics, and not the CPU's.
    if op.name in families.MUST_BE_OVERRIDDEN and len({tensor.dtype for tensor in call.inputs}) == 1:
        return (call.inputs[0].dtype,) * len(op.returned)  # A backend's convolution has no meta kernel.
    if op.family in families.PRODUCTS and len({tensor.dtype for tensor in call.inputs}) > 1:
        raise Unservable("a product does not promote its operands")
    if op.is_pointwise:
        shape = broadcast_shape(call.inputs)
        if shape is None or (op.is_in_place and shape != call.inputs[0].shape):
            raise Unservable("the shapes do not broadcast")
    # If sizes do not matter, run the call on tiny CPU tensors. Meta kernels are lax about dtypes, and slow to load.
    is_simple = op.is_pointwise or op.is_reduction or op.family == "flip"
    sizes_matter = not is_simple or "k" in op.defaults or "correction" in op.defaults
    dummy = _without_data if sizes_matter or op.is_random else _miniature
    changes: dict[str, Any] = {"device": torch.device("meta")} if "device" in call.arguments else {}
    try:
        with subclass.no_torch_dispatch():  # The program's dispatch modes must not see the op a second time.
            changes |= {name: map_tensors(dummy, call.arguments[name]) for name in op.tensor_inputs}
            result = call.replace(**changes).run()
    except NotImplementedError as error:
        if dummy is _miniature:
            raise Unservable(f"the CPU does not implement it: {error}") from error
        return ()  # There is no meta kernel.
    except Exception as error:
        if not op.name.startswith("aten::"):  # A library's meta kernel also raises where the shape depends on the data.
            return ()
        raise Unservable(f"the call looks invalid: {error}") from error
    return tuple(getattr(item, "dtype", None) for item in (result if isinstance(result, tuple) else (result,)))


def _miniature(tensor: Tensor) -> Tensor:
    return torch.ones([min(size, 1) for size in tensor.shape], dtype=tensor.dtype, device="cpu")


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
