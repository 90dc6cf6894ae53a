"""A serializable description of a call without its data, from which it can be rebuilt with random values."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch.pytree import tree_leaves, tree_map, tree_map_only
from autoshim.backends.base import Backend
from autoshim.ops import Op, families
from autoshim.ops.call import Call, describe, dtype_name

# The values that PyTorch passes for these arguments when the program omits them.
_IMPLIED: dict[str, Any] = {"layout": torch.strided, "pin_memory": False, "memory_format": torch.preserve_format}


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    stride: tuple[int, ...]
    offset: int = 0
    on_device: bool = True
    #: The range of its values, where that is known. Indices have to be rebuilt within it.
    bounds: tuple[float, float] | None = None

    def __str__(self) -> str:
        return f"{'' if self.on_device else 'cpu '}{dtype_name(self.dtype)}{list(self.shape)}"

    @property
    def is_plain(self) -> bool:
        """Whether the tensor is contiguous and has no storage offset."""
        return not self.offset and torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous()

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """The shape to allocate: the tensor's own if `is_plain`, and otherwise that of its flat storage."""
        if self.is_plain:
            return self.shape
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (self.offset + max(reach, 0) + 1,)

    def limits(self, parameter: str) -> tuple[float, float]:
        """The range for made-up values, both ends included."""
        if self.bounds is not None:
            return self.bounds
        if self.dtype.is_floating_point or self.dtype.is_complex or self.dtype == torch.bool:
            return 0, 1
        return (0, 0) if parameter in families.SELECTORS or parameter == "target" else (1, 9)

    def build(self, parameter: str, device: torch.device, generator: torch.Generator) -> Tensor:
        low, high = self.limits(parameter)
        unit = torch.rand(self.memory_shape, generator=generator, dtype=torch.float64, device="cpu")
        is_whole = not (self.dtype.is_floating_point or self.dtype.is_complex)
        values = (low + unit * (high - low + 1)).floor().clamp(max=high) if is_whole else low + unit * (high - low)
        memory = values.to(self.dtype).to(device if self.on_device else "cpu")
        # Make the view on the device, since a transfer would make it contiguous.
        return memory if self.is_plain else memory.as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class CallSpec:
    op: str  #: An overload's name, such as `aten::sum.IntList_out`.
    arguments: dict[str, Any]  #: Every argument by name, with a `TensorSpec` for each tensor.

    def __str__(self) -> str:
        shown = (f"{name}={describe(value)}" for name, value in self.arguments.items() if self.is_shown(name))
        return f"{self.label}({', '.join(shown)})"

    @property
    def label(self) -> str:
        return ops.get(self.op).label

    def is_shown(self, name: str) -> bool:
        """Whether an argument is worth printing: it is no `out=`, and differs from its default."""
        op = ops.get(self.op)
        value, default = self.arguments[name], op.defaults[name]
        return name not in op.outs and value not in (default, _IMPLIED.get(name, default))

    @property
    def tensors(self) -> list[TensorSpec]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, TensorSpec)]

    def on_meta(self) -> Call:
        """The call with meta tensors in place of device tensors, which is enough to test a rule's conditions."""

        def empty(tensor: TensorSpec) -> Tensor:
            place = "meta" if tensor.on_device else "cpu"
            return torch.empty_strided(tensor.shape, tensor.stride, dtype=tensor.dtype, device=place)

        arguments = tree_map_only(TensorSpec, empty, self.arguments)
        return Call(Backend("meta", "meta", "Meta"), ops.get(self.op), (), arguments)

    def build(self, device: torch.device, seed: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments for `ops.get(spec.op)(*args, **kwargs)`. One seed gives the same values on any device."""
        generator = torch.Generator().manual_seed(seed)

        def make(name: str, value: Any) -> Any:
            if isinstance(value, torch.device):
                return value if value.type == "cpu" else device
            return value.build(name, device, generator) if isinstance(value, TensorSpec) else value

        made = {name: tree_map(functools.partial(make, name), value) for name, value in self.arguments.items()}
        return tuple(made.pop(name) for name in ops.get(self.op).positional), made

    @classmethod
    def of(cls, op: Op, args: Iterable[Any], kwargs: dict[str, Any]) -> CallSpec:
        """Describe a call as a kernel receives it. No tensor's values are read."""
        return cls.from_list(loads(dumps([op.name, list(args), kwargs])))

    @classmethod
    def from_list(cls, call: list[Any]) -> CallSpec:
        """From `[name, args, kwargs]`, as `loads` gives it."""
        name, args, kwargs = call
        op = ops.get(name)
        return cls(name, op.defaults | dict(zip(op.positional, args, strict=False)) | kwargs)


def _encode(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested:
            return None
        strided = value.layout == torch.strided
        stride = value.stride() if strided else torch.empty(value.shape, device="meta").stride()
        return {"$tensor": [value.shape, value.dtype, stride, strided and value.storage_offset(), not value.is_cpu]}
    if isinstance(value, TensorSpec):
        return {"$tensor": list(vars(value).values())}
    if isinstance(value, CallSpec):
        return {"$call": [value.op, (), value.arguments]}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"$torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    # A generator or a storage cannot be rebuilt.
    return {"$complex": [value.real, value.imag]} if isinstance(value, complex) else None


def _decode(table: dict[str, Any]) -> Any:
    match table:
        case {"$tensor": fields}:
            return TensorSpec(*(tuple(field) if isinstance(field, list) else field for field in fields))  # type: ignore[arg-type]
        case {"$call": call}:
            return CallSpec.from_list(call)
        case {"$torch": name}:
            return getattr(torch, name)
        case {"$device": name}:
            return _device(name)
        case {"$complex": parts}:
            return complex(*parts)
    return table


def _device(name: str) -> torch.device:
    """Parse a device name. A renamed backend that this process has not loaded becomes "privateuseone"."""
    try:
        return torch.device(name)
    except RuntimeError:
        return torch.device("privateuseone")


#: Encode and decode JSON that may hold specs or a kernel's arguments. A tensor is decoded as its `TensorSpec`.
dumps = json.JSONEncoder(default=_encode, check_circular=False, separators=(",", ":")).encode
loads = json.JSONDecoder(object_hook=_decode).decode
