"""Getting a kernel's results into the tensors that were given for them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, copying, native, resizing
from autoshim.backends.directml.records import is_window, locate, shares_a_buffer
from autoshim.ops import Op, families
from autoshim.ops.call import Call, map_tensors

#: The `out=` kernels that give values and their indices.
SELECTING = families.names("aten::max.dim_max aten::min.dim_min aten::sort.values_stable aten::topk.values")
#: `out=` kernels that cannot be called through the dispatcher's Python binding. They replace their outputs with new
#: tensors and return references to those, which PyTorch frees before it reads the references.
UNCALLABLE = SELECTING | {"aten::nll_loss_forward.output", "aten::nll_loss2d_forward.output"}

#: The CPU's losses call these ops, and a hook on them would slow the CPU down.
CALLED_BY_THE_CPU = frozenset({"aten::sum.IntList_out", "aten::mean.out", "aten::mse_loss_backward.grad_input"})

# Among the pointwise kernels, these and the backward ones write as if their destination were contiguous.
_IGNORING_STRIDES = ("hardtanh", "sinc")
_PRODUCTS = families.PRODUCTS | {"linear"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _ThisThread(threading.local):
    has_fitting_outs = False


this_thread = _ThisThread()


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """A block in which the `out=` calls are PyTorch's own, whose tensors have the right shapes and dtypes."""
    outer, this_thread.has_fitting_outs = this_thread.has_fitting_outs, True
    try:
        yield
    finally:
        this_thread.has_fitting_outs = outer


def guard(call: Call, inner: Kernel) -> Kernel:
    """Wrap a kernel so that it writes only to tensors it handles correctly, and copy its results to the real outputs.

    Some kernels ignore their output's strides, none writes a 64-bit window exactly, and some read an input after they
    have begun to overwrite it. Others rebind their C++ output argument to a new tensor, which neither an alias nor a
    Python caller sees.
    """
    op, arguments = call.op, call.arguments
    # Only `_index_put_impl` accepts a CPU destination. Any other kernel would abort.
    names = [name for name in call.written if arguments[name] is not None]
    if any(arguments[name].is_cpu for name in names):
        if op.family == "_index_put_impl":
            return inner
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} writes to the CPU")
    if not names:
        return inner
    positions = {name: position for position, name in enumerate(op.positional)}
    # For each destination: its position or keyword among the arguments, and its position among the results or None.
    slots = [(positions.get(name, name), op.returned.index(name) if name in op.returned else None) for name in names]
    read = [i for name, i in positions.items() if name not in names and _is_on_the_device(arguments[name])]
    heeds_strides = op.is_pointwise and not op.family.endswith("_backward") and op.family not in _IGNORING_STRIDES
    many, first = len(op.returned) > 1, arguments[names[0]]
    # A kernel that has an in-place form can write over its first operand, unless it compares bools.
    # `mul_` by a number puts that operand second.
    rereads = first.dtype == torch.bool and op.family in _COMPARISONS
    # In place, `scatter` copies its result back with the plugin's own copy, which keeps 32 bits of an int64.
    truncates = first.itemsize == 8 and op.family == "scatter"
    overwritable = () if rereads or truncates else (0, 1) if op.family == "mul" else (0,)
    # To store a comparison's bool as a number, the plugin copies it, and so fills the whole buffer with a lone value.
    spreads = op.family in _COMPARISONS and first.dtype != torch.bool and first.numel() == 1

    def is_overwritten(args: tuple[Any, ...], position: int, destination: Tensor) -> bool:
        is_allowed = args[position] is destination and position in overwritable
        return not is_allowed and shares_a_buffer(args[position], destination)

    def into_a_new_tensor(*args: Any, **kwargs: Any) -> Any:
        destination, written = kwargs[names[0]], inner(*args, **kwargs)
        if written is destination or (
            written.shape == destination.shape and written.dtype == destination.dtype and written.is_contiguous()
        ):
            return written
        settle(destination, written)
        return destination

    def kernel(*args: Any, **kwargs: Any) -> Any:
        pending = []
        for slot, index in slots:
            wanted = given = kwargs[slot] if isinstance(slot, str) else args[slot]
            if isinstance(slot, str) and not wanted.numel():
                _size_outputs(op, args, kwargs)
            if _is_writable(wanted, heeds_strides) and not spreads:
                for position in read:
                    if is_overwritten(args, position, wanted):
                        args = _with(args, position, copying.packed(args[position], args[position].dtype))
            elif isinstance(slot, str):
                given = kwargs[slot] = native.empty(wanted.shape, wanted.dtype, wanted.device)
            else:
                given = copying.packed(wanted, wanted.dtype)
                args = _with(args, slot, given)
            pending.append((wanted, given, index))

        result = inner(*args, **kwargs)

        for wanted, given, index in pending:
            settle(wanted, given if index is None else result[index] if many else result)
            if index is not None:
                result = _with(result, index, wanted) if many else wanted
        return result

    def in_place(*args: Any, **kwargs: Any) -> Any:
        destination = kwargs[names[0]] if op.outs else args[0]
        for position in read:
            if is_overwritten(args, position, destination):
                return kernel(*args, **kwargs)
        written = inner(*args, **kwargs)
        if written is not destination or aliasing.has_windows():
            settle(destination, written)
        return destination

    if spreads or len(names) > 1 or not first.is_contiguous() or not first.numel() or op.returned != (names[0],):
        return kernel
    # For a new `out=`, the kernel's own result can be returned. A reduction's is checked, as its shape may be wrong.
    if call.has_new_outs:
        return inner if op.is_pointwise or op.family in _PRODUCTS else into_a_new_tensor
    return in_place if first.itemsize < 8 else kernel


def _is_on_the_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and value.numel() > 0


def _with(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def settle(destination: Tensor, written: Tensor) -> None:
    """Complete a kernel's write: copy `written` to `destination` if they differ, and update the other views."""
    if written is not destination and not _is_same_view(written, destination):
        store(destination, written)
    elif aliasing.has_windows():
        aliasing.announce_write(destination)


def _is_writable(tensor: Tensor, heeds_strides: bool) -> bool:
    if tensor.is_contiguous():
        return tensor.itemsize < 8 or not is_window(tensor)
    return heeds_strides and tensor.itemsize < 8 and tensor.dim() < native.MAX_RANK and 0 not in native.strides(tensor)


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are the same view of one buffer. Reductions return a new view of their destination."""
    if first.shape != second.shape or not (first.is_contiguous() and second.is_contiguous()):
        return False
    place = locate(first)
    return first.dtype == second.dtype and place == locate(second) and not place.parent


def _size_outputs(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Resize empty `out=` tensors, which most kernels would leave empty."""
    if not op.tensor_inputs or op.has_tag(torch.Tag.dynamic_output_shape):
        return  # Factories and ops with a dynamic shape resize `out=` themselves.

    def without_data(value: Any) -> Any:
        return map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), value)

    with dispatch.no_torch_function(), contextlib.suppress(NotImplementedError):
        shapes = {name: without_data(value) for name, value in kwargs.items()}
        op(*without_data(args), **shapes)
        for name in op.outs:
            resizing.resize(kwargs[name], shapes[name].shape)


def store(destination: Tensor, source: Tensor) -> Tensor:
    """Write a result as `out=` does, resizing the destination."""
    if destination.is_cpu:
        destination.resize_(source.shape)
    else:
        resizing.resize(destination, source.shape)
    copying.copy(destination, source)
    return destination
