"""Applying a policy without hooks, through a dispatch mode that lasts for one call."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch import hooks
from autoshim.ops import Op
from autoshim.ops.call import Call, tensors_in
from autoshim.routing.installation import Installation
from autoshim.routing.routes import results


class Scope:
    """A dispatch mode that applies the policy to the plain tensors inside a call on a wrapped tensor."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._backend = installation.backend
        self._kernels: dict[Op, Kernel | None] = {}
        self.active = subclass.Interceptor(self._intercept).active

    def _intercept(self, overload: dispatch.Overload, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # The subclass is next, and this mode sees the ops that it calls.
        op = ops.find(subclass.name_of(overload))
        with subclass.full_dispatch():
            if op is None or op.family == subclass.SHALLOW_COPY_QUERY:
                return overload(*args, **kwargs)
            if self._is_for_the_backend(args, kwargs):
                if op not in self._kernels:
                    self._kernels[op] = self._kernel(op)
                if kernel := self._kernels[op]:
                    with self.active():
                        return kernel(*args, **kwargs)
            return op(*args, **kwargs)

    def _is_for_the_backend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the dispatcher would choose the backend's key for dense tensors."""
        tensors = tensors_in((*args, *kwargs.values()))
        if any(layout not in (None, torch.strided) for layout in (kwargs.get("layout"), *(t.layout for t in tensors))):
            return False
        devices = (kwargs.get("device"), *(tensor.device for tensor in tensors))
        return any(device is not None and device.type == self._backend.device_type for device in devices)

    def _kernel(self, op: Op) -> Kernel | None:
        """The op's layers around its kernel, or None if the op has neither."""
        if op.family == "detach":  # The kernel of `detach` enters the mode again, which would recurse forever.
            return None
        installation, backend = self._installation, self._backend
        if op.name in backend.uncallable:
            return lambda *args, **kwargs: results.into_outs(Call(backend, op, args, kwargs))
        installation.add_router(op.namespace)
        table = installation.router.resolver.table(op)
        composite = table.composite(op)
        key = table.key if op in table.own and not (composite and table.selects_backend(op)) else composite
        if key is None and op not in installation.hooked:
            return None

        def original(call: Call) -> Kernel:
            kernel = hooks.kernel_at(op, key) if key else hooks.backend_kernel(table.key, call)
            is_exposed = any(form.name in backend.uncallable for form in op.variants)
            return functools.partial(_unwatched, kernel) if is_exposed else kernel

        return installation.kernel(op, original)


def _unwatched(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel whose call of its `out=` form must not pass through Python."""
    with subclass.no_torch_dispatch():
        return kernel(*args, **kwargs)
