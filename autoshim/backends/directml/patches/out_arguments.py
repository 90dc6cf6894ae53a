"""Resizing and converting a program's `out=` tensors.

The plugin's kernels assume that an `out=` tensor already has the right shape and dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.backends.directml import native, outputs
from autoshim.dispatch import hooks
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation
from autoshim.routing.routes import results

# Composite ops whose PyTorch kernels need a storage, or a kernel that only in-tree backends have.
_UNPORTABLE = ("linalg_matrix_power.out", "matmul.out", "msort.out", "nanmean.out")
# Composite ops that hand their `out=` to one of the plugin's kernels without resizing it.
_PASSING_ON = (
    *("bitwise_and.Scalar_out", "bitwise_or.Scalar_out", "bitwise_xor.Scalar_out"),
    *("deg2rad.out", "rad2deg.out", "softmax.int_out", "log_softmax.int_out"),
    *("diag.out", "linear.out", "stack.out", "_stack.out", "_chunk_cat.out"),
)
_FUNCTIONS: dict[str, Kernel] = {"max": torch.max, "min": torch.min, "sort": torch.sort, "topk": torch.topk}


def install(installation: Installation) -> None:
    backend, table = installation.backend, installation.table
    own = [op for op in table.own if op.outs and not op.is_memory_op and not table.composite(op) and op.tensor_inputs]
    unchecked = [*own, *map(ops.get, _PASSING_ON)]
    # Hook the `out=` ops at the autograd key, which only the program's calls pass: PyTorch's internal calls start below
    # it. `sort.values` is hooked only there, since it calls a kernel among `outputs.UNCALLABLE`.
    for op in (*unchecked, ops.get("sort.values")):
        installation.register_at(
            op.name, f"Autograd{backend.key}", functools.partial(_through_a_new_tensor, backend, op)
        )
    for op in map(ops.get, _UNPORTABLE):
        installation.take_over(op, functools.partial(_through_a_new_tensor, backend, op))

    # Inference mode skips the autograd key, so hook the backend's key too. There `outputs.fitting` marks PyTorch's
    # internal calls.
    for op in unchecked:
        if op.name not in outputs.UNCALLABLE:
            installation.hook(op, _unless_fitting)
    hook_the_rest = installation.defer(outputs.CALLED_BY_THE_CPU)
    installation.before_inference_mode(hook_the_rest)
    for name in ("logsumexp", "logsumexp.out"):  # Their kernels call `sum` with `out=`.
        installation.hook(name, functools.partial(_after, hook_the_rest))

    # The hooks on these go on BackendSelect, and cannot call the kernel. So the functional ops pass beneath them.
    for op in map(ops.get, outputs.SELECTING):
        assert op.functional is not None
        installation.take_over(op, functools.partial(_through_a_new_tensor, backend, op))
        installation.hook(op.functional, _beneath_the_hook)
    installation.before_inference_mode(installation.defer(outputs.SELECTING))


def _beneath_the_hook(call: Call, inner: Kernel) -> Kernel:
    """Plan the functional form of an op in `outputs.SELECTING`. Its `torch` function calls the kernel as C++ does."""
    op, options = call.op, dict(call.arguments)
    function, source = _FUNCTIONS[op.family], options.pop("self")
    example = torch.empty_strided(source.shape, native.strides(source), dtype=source.dtype, device="meta")
    device = source.device

    @functools.cache
    def allocators() -> list[Kernel]:
        pair = hooks.kernel_at(op, dispatch.STRUCTURED)(example, **options)  # It raises for an invalid call.
        return [native.allocator(each.shape, each.stride(), each.dtype, device) for each in pair]

    def kernel(tensor: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        with dispatch.no_torch_function(), subclass.no_torch_dispatch():
            values, indices = allocators()
            outs = values(), indices()
            with dispatch.no_backend_select():
                return tuple(function(tensor, **options, out=outs))

    return kernel


def _after(action: Callable[[], None], call: Call, inner: Kernel) -> Kernel:
    action()
    return inner


def _unless_fitting(call: Call, inner: Kernel) -> Kernel:
    backend, op = call.backend, call.op
    if call.has_fitting_outs or not (torch.is_inference_mode_enabled() or op.name in outputs.CALLED_BY_THE_CPU):
        return inner

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if outputs.this_thread.has_fitting_outs:
            return inner(*args, **kwargs)
        return _through_a_new_tensor(backend, op, *args, **kwargs)

    return kernel


def _through_a_new_tensor(backend: Backend, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    with dispatch.no_torch_function(), outputs.fitting():
        return results.into_outs(Call(backend, op, args, kwargs))
