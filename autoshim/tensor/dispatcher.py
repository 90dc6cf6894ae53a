"""Dispatching the ops of ShimTensors under the current policy. A ShimTensor may outlive the `enable()` that made it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from autoshim import ops
from autoshim._torch import dispatch, proxies, subclass, tracer
from autoshim._torch.dispatch import Kernel
from autoshim.ops import Op
from autoshim.ops.call import Call, map_tensors
from autoshim.routing.installation import Installation
from autoshim.routing.plan import PlanCache
from autoshim.tensor import device, factories, live_views, selection, shim, views, wrapping
from autoshim.tensor.shim import Content, ShimTensor
from autoshim.tensor.stand_ins import StandIns

Wrappable = TypeVar("Wrappable", Tensor, nn.Module)

_NO_SCOPE = nullcontext()


class ShimDispatcher:
    """Finds, caches and runs the plan for each op on a ShimTensor."""

    def __init__(self, unregistered: Callable[[torch.device], Installation | None]) -> None:
        self._unregistered = unregistered
        #: The stand-ins by device type: of served devices here, and in `_unhooked` of those that only `wrap()` uses.
        self._installed: dict[str, StandIns] = {}
        self._unhooked: dict[str, StandIns] = {}
        self._plans = PlanCache()
        self._kernels: dict[dispatch.Overload, Kernel] = {}

    def install(self, installation: Installation) -> None:
        """Add the layers that the policy's stand-ins need. Call it after the router's layers are added."""
        device_type = installation.backend.device_type
        self._installed[device_type] = StandIns(installation, self)
        factories.add_layers(self._installed[device_type])
        self._plans.clear()
        installation.undo.enter_context(subclass.passing_only_for_parameter(ShimTensor))
        installation.patch(torch.utils, "swap_tensors", live_views.swap_tensors)
        installation.after_import(
            proxies.MODULE, lambda module: proxies.trace_as_tensor(module, ShimTensor, installation.replace)
        )
        installation.undo.callback(self._plans.clear)
        installation.undo.callback(self._installed.pop, device_type)

    def wrap(self, tensor_or_module: Wrappable) -> Wrappable:
        if isinstance(tensor_or_module, Tensor):
            return wrapping.wrap_tensor(tensor_or_module, self)
        if isinstance(tensor_or_module, nn.Module):
            return wrapping.wrap_module(tensor_or_module, self)
        raise TypeError(f"autoshim.wrap takes a tensor or a module, not {type(tensor_or_module).__name__}")

    def scope(self, tensor: Tensor) -> AbstractContextManager[Any]:
        """A context in which the tensor's policy applies to plain tensors too."""
        if tensor.device.type in self._installed:
            return _NO_SCOPE
        stand_ins = self._stand_ins(tensor.device, [tensor] if isinstance(tensor, ShimTensor) else [])
        if stand_ins is None:
            return _NO_SCOPE
        wrapping.require_guards(stand_ins.installation, tensor)
        return stand_ins.scope()

    def dispatch(self, overload: dispatch.Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op that has a ShimTensor among its arguments."""
        if tracer.is_tracing():  # The tracer pauses itself around most ops, but not those inside `torch.tensor`.
            with tracer.paused():
                return self.dispatch(overload, args, kwargs)
        view = views.PLAIN.get(id(overload))
        if view is not None:
            with dispatch.no_torch_function():
                if self._needs_no_plan(args[0]):
                    return view(*args, **kwargs)
        kernel = self._kernels.get(overload)
        if kernel is None:
            op = ops.get(subclass.name_of(overload))
            plan, explain = functools.partial(self._plan, op), functools.partial(self._explain, op)
            kernel = self._plans.kernel(plan, lambda: () if op.is_arithmetic else None, explain)
            self._kernels[overload] = kernel
        with subclass.full_dispatch(), dispatch.no_torch_function():
            return kernel(*args, **kwargs)

    def _needs_no_plan(self, source: ShimTensor) -> bool:
        """Whether a view of a tensor is just the same view of its inner tensor, on a device that has hooks."""
        inner = shim.held(source)
        return inner is not None and not source.is_complex() and inner.device.type in self._installed

    def _explain(self, op: Op, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exception:
        """Add advice to an error from widening or rounding, which run outside the hooks that usually add it."""
        for tensor in shim.shims_in(args, kwargs):
            if stand_ins := self._installed.get(tensor.device.type):
                return stand_ins.installation.explain(error, Call(stand_ins.backend, op, args, kwargs))
        return error

    def _plan(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        shims = shim.shims_in(args, kwargs)
        call = Call(None, op, args, kwargs)  # type: ignore[arg-type]
        places = (call.device, *(tensor.device for tensor in shims))
        stand_ins = next(filter(None, (self._stand_ins(place, shims) for place in places)), None)
        if stand_ins is None:
            kernel = call.kernel(device.serve_plain)
        else:
            call.backend = stand_ins.backend
            kernel = selection.plan(stand_ins, call)
            if not stand_ins.installation.is_registered:
                kernel = functools.partial(_in_scope, stand_ins, kernel)
            elif replayer := stand_ins.installation.replayer:
                kernel = replayer.replayed(call, kernel)
        if not any(map(wrapping.is_wrapped, shims)):
            return kernel
        leaves_device = not all(tensor.is_cpu for tensor in shims)

        def marking(call: Call) -> Any:
            own = call.tensors(op.written)
            return map_tensors(lambda tensor: self._marked(tensor, own, leaves_device), call.apply(kernel))

        return call.kernel(marking)

    def _marked(self, result: Tensor, own: list[Tensor], leaves_device: bool) -> Tensor:
        """Wrap a result of wrapped tensors, unless it was moved to the CPU or is an argument that the op wrote."""
        if (result.is_cpu and leaves_device) or any(result is tensor for tensor in own):
            return result
        if isinstance(result, ShimTensor):
            shim.mark_wrapped(result)
            return result
        return shim.make(Content(result, self, wrapped=True), result.dtype, result.device)

    def _stand_ins(self, place: torch.device, tensors: list[ShimTensor]) -> StandIns | None:
        """The device's current `StandIns`, or these tensors' own if the policy has since changed their store."""
        stand_ins = self._installed.get(place.type) or self._unhooked.get(place.type) or self._without_hooks(place)
        for tensor in tensors:
            storage = shim.content(tensor).storage
            if stand_ins is not None and storage is not None and not stand_ins.stores_alike(storage.format, place):
                return storage.format.stand_ins
        return stand_ins

    def _without_hooks(self, place: torch.device) -> StandIns | None:
        installation = None if place.type in ("cpu", "meta") else self._unregistered(place)
        if installation is None:
            return None
        stand_ins = StandIns(installation, self)
        factories.add_layers(stand_ins)
        wrapping.guard_autograd_kernels(installation)
        return self._unhooked.setdefault(place.type, stand_ins)


def _in_scope(stand_ins: StandIns, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    with stand_ins.scope():
        return kernel(*args, **kwargs)
