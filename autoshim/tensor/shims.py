"""The session's ShimTensors: which policy applies to one now, since it may outlive the `enable()` that made it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from autoshim import ops
from autoshim._torch import dispatch, subclass
from autoshim.ops.call import Call, map_tensors
from autoshim.routing.installation import Installation
from autoshim.tensor import device, factories, selection, shim, wrapping
from autoshim.tensor.shim import Content, ShimTensor
from autoshim.tensor.stand_ins import StandIns

Wrappable = TypeVar("Wrappable", Tensor, nn.Module)


class Shims:
    def __init__(self, unregistered: Callable[[torch.device], Installation | None]) -> None:
        self._unregistered = unregistered
        self._installed: dict[str, StandIns] = {}  #: By device type, as is the next.
        self._unhooked: dict[str, StandIns] = {}

    def install(self, installation: Installation) -> None:
        """Add the layers that the policy's stand-ins need. It comes after the router's."""
        keeper = StandIns(installation, self, hooked=True)
        factories.add_layers(installation, keeper)
        factories.register_sparse(installation, keeper)
        self._installed[keeper.backend.device_type] = keeper

        @installation.undo.callback
        def remove() -> None:
            keeper.hooked = False
            del self._installed[keeper.backend.device_type]

    def wrap(self, tensor_or_module: Wrappable) -> Wrappable:
        if isinstance(tensor_or_module, Tensor):
            return wrapping.wrap_tensor(tensor_or_module, self)
        if isinstance(tensor_or_module, nn.Module):
            return wrapping.wrap_module(tensor_or_module, self)
        raise TypeError(f"autoshim.wrap takes a tensor or a module, not {type(tensor_or_module).__name__}")

    def scope(self, tensor: Tensor) -> AbstractContextManager[Any]:
        """A context in which the tensor's policy applies to plain tensors too."""
        keeper = self._keeper(tensor.device, shim.shims_in([tensor], {}))
        return nullcontext() if keeper is None else keeper.scope()

    def serve(self, overload: dispatch.Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op that has a ShimTensor among its arguments."""
        with subclass.full_dispatch(), dispatch.no_torch_function():
            shims = shim.shims_in(args, kwargs)
            call = Call(None, ops.get(subclass.name_of(overload)), args, kwargs)  # type: ignore[arg-type]
            places = (call.device, *(tensor.device for tensor in shims))
            keeper = next(filter(None, (self._keeper(place, shims) for place in places)), None)
            if keeper is None:
                result = device.serve_plain(call)
            else:
                call.backend = keeper.backend
                with keeper.scope():
                    result = selection.serve(keeper, call)
            if not any(map(wrapping.is_wrapped, shims)):
                return result
            leaves_device = not all(tensor.is_cpu for tensor in shims)
            own = call.tensors(call.op.written)
            return map_tensors(lambda tensor: self._marked(tensor, own, leaves_device), result)

    def _marked(self, result: Tensor, own: list[Tensor], leaves_device: bool) -> Tensor:
        """A result of wrapped tensors is wrapped, unless the program has taken it off the device."""
        if (result.is_cpu and leaves_device) or any(result is tensor for tensor in own):
            return result
        if isinstance(result, ShimTensor):
            shim.mark_wrapped(result)
            return result
        return shim.make(Content(result, self, wrapped=True), result.dtype, result.device)

    def _keeper(self, place: torch.device, tensors: list[ShimTensor]) -> StandIns | None:
        """The device's present keeper, unless that would not store these tensors as they are stored."""
        keeper = self._installed.get(place.type) or self._unhooked.get(place.type) or self._new_keeper(place)
        for tensor in tensors:
            storage = shim.content(tensor).storage
            if keeper is not None and storage is not None and not keeper.stores_alike(storage, place):
                return storage.keeper
        return keeper

    def _new_keeper(self, place: torch.device) -> StandIns | None:
        installation = None if place.type in ("cpu", "meta") else self._unregistered(place)
        if installation is None:
            return None
        keeper = StandIns(installation, self, hooked=False)
        factories.add_layers(installation, keeper)
        return self._unhooked.setdefault(place.type, keeper)
