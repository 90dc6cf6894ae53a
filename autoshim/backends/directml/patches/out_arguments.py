"""A program's own `out=`. The kernels take its shape and dtype on trust, as PyTorch's own calls have them right."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.backend import Backend
from autoshim.ops import Op
from autoshim.ops.call import Call

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

# PyTorch's own kernels for these ask for a storage, or for a kernel that only its own backends have.
_UNPORTABLE = ("linalg_matrix_power.out", "matmul.out", "msort.out", "nanmean.out")


def install(installation: Installation) -> None:
    # PyTorch's own calls start beneath autograd, so they do not pay for a hook there.
    library = installation.undo.enter_context(dispatch.library("aten"))
    backend = installation.backend
    table = installation.table
    own = [op for op in table.own if op.outs and not op.is_plumbing and not table.composite(op) and op.tensor_inputs]
    for op in (*own, ops.get("diag.out")):  # That one is a composite too, which leaves it no autograd kernel.
        library.impl(op.name, functools.partial(_through_a_new_tensor, backend, op), f"Autograd{backend.key}")
    for name in _UNPORTABLE:  # As layers, since a rule on one of these composites needs the same place.
        installation.hook(name, lambda op, _: functools.partial(_through_a_new_tensor, backend, op), needs_inner=False)


def _through_a_new_tensor(backend: Backend, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(backend, op, args, kwargs)
    outs = call.tensors(op.outs)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.inputs + outs):
        raise RuntimeError(
            f"{op.family}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    call.require_one_device()
    if call.arguments.get("dtype", ...) is None and torch.can_cast(call.inputs[0].dtype, outs[0].dtype):
        call = call.replace(dtype=outs[0].dtype)  # A reduction accumulates in its destination's dtype.
    functional = call.as_functional()
    assert functional is not None  # Each of the plugin's `out=` kernels has such a form.
    with dispatch.no_torch_function():
        results = functional.run()
        results = results if len(outs) > 1 else (results,)
        for out, result in zip(outs, results, strict=True):
            if not torch.can_cast(result.dtype, out.dtype):
                raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
        for out, result in zip(outs, results, strict=True):
            if out.shape != result.shape:
                out.resize_(result.shape)
            out.copy_(result)
    return tuple(outs) if len(outs) > 1 else outs[0]
