"""`Module.to` and `tensor.data = ...` between the CPU and a device whose tensors are of another C++ type.

PyTorch cannot assign across types, so `Module.to` makes new Parameters: tied weights come apart, and an optimizer that
was made earlier goes on updating the old ones.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autoshim._torch import framework
from autoshim._torch.identity import become, can_become, passing_for_parameters
from autoshim.errors import AutoshimError
from autoshim.routing.installation import Installation
from autoshim.tensor import packing

_REPLACED = (
    "This Parameter was replaced when its module moved, because the profiler was recording its shape. "
    "Move the module before the profiler starts, or take its parameters and make its optimizer after the move."
)


class _Replaced(nn.Parameter):
    """The class of a Parameter that had to be replaced. Using one raises, since the module no longer holds it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise AutoshimError(_REPLACED)


class _Move(threading.local):
    #: During a module's conversion, the Parameters that could not change, and their successors, by the former's id.
    replaced: dict[int, tuple[Tensor, Tensor]] | None = None


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type

    def is_ours(old: Tensor, new: Tensor) -> bool:
        # A move to or from `meta` replaces the Parameter on every device, and loaders count on it.
        return {old.device.type, new.device.type} - {"cpu"} == {device_type}

    move = _Move()

    def successor(old: Tensor, new: Tensor) -> Tensor:
        """The old Parameter with the new values. If it cannot change, one new Parameter for all who shared it."""
        if can_become(old):
            become(old, new, new.grad)
            return old
        assert move.replaced is not None
        return move.replaced.setdefault(id(old), (old, new))[1]

    def apply_outermost(wrapped: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if move.replaced is not None:
            return apply(wrapped, module, args, kwargs)
        move.replaced = {}
        try:
            return apply(wrapped, module, args, kwargs)
        finally:
            replaced, move.replaced = move.replaced, None
            for old, _ in replaced.values():
                old.__class__ = _Replaced

    def apply(wrapped: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        parameters = framework.own_parameters(module)
        before = dict(parameters.items())  # A TorchScript module's table is no dict.
        if args and not isinstance(args[0], _PackingResults):  # `_apply` passes the same function on to each child.
            args = (_PackingResults(args[0]), *args[1:])
        try:
            with passing_for_parameters(before.values()):
                return wrapped(*args, **kwargs)
        finally:  # Also after running out of memory, so that the move can be undone.
            for name, new in list(parameters.items()):
                old = before.get(name)
                if old is None or new is None or new is old or not is_ours(old, new):
                    continue
                if not torch.__future__.get_overwrite_module_params_on_conversion():
                    parameters[name] = successor(old, new)

    installation.patch(*framework.MODULE_APPLY, apply_outermost)

    data: Any = Tensor.data

    def set_data(tensor: Tensor, new: Tensor) -> None:
        try:
            data.__set__(tensor, new)
        except RuntimeError as error:
            if "incompatible tensor type" not in str(error) or not tensor.is_leaf or not is_ours(tensor, new):
                raise
            # PyTorch leaves the gradient on the old device. Python code cannot attach such a gradient, so it is moved
            # too.
            gradient = tensor.grad if tensor.shape == new.shape else None
            become(tensor, new, None if gradient is None else gradient.detach().to(new))

    installation.replace(Tensor, "data", property(data.__get__, set_data))


class _PackingResults:
    """A module's conversion, after which a weight that became bfloat16 or float8 takes that dtype's bytes."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert

    def __call__(self, tensor: Tensor) -> Tensor:
        result = self._convert(tensor)
        return result if result.dtype == tensor.dtype else packing.packed(result)
