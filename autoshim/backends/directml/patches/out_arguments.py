"""Resizing and converting a program's `out=` tensors.

The plugin's kernels assume that an `out=` tensor already has the right shape and dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from autoshim import ops
from autoshim._torch import dispatch, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.backends.directml import outputs
from autoshim.ops import Op
from autoshim.ops.call import Call, needs_grad, tensors_in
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

    @functools.cache
    def patch_the_unhookable() -> None:
        # Their `out=` kernels are among `outputs.UNCALLABLE`.
        originals = {name: getattr(torch, name) for name in ("max", "min", "sort", "topk")}
        for name in originals:
            installation.patch(torch, name, functools.partial(_with_fitting_pair, backend))
            installation.undo.enter_context(memory.scriptable(getattr(torch, name), f"aten::{name}"))
        installation.replace_copies({id(original): getattr(torch, name) for name, original in originals.items()})

    installation.before_inference_mode(patch_the_unhookable)


def _with_fitting_pair(backend: Backend, wrapped: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Implement `out=(values, indices)` by calling the functional variant and copying its results."""
    outs = kwargs.get("out")
    if not isinstance(outs, tuple | list) or needs_grad(tensors := tensors_in([*args, *kwargs.values()])):
        return wrapped(*args, **kwargs)
    if len(outs) != 2 or {each.device.type for each in tensors} != {backend.device_type}:
        return wrapped(*args, **kwargs)
    pair = wrapped(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    for out, result in zip(outs, pair, strict=True):
        if out.dtype != result.dtype:
            raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
    results.deliver(outs, pair)
    return type(pair)(outs)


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
