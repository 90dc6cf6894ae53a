"""One call with its data, in a form that runs alike on the CPU and on a device, in any process."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from autoshim._torch.opinfo import Watch
from autoshim._torch.pytree import tree_leaves, tree_map
from autoshim._torch.subclass import nested_tensors
from autoshim.diagnosis.comparison.compare import CPU, Difference, Tolerance, compare, is_random
from autoshim.diagnosis.comparison.ties import Ties, ties_of

Layout = Literal["plain", "strided", "offset", "transposed", "expanded"]
Form = Literal["forward", "backward", "in-place", "out", "out-empty", "arguments"]


@dataclass(frozen=True)
class OnHost:
    """A tensor argument that stays on the CPU."""

    tensor: torch.Tensor


@dataclass
class Case:
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    form: Form = "forward"
    layout: Layout = "plain"
    tolerance: Tolerance | None = None
    # Set by `solved`, from a run on the CPU.
    expected: Any = None
    random: bool = False
    ties: Ties | None = None
    cotangents: list[torch.Tensor] = field(default_factory=list)

    def run(self, device: torch.device) -> Any:
        """Call the function on copies of the arguments on `device`, and return whatever is to be judged."""
        args, kwargs = tree_map(lambda leaf: self._place(leaf, device), (self.args, self.kwargs))
        if "device" in kwargs:
            kwargs["device"] = device
        if self.form in ("out", "out-empty"):
            kwargs["out"] = self._destination(args, kwargs, device)
        result = self.function(*args, **kwargs)
        if self.form == "backward":
            return self._gradients(result, nested_tensors((args, kwargs)), device)
        if self.form == "arguments":
            originals = tree_leaves((self.args, self.kwargs))
            return [
                new for old, new in zip(originals, tree_leaves((args, kwargs)), strict=False) if torch.is_tensor(old)
            ]
        # Mutated arguments are compared as well as results: a kernel may get one right and the other wrong.
        if self.form == "in-place":
            return args[0], result
        return result if self.form == "forward" else (kwargs["out"], result)

    def solved(self) -> Case | None:
        """This case with the CPU's answer, or None if the CPU raises or its answer is not repeatable."""
        case = replace(self)
        try:
            case.expected = case.run(CPU)
            case._find_nondeterminism()
            # Check that the CPU repeats its answer. Some kernels accept invalid arguments and return uninitialized
            # memory.
            steady = case.judge(case.run(CPU), CPU) is None
        except Exception:
            return None
        return (
            case if steady and all(tensor.layout == torch.strided for tensor in nested_tensors(case.expected)) else None
        )

    def judge(self, actual: Any, device: torch.device) -> Difference | None:
        return compare(actual, self.expected, self.tolerance, values=not self.random, ties=self.ties, device=device)

    def describe(self) -> str:
        """The arguments in one line: `float32[2,3], 1, keepdim=True`."""
        named = [f"{name}={_describe(value)}" for name, value in self.kwargs.items() if name != "device"]
        return ", ".join([*map(_describe, self.args), *named])

    def pack(self) -> bytes:
        """Bytes for `pickle.loads`.

        Tensors are written as raw bytes, since their own pickling is slow and uses `torch.load`, which may be patched.
        """
        buffer = io.BytesIO()
        _Packer(buffer).dump(self)
        return buffer.getvalue()

    def _find_nondeterminism(self) -> None:
        """Note whether the ops that run draw random numbers or choose among ties."""

        def around(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
            self.random |= is_random(op, args, kwargs)
            self.ties = ties_of(op, args, kwargs) or self.ties
            return op(*args, **kwargs)

        # Use a separate run, since a dispatch mode can change results. Ops that fail under one count as deterministic.
        with contextlib.suppress(Exception), Watch(around):
            self.run(CPU)

    def _place(self, leaf: Any, device: torch.device) -> Any:
        if isinstance(leaf, OnHost):
            return leaf.tensor.clone()
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return _lay_out(leaf.detach(), self.layout, device).requires_grad_(leaf.requires_grad)

    def _destination(self, args: tuple, kwargs: dict[str, Any], device: torch.device) -> Any:
        def blank(like: torch.Tensor) -> torch.Tensor:
            return torch.ones(like.shape if self.form == "out" else 0, dtype=like.dtype).to(device)

        return tree_map(blank, self.function(*args, **kwargs) if self.expected is None else self.expected[0])

    def _gradients(self, result: Any, inputs: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        outputs = [output for output in nested_tensors(result) if output.requires_grad]
        inputs = [tensor for tensor in inputs if tensor.requires_grad]
        if not self.cotangents:
            self.cotangents = [torch.randn(output.shape, dtype=output.dtype) for output in outputs]
        cotangents = [_lay_out(cotangent, self.layout, device) for cotangent in self.cotangents]
        if not outputs or len(outputs) != len(cotangents):
            raise RuntimeError(f"{len(outputs)} outputs require a gradient, for {len(cotangents)} on the CPU")
        gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
        return [
            torch.zeros(tensor.shape, dtype=tensor.dtype).to(device) if gradient is None else gradient
            for tensor, gradient in zip(inputs, gradients, strict=True)
        ]


def _lay_out(tensor: torch.Tensor, layout: Layout, device: torch.device) -> torch.Tensor:
    """A copy of `tensor` on `device`, with the given layout.

    The view is made on the device, since a transfer would make it contiguous.
    """
    if layout == "plain" or tensor.dim() == 0:
        return tensor.to(device, copy=True)
    if layout == "strided":
        wide = tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1])
        wide[..., 1::2] = tensor
        return wide.to(device)[..., 1::2]
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1, *tensor.shape[1:]), tensor]).to(device)[1:]
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().to(device, copy=True).transpose(0, -1)
    return tensor[:1].contiguous().to(device, copy=True).expand(tensor.shape)


def _describe(value: Any) -> str:
    if isinstance(value, OnHost):
        return f"cpu:{_describe(value.tensor)}"
    if isinstance(value, torch.Tensor):
        return f"{_describe(value.dtype)}[{','.join(map(str, value.shape))}]"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_describe, value))}]"
    return f"{value:.4g}" + "." * value.is_integer() if isinstance(value, float) else repr(value).removeprefix("torch.")


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        dense = value.detach().resolve_conj().resolve_neg().clone()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
        return _unpack_tensor, (data, dense.dtype, tuple(dense.shape), dense.stride(), value.requires_grad)


def _unpack_tensor(data: bytes, dtype: torch.dtype, shape: tuple, stride: tuple, requires_grad: bool) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.zeros(0, dtype=dtype)
    return flat.as_strided(shape, stride).requires_grad_(requires_grad)
