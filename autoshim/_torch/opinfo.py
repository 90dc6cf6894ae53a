"""PyTorch's own catalogue of operators and sample inputs, which takes seconds to import and so loads on first use."""

from __future__ import annotations

import functools
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoshim.errors import AutoshimError


@functools.cache
def _catalogue() -> dict[str, Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ModuleNotFoundError as error:
        raise AutoshimError(f"PyTorch's operator samples need a missing package: pip install {error.name}") from None
    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in op_db}


def names() -> dict[str, str]:
    """Each entry's full name (`div.floor_rounding`), with the name of the function that it samples (`div`)."""
    return {name: info.name for name, info in _catalogue().items()}


@dataclass(frozen=True)
class _Lookup:
    """A picklable reference to an OpInfo function that pickle cannot name, such as a lambda."""

    name: str
    attribute: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(_catalogue()[self.name], self.attribute)(*args, **kwargs)


class Entry:
    """One operator of the catalogue."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._info = _catalogue()[name]
        self.takes_out: bool = self._info.supports_out
        self.differentiable: bool = self._info.supports_autograd
        self.binary = type(self._info).__name__ == "BinaryUfuncInfo"

    def function(self, in_place: bool = False) -> Callable[..., Any] | None:
        """The operator as a picklable function, or None if it has no such variant.

        Only a function that pickle cannot name makes the other process import the catalogue.
        """
        attribute = "inplace_variant" if in_place else "op"
        function = getattr(self._info, attribute)
        try:
            pickle.dumps(function)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            return _Lookup(self.name, attribute)
        return function

    def traceable(self, in_place: bool = False) -> Callable[..., Any] | None:
        """The operator itself, since Dynamo cannot trace the lookup that `function` may return."""
        return self._info.inplace_variant if in_place else self._info.op

    def spellings(self) -> set[str]:
        """The function's name, and its aliases."""
        return {self._info.name, *(alias.name for alias in self._info.aliases)}

    def dim_positions(self) -> set[int]:
        """The positions at which some overload takes one or more axes."""
        packet = getattr(torch.ops.aten, self._info.aten_name or self._info.name.replace(".", "_"), None)
        schemas = [getattr(packet, overload)._schema for overload in packet.overloads()] if packet else []
        return {i for schema in schemas for i, argument in enumerate(schema.arguments) if names_axes(argument.name)}

    def samples(self, dtype: torch.dtype, requires_grad: bool, seed: int) -> Iterator[tuple[tuple, dict[str, Any]]]:
        """The arguments of each sample, on the CPU; none if the CPU lacks the dtype."""
        import numpy  # `_catalogue` has imported it already, or has raised a clear error.

        if dtype not in self._info.supported_dtypes("cpu"):
            return
        torch.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
        for sample in self._info.sample_inputs_func(self._info, "cpu", dtype, requires_grad):
            factory = {"device": "cpu"} if self._info.is_factory_function else {}
            yield (sample.input, *sample.args), {**sample.kwargs, **factory}


def module_samples(kind: type, dtype: torch.dtype) -> list[tuple[Callable[..., Any], tuple, dict[str, Any]]]:
    """Instances of a module's class on the CPU, each with the arguments of a call. Not every class has any."""
    _catalogue()  # Raises a clear error if a package that the samples need is missing.
    from torch.testing._internal.common_modules import module_db

    return [
        (kind(*each.constructor_input.args, **each.constructor_input.kwargs), call.args, call.kwargs)
        for info in module_db
        if info.module_cls is kind and dtype in info.dtypes
        for each in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=True)
        if (call := each.forward_input) is not None
    ]


def names_axes(argument: str) -> bool:
    """Whether an argument of this name holds one or more axes."""
    return argument.rstrip("012") in {"dim", "dims", "axis", "dimension", "start_dim", "end_dim"}


class Watch(TorchDispatchMode):
    """Hands each op that runs to `around(op, args, kwargs)`, which must call it."""

    def __init__(self, around: Callable[[Any, tuple, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        return self.around(func, args, kwargs or {})
