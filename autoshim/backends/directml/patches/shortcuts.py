"""A fast path by which a repeated call runs one hook instead of three.

The plugin has only `out=` kernels. PyTorch's structured kernel for `mm` or `add_` checks the call, allocates the
result, and calls the `out=` variant, so a call also runs the hooks on `empty` and `mm.out`. For a repeated call the
checks and the result's shape are known, so the plan of the `out=` call is run directly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import native, outputs
from autoshim.dispatch import hooks
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation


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
        with outputs.fitting():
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
                        allocate = native.allocator(result.shape, result.stride(), result.dtype, result.device)
                        unrecorded = door.behind(allocate)
                    write = installation.plan(direct, functools.partial(hooks.backend_kernel, backend.key))
        return result

    return kernel
