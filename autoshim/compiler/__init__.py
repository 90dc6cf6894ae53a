"""The `torch.compile` backend "autoshim", which is the default for a served device.

Dynamo traces the program, and `graph` runs each of its graphs by recording and replaying the launches.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from autoshim import ops
from autoshim._torch import callers, dispatch, dynamo, subclass
from autoshim.compiler import fusion, graph
from autoshim.ops.call import Call, needs_grad
from autoshim.recording.replayer import Replayer
from autoshim.routing.installation import Installation
from autoshim.tensor.shim import ShimTensor

NAME = "autoshim"

_AUTOGRAD = "autograd is recording. Only calls under torch.no_grad() or torch.inference_mode() are compiled"
_WATCHED = "verify, `autoshim debug` or the policy has turned replays off"


@dataclass
class Compiling:
    """What one `enable()` has set up."""

    installation: Installation
    said: set[str]
    #: Whether `as_cuda` is on. Other `torch.compile` backends would then generate code for a real CUDA device.
    is_as_cuda: bool = False
    graphs_run: int = 0


#: The current `Compiling`, in a list that is empty while the shim is off. It is global, since a compiled function
#: outlives the `enable()` under which it was made.
current: list[Compiling] = []


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type
    current.append(Compiling(installation, set()))
    installation.undo.callback(current.clear)

    def describe(wrapped: Any, describer: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        if tensor.device.type != device_type or tensor.layout != torch.strided or not _lacks_a_storage(tensor):
            return wrapped(*args, **kwargs)
        return dynamo.described_without_storage(wrapped, describer, tensor, **kwargs)

    def written(overload: dispatch.Overload, args: Any, kwargs: Any) -> list[Tensor]:
        op = ops.find(subclass.name_of(overload))
        if op is None or not op.written:
            return []
        call = Call(installation.backend, op, args, kwargs)
        return call.tensors(call.written)

    def set_up(module: Any) -> None:
        dynamo.register_backend(module, NAME, Backend())
        dynamo.trace_as_tensor(module, ShimTensor)
        dynamo.trace_recurrent_layers(module, device_type, installation.patch)
        dynamo.note_writes(module, written, installation.patch)
        if dynamo.IS_BEFORE_2_5:
            from autoshim._torch import old_dynamo

            old_dynamo.fill_the_gaps(installation.patch)
        table = installation.table
        # Have Dynamo trace PyTorch's composite. The backend's own kernel, such as DirectML's `reshape`, cannot take
        # fake tensors.
        for op in table.own:
            if table.is_above_autograd(op) and table.composite(op) == dispatch.IMPLICIT:
                installation.undo.enter_context(dynamo.tracing_the_composite(op.overload, f"Autograd{table.key}"))
        installation.patch(*dynamo.frame_converter(module), functools.partial(_convert_frame, module))

    def empty_cache(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if installation.replayer:
            installation.replayer.forget()
        return wrapped(*args, **kwargs)

    if hasattr(device_module := getattr(torch, device_type, None), "empty_cache"):
        installation.patch(device_module, "empty_cache", empty_cache)
    installation.patch(torch, "compile", _compile)
    installation.patch(*dynamo.DESCRIBER, describe)
    for target in dynamo.FALLBACKS:
        installation.patch(*target, functools.partial(dynamo.fallback_on_the_cpu, device_type))
    installation.after_import(dispatch.COMPILER, set_up)


def _lacks_a_storage(tensor: Tensor) -> bool:
    return isinstance(tensor, ShimTensor) or (type(tensor) in (Tensor, nn.Parameter) and not dynamo.has_storage(tensor))


@dataclass(unsafe_hash=True)  # Not frozen, since Dynamo sets attributes on it.
class Backend:
    """autoshim's backend for Dynamo. A graph with no device tensor goes to Inductor if `inductor` has its settings."""

    inductor: tuple[Any, ...] | None = field(default=None, hash=False)
    __name__ = NAME

    def __call__(self, module: GraphModule, example_inputs: list[Any], **_: Any) -> Callable[..., Any]:
        values = dynamo.examples_of(list(module.graph.nodes))
        backend = current[0].installation.backend if current else None
        if backend is None or all(tensor.device.type != backend.device_type for tensor in values):
            return module.forward if self.inductor is None else dynamo.inductor(*self.inductor)(module, example_inputs)
        if graph.records_gradients(module):
            _say_uncompiled(_AUTOGRAD)
            return module.forward
        backend.fuse(module)
        fusion.fuse(module, backend)
        return functools.partial(_run, graph.Graph(module, backend.device_type, _replayer))


def _run(compiled: graph.Graph, *args: Any) -> Any:
    for compiling in current:
        compiling.graphs_run += 1
    return compiled.run(*args)


def _replayer() -> Replayer | None:
    return current[0].installation.replayer if current else None


def _compile(compile_: Callable[..., Any], _: None, args: Any, options: dict[str, Any]) -> Any:
    """Wrap `torch.compile` to use autoshim's backend.

    `fullgraph` is turned off, so that untraceable code still runs.
    """
    options = dict(options)
    model, backend = args[0] if args else options.pop("model", None), options.get("backend", "inductor")
    # Leave other backends alone. PyTorch's `cond` and `flex_attention` name one that generates no code, and need
    # `fullgraph`.
    is_ours = backend in ("inductor", NAME) or (current[0].is_as_cuda and callers.is_program())
    if not is_ours or options.get("disable"):
        return compile_(model, **options)
    if model is None:
        return functools.partial(torch.compile, **options | ({"backend": NAME} if current[0].is_as_cuda else {}))
    mode, inductors, dynamic = options.pop("mode", None), options.pop("options", None), options.get("dynamic")
    uses_inductor = backend == "inductor" and not current[0].is_as_cuda
    ours = Backend((mode, inductors, dynamic) if uses_inductor else None)
    compiled = compile_(model, **options | {"backend": ours, "fullgraph": False})
    if isinstance(compiled, nn.Module):
        compiled.forward = _unless_pointless(compiled.forward, model, model)
    elif compiled is not model:
        compiled = _unless_pointless(compiled, model, getattr(model, "__self__", None))
    return compiled


def _unless_pointless(compiled: Callable[..., Any], original: Callable[..., Any], owner: Any) -> Callable[..., Any]:
    """Skip Dynamo for a call that would not be replayed anyway, and say so if its first call runs no graph."""
    is_first = True

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        if not current:
            return original(*args, **kwargs)
        compiling, replayer = current[0], _replayer()
        if not (is_first or replayer is None or torch.is_grad_enabled()):
            return compiled(*args, **kwargs)
        modules = (each for each in (owner, *args) if isinstance(each, nn.Module))
        tensors = subclass.nested_tensors((args, kwargs, [[*module.parameters()] for module in modules]))
        ours = [each for each in tensors if each.device.type == compiling.installation.backend.device_type]
        if (replayer is None and (ours or not tensors)) or needs_grad(ours):
            _say_uncompiled(_WATCHED if replayer is None else _AUTOGRAD)
            return original(*args, **kwargs)
        before, result = compiling.graphs_run, compiled(*args, **kwargs)
        if is_first and ours and compiling.graphs_run == before and not compiling.said:
            _say_uncompiled("Dynamo found no graph", ". Set TORCH_LOGS=graph_breaks to see what stops it")
        is_first = False
        return result

    return call


def _convert_frame(module: Any, convert: Callable[..., Any], converter: Any, args: Any, kwargs: Any) -> Any:
    if not isinstance(dynamo.backend_of(converter), Backend):
        return convert(*args, **kwargs)
    try:
        with dynamo.settings(module):
            return convert(*args, **kwargs)
    except Exception as error:
        code = args[0].f_code
        if code.co_flags & inspect.CO_GENERATOR:  # Dynamo never starts tracing in a generator's frame.
            raise
        summary = next(iter(str(error).strip().splitlines()), type(error).__name__)
        _say_uncompiled("tracing failed", f" in `{code.co_name}`: {summary[:200].rstrip('.')}")
        raise dynamo.skipping_the_frame(module, error) from error


def _say_uncompiled(reason: str, details: str = "") -> None:
    if current and reason not in current[0].said:
        current[0].said.add(reason)
        warnings.warn(f"autoshim: torch.compile leaves code uncompiled, since {reason}{details}.", stacklevel=1)
