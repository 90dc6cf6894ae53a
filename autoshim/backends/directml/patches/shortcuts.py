"""One hook in place of two, for a call that has needed no help before.

The plugin has `out=` kernels. PyTorch's kernel for `mm` or `add_` checks the call, allocates the result if there is
one, and calls that form, so a call passes the hooks on both `empty` and `mm.out`. When it comes again, the checks and
the result's shape are known, and it can go straight to the plugin.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autoshim._torch import dispatch, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, native, outputs
from autoshim.dispatch import hooks
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.routing.fingerprints import Fingerprint, Memo, fingerprint, has_floats

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

#: The plugin's kernel, and what allocates its destination, or None if that is the first argument.
Plan = tuple[Kernel, Callable[[], Tensor] | None]


def install(installation: Installation) -> None:
    table = installation.table
    for op in table.own:
        if len(op.outs) == 1 and not op.is_plumbing:
            for form in op.forms:
                if table.composite(form) == dispatch.STRUCTURED and form not in table.own and _can_hand_on(form):
                    installation.hooks.add_shortcut(form, op, _shortcut(installation, form, op))


def _can_hand_on(form: Op) -> bool:
    """Whether Python can give the `out=` kernel just what PyTorch's own kernel for this form would."""
    if form.family == "cat":  # It is given `dim` counted from the front.
        return False
    # `remainder.Scalar` and the like pass their number to the `.Tensor` overload, which takes none from Python.
    return ".Tensor" not in form.name or form.takes_numbers or len(form.tensor_inputs) == 1


def _shortcut(installation: Installation, form: Op, op: Op) -> Kernel:
    router, (out,) = installation.router, op.outs
    ledger = router.ledger
    plans: Memo[Plan] = Memo()
    sightings: Memo[int] = Memo()

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        key = fingerprint(args, kwargs)
        plan = plans.get(key)
        if plan is None:
            return learn(key, args, kwargs)
        own, allocate = plan
        ledger.device_calls += 1
        try:
            destination = kwargs[out] = args[0] if allocate is None else allocate()
            written = own(*args, **kwargs)
        except (AutoshimError, Unservable):
            raise
        except Exception as error:
            plans.clear()
            kwargs.pop(out, None)
            return router.retry(Call(router.backend, form, args, kwargs), error)
        if written is not destination or (allocate is None and aliasing.anchors):
            outputs.settle(destination, written)
        return destination

    def learn(key: Fingerprint, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        result = _long_way(form)(*args, **kwargs)
        # Shapes may never repeat, so planning waits for the second call. One that has no plan is not asked again.
        if sightings.remember(key, sightings.get(key, 0) + 1) == 2:
            call = Call(router.backend, op, args, kwargs | {out: result})
            if plan := _plan(installation, form, call):
                plans.remember(key, plan)
                sightings.pop(key, None)
        return result

    return kernel


@functools.cache
def _long_way(form: Op) -> Kernel:
    return hooks.raw(form, dispatch.kernel_at(form.overload, dispatch.STRUCTURED))


def _plan(installation: Installation, form: Op, call: Call) -> Plan | None:
    """How to repeat an `out=` call that has just been made, if no hook had anything to do for it."""
    op, key = call.op, installation.backend.key
    (result,) = call.tensors(op.outs)
    # PyTorch checks the values of some floats, such as a loss's `beta`, though none in plain arithmetic.
    if has_floats(call.arguments.values()) and (not op.is_pointwise or op.family.endswith("_backward")):
        return None
    with dispatch.no_torch_function():
        if type(result) is not Tensor and not form.is_in_place:
            return None
        if not (_is_always_writable(result, form) and installation.hooks.lets_through(call)):
            return None
        allocate = None if form.is_in_place else native.allocator(result)
    if all(isinstance(call.arguments[p.name], Tensor) for p in op.parameters if p.type == "Tensor"):
        return memory.backend_kernel(op.overload, key), allocate
    return hooks.raw(op, dispatch.kernel_at(op.overload, key)), allocate


def _is_always_writable(result: Tensor, form: Op) -> bool:
    """A fingerprint does not tell a window, and one of 64-bit values needs `outputs.guard`."""
    if result.is_cpu or not result.numel() or result.dim() > native.MAX_RANK:
        return False
    if form.is_in_place:
        return result.is_contiguous() and result.itemsize < 8
    return list(result.stride()) == aliasing.packed_strides(result.shape)
