"""A fast path by which a repeated call runs one hook instead of three.

The plugin has only `out=` kernels. PyTorch's structured kernel for `mm` or `add_` checks the call, allocates the
result, and calls the `out=` variant, so a call also runs the hooks on `empty` and `mm.out`. For a repeated call the
checks and the result's shape are known, so the plan of the `out=` call is run directly. So is that of `linear.out`,
for a `linear` that records no gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import allocation, native, outputs
from autoshim.backends.directml.corrections import products
from autoshim.dispatch import hooks
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing import advice
from autoshim.routing.installation import Installation
from autoshim.routing.plan import as_one_launch

_MOST_LINEAR_ELEMENTS = 1 << 26  # A larger input or result goes through `addmm`, which checks the limit on sizes.
_FEWEST_BATCHED_ROWS = 64


def install(installation: Installation) -> None:
    table = installation.table
    for op in table.own:
        if len(op.outs) == 1 and not op.is_memory_op:
            for form in op.variants:
                if table.composite(form) == dispatch.STRUCTURED and form not in table.own and _can_be_hooked(form):
                    installation.hook(form, functools.partial(_shortcut, installation, op))
    # `abs` is not structured, but gets the shortcut too: many formulas call it, and its kernel would resize an empty
    # `out=` at each call.
    installation.hook("abs", functools.partial(_shortcut, installation, ops.get("abs.out")))
    if not any(installation.router.resolver.users_rules(ops.get(name)) for name in ("mm.out", "addmm.out")):
        installation.hook("linear", functools.partial(_linear, installation))


def _can_be_hooked(form: Op) -> bool:
    """Whether an overload can be hooked.

    A `.Tensor` one that takes no number from Python cannot, since C++ callers such as `remainder.Scalar` pass it one.
    """
    return ".Tensor" not in form.name or form.takes_numbers or len(form.tensor_inputs) == 1


def _shortcut(installation: Installation, op: Op, call: Call, structured: Kernel) -> Kernel:
    backend, is_in_place, (out,) = call.backend, call.op.is_in_place, op.outs
    if is_in_place and not call.inputs[0].numel():
        # Run the op on a new empty tensor. The plugin reports an expanded empty tensor as not dense, so PyTorch would
        # refuse to write to it.
        return lambda tensor, *args, **kwargs: (structured(tensor.new_empty(tensor.shape), *args, **kwargs), tensor)[1]
    # The plugin's `cat` needs a non-negative `dim`, as PyTorch's structured kernel would pass it.
    dim = call.arguments["dim"] % call.rank if op.family == "cat" and call.rank else None
    allocate: Callable[[], Tensor] | None = None
    unrecorded: Any = None  # `allocate` without the check for a recorder, which costs a tenth of a small op.
    thread = door.this_thread
    write: Kernel | None = None
    calls, in_place_form = 0, call.op

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if write is None:
            return through_pytorch(args, kwargs)
        kwargs[out] = args[0] if allocate is None else unrecorded() if thread.recorder is None else allocate()
        return write(*args, **kwargs) if dim is None else write(args[0], dim, **kwargs)

    def through_pytorch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        nonlocal allocate, unrecorded, write, calls
        # An inference tensor skips the autograd key, but the result that PyTorch allocates for it would not.
        with outputs.fitting(), dispatch.below_autograd():
            result = structured(*args, **kwargs)
        calls += 1
        # Build the shortcut at the second call, since a shape may never repeat. A stand-in result gets no shortcut.
        if calls == 2 and (is_in_place or type(result) is Tensor):
            with dispatch.no_torch_function():
                if result.numel() and not result.is_cpu:
                    direct = Call(backend, op, args if dim is None else (args[0], dim), kwargs | {out: result})
                    direct.has_fitting_outs, direct.has_new_outs = True, not is_in_place
                    if is_in_place:
                        direct.in_place_form = in_place_form
                    else:
                        allocate = allocation.allocator(result.shape, result.stride(), result.dtype, result.device)
                        unrecorded = door.behind(allocate)
                    write = installation.plan(direct, functools.partial(hooks.backend_kernel, backend.key))
        return result

    return kernel


def _linear(installation: Installation, call: Call, composite: Kernel) -> Kernel:
    """Plan `linear` as the plugin's `linear.out`, which makes no views, unlike the composite."""
    if not _suits_linear_out(call) or products.rounds_early(call):
        return composite
    x, weight, _ = call.arguments.values()
    shape, backend = (*x.shape[:-1], len(weight)), call.backend
    allocate = allocation.allocator(shape, native.packed_strides(shape), x.dtype, x.device)
    unrecorded, thread = door.behind(allocate), door.this_thread
    write: Kernel | None = None

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        nonlocal write
        if dispatch.is_autocast_on() or dispatch.is_transformed():
            return composite(x, weight, bias)
        out: Tensor | None
        try:
            with dispatch.as_in_a_kernel():
                out = unrecorded() if thread.recorder is None else allocate()
                if write is None:
                    direct = Call(backend, ops.get("linear.out"), (x, weight, bias), {"out": out})
                    direct.has_fitting_outs = direct.has_new_outs = True
                    write = installation.plan(direct, functools.partial(hooks.backend_kernel, backend.key))
                return write(x, weight, bias, out=out)
        except RuntimeError as error:
            if not advice.is_out_of_memory(error, backend):
                raise
        out = None
        return composite(x, weight, bias)  # Its product can run in pieces.

    return as_one_launch(kernel)


def _suits_linear_out(call: Call) -> bool:
    x, weight, bias = call.arguments.values()
    if call.needs_grad or x.dtype not in (torch.float16, torch.float32) or x.dim() not in (2, 3):
        return False
    for each in call.inputs:
        is_plain = type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided and not each.is_nested
        is_alike = (each.dtype, each.device) == (x.dtype, x.device)
        if not (is_plain and is_alike and each.is_contiguous() and each.numel()):
            return False
    if weight.shape[1:] != x.shape[-1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    # The kernel broadcasts the weight over a batch. So it reads it again for each item, and fails at 2^32 elements.
    batch, rows = (1, *x.shape)[-3:-1]
    if batch > 1 and (rows < _FEWEST_BATCHED_ROWS or batch * weight.numel() >= 2**32):
        return False
    return x.numel() // x.shape[-1] * max(weight.shape) <= _MOST_LINEAR_ELEMENTS
