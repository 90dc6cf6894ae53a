"""Getting a kernel's results into the tensors that were given for them."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, copying, native
from autoshim.backends.directml.records import is_window, locate
from autoshim.ops import Op
from autoshim.ops.call import map_tensors

#: These replace several outputs with new tensors and return references to them. When the caller is Python, PyTorch
#: frees those tensors before it reads the references.
UNCALLABLE = frozenset(
    f"aten::{name}"
    for name in (
        *("max.dim_max", "min.dim_min", "sort.values_stable", "topk.values"),
        *("nll_loss_forward.output", "nll_loss2d_forward.output"),
    )
)

# Among the pointwise kernels, these and the backward ones write as if their destination were contiguous.
_IGNORING_STRIDES = ("hardtanh", "sinc")


def guard(op: Op, inner: Kernel) -> Kernel:
    """Give a kernel only destinations that it can write, and move its results to where they belong.

    Some kernels ignore their destination's strides, and none writes a window of 64-bit values exactly. Others point
    their caller's variable at a new tensor, which does nothing for an alias, or for a caller on the far side of a hook.
    """
    positions = {name: position for position, name in enumerate(op.positional)}
    # Where each destination is among the arguments, and where among the results if it is one.
    slots = [
        (positions.get(name, name), op.returned.index(name) if name in op.returned else None) for name in op.written
    ]
    many = len(op.returned) > 1
    heeds_strides = op.is_pointwise and not op.family.endswith("_backward") and op.family not in _IGNORING_STRIDES

    def kernel(*args: Any, **kwargs: Any) -> Any:
        pending = []
        for slot, index in slots:
            wanted = given = kwargs[slot] if isinstance(slot, str) else args[slot]
            if wanted is None or (wanted.is_cpu and op.family == "_index_put_impl"):  # That one manages.
                continue
            if wanted.is_cpu:  # The kernel would abort.
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} writes to the CPU")
            if isinstance(slot, str) and not wanted.numel():
                _size_outputs(op, args, kwargs)
            if not _is_writable(wanted, heeds_strides):
                if isinstance(slot, str):
                    given = kwargs[slot] = native.empty(wanted.shape, wanted.dtype, wanted.device)
                else:
                    given = copying.packed(wanted, wanted.dtype)
                    args = (*args[:slot], given, *args[slot + 1 :])
            pending.append((wanted, given, index))

        result = inner(*args, **kwargs)

        for wanted, given, index in pending:
            settle(wanted, given if index is None else result[index] if many else result)
            if index is not None:
                result = (*result[:index], wanted, *result[index + 1 :]) if many else wanted
        return result

    return kernel


def settle(destination: Tensor, written: Tensor) -> None:
    """Finish a write that a kernel has made to `written`."""
    if written is not destination and not _is_same_view(written, destination):
        store(destination, written)
    elif aliasing.anchors:
        aliasing.announce_write(destination)


def _is_writable(tensor: Tensor, heeds_strides: bool) -> bool:
    if tensor.is_contiguous():
        return tensor.itemsize < 8 or not is_window(tensor)
    return heeds_strides and tensor.itemsize < 8 and tensor.dim() < native.MAX_RANK and 0 not in tensor.stride()


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    """Reductions return a new view of their destination."""
    if first.shape != second.shape or not (first.is_contiguous() and second.is_contiguous()):
        return False
    place = locate(first)
    return first.dtype == second.dtype and place == locate(second) and not place.parent


def _size_outputs(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Resize empty `out=` tensors, which most kernels would leave empty."""
    if not op.tensor_inputs or op.has_tag(torch.Tag.dynamic_output_shape):
        return  # Those kernels do resize.

    def without_data(value: Any) -> Any:
        return map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), value)

    with dispatch.no_torch_function(), contextlib.suppress(NotImplementedError):
        outlines = {name: without_data(value) for name, value in kwargs.items()}
        op(*without_data(args), **outlines)
        for name in op.outs:
            aliasing.resize(kwargs[name], outlines[name].shape)


def store(destination: Tensor, source: Tensor) -> Tensor:
    """Write a result as `out=` does, resizing the destination."""
    if destination.is_cpu:
        destination.resize_(source.shape)
    else:
        aliasing.resize(destination, source.shape)
    copying.copy(destination, source)
    return destination
