"""One device call, made on the CPU as well."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim._torch.pytree import tree_map_only
from autoshim.backends.base import Backend
from autoshim.diagnosis.comparison.compare import CPU, Difference, compare_call, is_random
from autoshim.diagnosis.isolation.spec import CallSpec, TensorSpec
from autoshim.diagnosis.verify import tolerance
from autoshim.ops.call import Call, map_tensors, tensors_in
from autoshim.routing.routes.cpu import run_on_host


class Reference:
    """The CPU's answer to a call. Create it before the device runs the call, which may mutate the inputs."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._spec = CallSpec.of(call.op, (), call.arguments)
        inputs = {id(tensor): tensor for tensor in call.inputs}
        self._copies = {key: _on_host(call.backend, tensor) for key, tensor in inputs.items()}
        for out in call.tensors(call.op.outs):
            # Give the CPU an empty `out=`. Some CPU kernels resize it, and warn unless it was empty.
            self._copies.setdefault(id(out), torch.empty(0, dtype=out.dtype, device=CPU))
        self._before = self._with(self._copies)
        self._expected = self._answers(self._copies)
        views = (tensor for tensor in call.tensors(call.op.written) if id(tensor) in inputs and not tensor.is_cpu)
        self._viewed = [
            (view, base, _on_host(call.backend, base)) for view in views if (base := memory.base_of(view)) is not None
        ]

    @classmethod
    def of(cls, call: Call) -> Reference | None:
        """The reference for a call.

        None if a tensor is sparse or a subclass, or if the op would consume the CPU's random numbers.
        """
        if not all(map(_is_ordinary, tensors_in(call.arguments.values()))):
            return None
        if "generator" not in call.arguments and is_random(call.op.overload, (), call.arguments):
            return None
        return cls(call)

    def difference(self, result: Any) -> Difference | None:
        """The first difference from the CPU in the device's result or in an argument that it mutated, or None."""
        if not all(map(_is_ordinary, tensors_in([result]))):
            return None
        actual = map_tensors(lambda tensor: _on_host(self._call.backend, tensor), _outcome(self._call, result))
        found = self._compare(actual)
        if found is not None and found.kind == "value":
            with contextlib.suppress(RuntimeError):  # With other inputs, the CPU may refuse the call.
                return self._compare(self._without_rounding(actual))
        return found

    def lost_its_write(self) -> bool:
        """Whether the call changed a view but not its base.

        All of the base is compared, as a backend may hide the view's offset.
        """

        def is_still(tensor: Tensor, before: Tensor) -> bool:
            now = _on_host(self._call.backend, tensor)
            return now.shape != before.shape or bool(((now == before) | (now.isnan() & before.isnan())).all())

        return any(
            not is_still(view, self._copies[id(view)]) and is_still(base, before) for view, base, before in self._viewed
        )

    def spec(self) -> CallSpec:
        """The call, with the range of each input's values."""

        def bounded(spec: TensorSpec) -> TensorSpec:
            if not (tensor := next(tensors)).numel() or tensor.is_complex():
                return spec
            bounds = tuple(bound.item() for bound in tensor.double().aminmax())
            return dataclasses.replace(spec, bounds=bounds) if all(map(math.isfinite, bounds)) else spec  # type: ignore[arg-type]

        tensors = iter(tensors_in(self._before.arguments[name] for name in self._spec.arguments))
        return CallSpec(self._spec.op, tree_map_only(TensorSpec, bounded, self._spec.arguments))

    def _with(self, copies: dict[int, Tensor]) -> Call:
        arguments = {name: map_tensors(lambda t: copies[id(t)], value) for name, value in self._call.arguments.items()}
        if "device" in arguments:
            arguments["device"] = CPU
        if "generator" in arguments:
            arguments["generator"] = torch.Generator()
        return self._call.replace(**arguments)

    def _answers(self, copies: dict[int, Tensor]) -> list[Any]:
        written = self._call.tensors(self._call.op.written)
        call = self._with(copies | {id(tensor): copies[id(tensor)].clone() for tensor in written})
        return _outcome(call, run_on_host(call))

    def _compare(self, actual: list[Any]) -> Difference | None:
        args, kwargs = self._before.apply(lambda *args, **kwargs: (args, kwargs))
        pairs = zip(actual, self._expected, strict=True)
        return next(filter(None, (compare_call(self._call.op.overload, args, kwargs, *pair) for pair in pairs)), None)

    def _without_rounding(self, actual: list[Any]) -> list[Any]:
        def rerun(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
            return tensors_in(self._answers({key: change(tensor) for key, tensor in self._copies.items()}))

        accepted = iter(tolerance.without_rounding(self._before, tensors_in(actual), tensors_in(self._expected), rerun))
        return map_tensors(lambda _: next(accepted), actual)


def _outcome(call: Call, result: Any) -> list[Any]:
    """A call's result, followed by the other arguments that it wrote.

    For an `out=` call, the result is `out` itself.
    """
    op = call.op
    results = zip(op.returned, result if len(op.returned) > 1 else [result], strict=False)
    given = tuple(call.arguments[name] if name else value for name, value in results)
    others = ([call.arguments[name]] for name in sorted(op.written) if name not in op.returned)
    return [given[0] if len(given) == 1 else given, *others]


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _on_host(backend: Backend, tensor: Tensor) -> Tensor:
    if not tensor.numel():  # Copying an empty tensor to the CPU raises on some backends.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return tensor if tensor.is_cpu else backend.to_host(tensor)[0]
