"""`Module.to` and `tensor.data = ...` between the CPU and a device whose tensors are of another C++ type.

PyTorch cannot assign `.data` across those types, so `Module.to` makes new Parameters. That unties tied weights, and an
optimizer that was made earlier keeps updating the old Parameters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autoshim._torch import framework, memory
from autoshim._torch.identity import become, can_become, hand_over, passing_for_parameters
from autoshim.errors import AutoshimError
from autoshim.routing.installation import Installation
from autoshim.tensor import packing


class _Replaced(nn.Parameter):
    """A Parameter that `Module.to` had to replace. Any use raises, so an earlier optimizer cannot silently train it."""

    successor: Tensor

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise AutoshimError(
            "This Parameter was replaced when its module moved, because torch.profiler was recording it. "
            "Move the module before the profiler starts, or make the optimizer after the move."
        )


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type

    def is_ours(old: Tensor, new: Tensor) -> bool:
        # A move to or from `meta` replaces the Parameter on every device, and loaders count on it.
        return {old.device.type, new.device.type} - {"cpu"} == {device_type}

    def apply(wrapped: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        parameters = framework.own_parameters(module)
        before = dict(parameters.items())  # A TorchScript module's table is no dict.
        for name in before:
            # Follow a tied Parameter that another module's move has already replaced. The test uses `type`, since
            # `isinstance` would accept any Parameter of a tensor subclass.
            while type(before[name]) is _Replaced:
                parameters[name] = before[name] = before[name].successor
        if args and not isinstance(args[0], _PackingResults):  # `_apply` passes the same function on to each child.
            args = (_PackingResults(args[0]), *args[1:])
        try:
            with passing_for_parameters(before.values()):
                return wrapped(*args, **kwargs)
        finally:  # Restore the Parameters even after running out of memory, so that the move can be undone.
            for name, new in list(parameters.items()):
                old = before.get(name)
                if old is None or new is None or new is old or not is_ours(old, new):
                    continue
                if not torch.__future__.get_overwrite_module_params_on_conversion():
                    parameters[name] = _moved(old, new)

    installation.patch(*framework.MODULE_APPLY, apply)

    data: Any = Tensor.data

    def moves_within_its_base(view: Tensor, new: Tensor) -> bool:
        backend = installation.backend
        if not backend.slices_are_copies:  # Autograd then sees the view's new offset by itself.
            return False
        if not all(type(each) is Tensor and each.device.type == device_type and each.numel() for each in (view, new)):
            return False
        place, new_place = ((each.storage_offset(), each.shape, each.stride()) for each in (view, new))
        return place != new_place and backend.buffer_of(view) == backend.buffer_of(new)

    def set_data(tensor: Tensor, new: Tensor) -> None:
        if not tensor.is_leaf and memory.base_of(tensor) is not None and moves_within_its_base(tensor, new):
            memory.forbid_replay(tensor)  # After a write, autograd would rebuild the view where it was before.
        try:
            data.__set__(tensor, new)
        except RuntimeError as error:
            if "incompatible tensor type" not in str(error) or not tensor.is_leaf or not is_ours(tensor, new):
                raise
            # Move the gradient too. PyTorch would leave it on the old device, but Python code cannot set a `grad` that
            # is on another device.
            gradient = tensor.grad if tensor.shape == new.shape else None
            become(tensor, new, None if gradient is None else gradient.detach().to(new))

    installation.replace(Tensor, "data", property(data.__get__, set_data))


def _moved(old: Tensor, new: Tensor) -> Tensor:
    """Move `new`'s data into `old` and return `old`. If `old` cannot change in place, disable it and return `new`."""
    if can_become(old):
        become(old, new, new.grad)
        return old
    hand_over(old, new)
    if old.requires_grad:  # Also raise in the backward pass of a graph that was built before the move.
        old.register_post_accumulate_grad_hook(_Replaced.__torch_function__)
    old.__class__ = _Replaced
    vars(old)["successor"] = new
    return new


class _PackingResults:
    """Wraps the function of `Module._apply`, to store weights that became bfloat16 or float8 in packed form."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert

    def __call__(self, tensor: Tensor) -> Tensor:
        result = self._convert(tensor)
        return result if result.dtype == tensor.dtype else packing.packed(result)
