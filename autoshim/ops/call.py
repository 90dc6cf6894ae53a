"""One call of an op, with its arguments by name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from autoshim.backends.base import Backend
from autoshim.ops import families
from autoshim.ops.schema import Op

_PROMOTING_SCALARS = ("self", "other", "exponent", "min", "max")

#: The most multiply-adds in one kernel of attention. Windows resets a GPU that it cannot preempt for two seconds. This
#: much work takes 0.7 s on a slow integrated GPU (50 GFLOPS).
MAX_ATTENTION_WORK = 1 << 34


class Call:
    has_fitting_outs = False  #: Whether its `out=` tensors are known to have the results' shapes and dtypes.
    has_new_outs = False  #: Whether the `out=` tensors were also just allocated, so that nothing aliases them.
    has_own_kernel = False  #: Whether the router has planned it as a kernel of autoshim's own.
    #: The in-place overload that the program called, if this call is its `out=` form with `out=self`.
    in_place_form: Op | None = None

    def __init__(self, backend: Backend, op: Op, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        self.backend = backend
        self.op = op
        # The dispatcher leaves out arguments that have their default value.
        self.arguments = arguments = op.defaults | kwargs
        arguments.update(zip(op.positional, args))  # noqa: B905  # Naming `strict` makes `zip` twice as slow.

    def __str__(self) -> str:
        given = {name: value for name, value in self.arguments.items() if value is not None}
        shown = (f"{name}={describe(value)}" for name, value in given.items() if name not in self.op.outs)
        return f"{self.op.label}({', '.join(shown)})"

    def replace(self, /, **changes: Any) -> Call:
        return Call(self.backend, self.op, (), self.arguments | changes)

    def apply(self, function: Callable[..., Any]) -> Any:
        """Call a function that has the op's signature."""
        values, count = self.arguments, len(self.op.positional)
        if count == len(values):
            return function(*values.values())
        items = list(values.items())
        return function(*[value for _, value in items[:count]], **dict(items[count:]))

    def kernel(self, serve: Callable[[Call], Any]) -> Callable[..., Any]:
        """Return a kernel for this op that packs its arguments into a `Call` and passes that to `serve`."""
        backend, op = self.backend, self.op
        return lambda *args, **kwargs: serve(Call(backend, op, args, kwargs))

    def converting(self, converters: dict[str, Callable[[Any], Any]], kernel: Callable[..., Any]) -> Callable[..., Any]:
        """A kernel that converts the named arguments of a call of this op, and then calls `kernel`."""
        op = self.op
        by_position = [(op.positional.index(name), each) for name, each in converters.items() if name in op.positional]
        by_name = [(name, each) for name, each in converters.items() if name not in op.positional]
        defaults = [op.defaults[name] for name in op.positional[: max([i + 1 for i, _ in by_position], default=0)]]

        def converted(*args: Any, **kwargs: Any) -> Any:
            values = [*args, *defaults[len(args) :]]
            for position, convert in by_position:
                values[position] = convert(values[position])
            for name, convert in by_name:
                kwargs[name] = convert(kwargs.get(name, op.defaults[name]))
            return kernel(*values, **kwargs)

        return converted if converters else kernel

    def run(self) -> Any:
        """Make the call through the dispatcher, so that autoshim's hooks run too."""
        return self.apply(self.op)

    def as_functional(self) -> Call | None:
        """The same call on the op's functional variant, or None if the op has none."""
        op = self.op.functional
        if op is None or op is self.op:
            return None if op is None else self
        values = [value for name, value in self.arguments.items() if name not in self.op.outs]
        return Call(self.backend, op, (), dict(zip(op.defaults, values, strict=True)) | self.accumulation)

    @property
    def accumulation(self) -> dict[str, torch.dtype]:
        """The `dtype=` keyword that a reduction infers from its output tensor if none was given. Otherwise empty."""
        written = self.tensors(self.op.outs or self.op.positional[: self.op.is_in_place])
        is_open = self.arguments.get("dtype", ...) is None and "dtype" not in self.op.positional
        if is_open and written and self.inputs and torch.can_cast(self.inputs[0].dtype, written[0].dtype):
            return {"dtype": written[0].dtype}
        return {}

    def tensors(self, names: Iterable[str]) -> list[Tensor]:
        return tensors_in([self.arguments[name] for name in names])

    @cached_property
    def inputs(self) -> list[Tensor]:
        return self.tensors(self.op.tensor_inputs)

    @property
    def written(self) -> frozenset[str]:
        """The arguments that this call writes. Batch norm leaves its statistics alone unless it trains."""
        is_inference = self.arguments.get("training") is False and "running_mean" in self.arguments
        return frozenset(self.op.outs) if is_inference else self.op.written

    @cached_property
    def operand_names(self) -> list[str]:
        """The tensor inputs that hold data, as opposed to indices, masks and class labels."""
        names = [name for name in self.op.tensor_inputs if name not in families.SELECTORS]
        if "target" in names and not self.arguments["target"].is_floating_point():
            names.remove("target")
        return names

    @cached_property
    def operands(self) -> list[Tensor]:
        return self.tensors(self.operand_names)

    @property
    def numbers(self) -> list[complex]:
        """The Python numbers that take part in type promotion."""
        values = map(self.arguments.get, _PROMOTING_SCALARS)
        return [value for value in values if isinstance(value, int | float | complex)]

    @cached_property
    def common_dtype(self) -> torch.dtype:
        """The dtype to which PyTorch promotes the operands."""
        return common_dtype(self.operands, self.numbers)

    @property
    def is_complex(self) -> bool:
        """Whether the call takes or returns complex numbers."""
        values = self.arguments.values()
        dtypes = [self.arguments.get("dtype"), *(tensor.dtype for tensor in tensors_in(values))]
        makes_one = self.op.family in families.MAKING_COMPLEX or complex in map(type, values)
        return makes_one or any(dtype is not None and dtype.is_complex for dtype in dtypes)

    @cached_property
    def needs_grad(self) -> bool:
        """Whether autograd records the call."""
        return needs_grad(self.inputs)

    @cached_property
    def rank(self) -> int:
        """The highest rank among the inputs, or among the `out=` tensors if there is no input."""
        return max((tensor.dim() for tensor in self.inputs or self.tensors(self.op.outs)), default=0)

    @property
    def device(self) -> torch.device:
        """The device of the results: the `device` argument, or else that of the first tensor that is not on the CPU."""
        named = self.arguments.get("device")
        if named is not None:
            return named
        devices = (tensor.device for tensor in tensors_in(self.arguments.values()) if not tensor.is_cpu)
        return next(devices, torch.device("cpu"))

    @property
    def has_empty_operand(self) -> bool:
        """Whether a required input has no elements. The values of `index_put` and `masked_scatter` may be empty."""
        required = (p.name for p in self.op.parameters if (p.type == "Tensor" or p.name == "indices") and not p.is_out)
        placed = {"_index_put_impl": "values", "masked_scatter": "source"}.get(self.op.family)
        return not all(tensor.numel() for tensor in self.tensors(name for name in required if name != placed))

    @property
    def has_numbers_for_tensors(self) -> bool:
        """Whether a Python number stands where the schema says Tensor, as the 2 of `x * 2` does."""
        return any(isinstance(self.arguments[name], int | float | complex) for name in self.op.tensor_inputs)

    def require_one_device(self) -> None:
        """Raise PyTorch's error if the tensors are on different devices. A route that copies them would hide that."""
        device = None
        for name in self.op.tensor_inputs + self.op.outs:
            value = self.arguments[name]
            for tensor in (value,) if isinstance(value, Tensor) else tensors_in([value]):
                here = tensor.device
                if here == device or (tensor.is_cpu and self._may_be_on_the_cpu(name, tensor)):
                    continue
                if device is not None and self.op.family != "copy":
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two devices, "
                        f"{device} and {here}! (in {self.op.label})"
                    )
                device = here

    def _may_be_on_the_cpu(self, name: str, tensor: Tensor) -> bool:
        is_scalar = tensor.dim() == 0 and name not in self.op.written
        return is_scalar or name in families.MAY_BE_ON_THE_CPU or tensor.shape == (0,)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among arguments or results, lists included."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply a function to each tensor of an argument or a result."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if isinstance(value, list):
            return items
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)  # A NamedTuple keeps its class.
    return value


def common_dtype(tensors: Iterable[Tensor], numbers: Iterable[complex]) -> torch.dtype:
    """The dtype to which PyTorch promotes some tensors and Python numbers."""
    first, *rest = sorted(tensors, key=lambda tensor: tensor.dim() == 0)
    others: list[Any] = [tensor for tensor in rest if tensor.dtype != first.dtype]
    for other in (*others, *numbers):
        first = torch.empty((0,) * min(first.dim(), 1), dtype=torch.result_type(first, other), device="cpu")
    return first.dtype


def needs_grad(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd records an op on these tensors."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def broadcast_shape(tensors: Iterable[Tensor]) -> tuple[int, ...] | None:
    """The shape to which tensors broadcast, or None if they do not."""
    return broadcast_sizes(tensor.shape for tensor in tensors)


def broadcast_sizes(shapes: Iterable[Sequence[int]]) -> tuple[int, ...] | None:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns]
    return None if any(len(size) > 1 for size in sizes) else tuple(size.pop() for size in reversed(sizes))


def score_bytes(query: Tensor, key: Tensor) -> int:
    """The size in bytes of the attention scores, `query @ key.mT`."""
    batch = itertools.zip_longest(query.shape[-3::-1], key.shape[-3::-1], fillvalue=1)
    return math.prod(map(max, batch)) * math.prod(query.shape[-2:-1] + key.shape[-2:-1]) * query.itemsize


def attention_work(query: Tensor, key: Tensor) -> int:
    """The multiply-adds of the product that makes attention's scores."""
    return score_bytes(query, key) // query.itemsize * math.prod(query.shape[-1:])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: Any) -> str:
    """An argument as a message shows it: `float32[2, 3]` for a tensor, never its data."""
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value[:9]))}{', ...' if len(value) > 9 else ''}]"
    return repr(value) if isinstance(value, str) else str(value).removeprefix("torch.")
