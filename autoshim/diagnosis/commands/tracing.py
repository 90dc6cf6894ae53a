"""Finding which ops a PyTorch function, module or optimizer calls on a device, by running its samples there."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from autoshim._torch import opinfo
from autoshim._torch.dispatch import Kernel
from autoshim._torch.pytree import tree_map
from autoshim._torch.subclass import nested_tensors
from autoshim.diagnosis.isolation.trial import Target, open_device
from autoshim.dispatch.reroute import this_thread
from autoshim.ops.call import Call, dtype_name
from autoshim.reporting.profile import Profile
from autoshim.reporting.report import Report
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level
from autoshim.session import session

_SAMPLES = 8  # The most samples to run for each OpInfo entry.
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)  # The first dtype that has samples is used.

Sample = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Trace(NamedTuple):
    samples: int  #: How many samples ran without an error.
    dtype: str
    report: Report
    native: list[str]  #: The ops that went to the backend's own kernels.
    errors: list[str]  #: The errors of the samples that fail on the device and pass on the CPU.


def trace(target: Target, name: str) -> Trace | None:
    """Run the samples of a name such as `fft.rfft` or `LSTM`, forward and backward. None if it has no samples."""
    device, native, ran, errors = open_device(target), set[str](), 0, []
    for dtype in _DTYPES:
        if samples := list(_samples(name, dtype)):
            break
    else:
        return None
    with session.instrumented(functools.partial(_note_kernels, native)), Profile(session.ledger, None, None) as profile:
        for sample in samples:
            try:
                _run(sample, device)
                ran += 1
            except Exception as error:
                # Report the error only if the CPU passes, since some samples are meant for CUDA alone.
                with contextlib.suppress(Exception):
                    _run(sample, torch.device("cpu"))
                    errors.append(f"{type(error).__name__}: {error}".splitlines()[0])
    return Trace(ran, dtype_name(dtype), profile.report, sorted(native), errors)


def similar_names(name: str) -> list[str]:
    """Names that have samples, for one that was mistyped."""
    return difflib.get_close_matches(name, {*_functions(), *_classes()} - {name}, cutoff=0.75)


@functools.cache
def _classes() -> dict[str, type]:
    kinds = torch.nn.Module, torch.optim.Optimizer
    named = {**vars(torch.nn), **vars(torch.optim)}
    return {name: value for name, value in named.items() if isinstance(value, type) and issubclass(value, kinds)}


@functools.cache
def _functions() -> dict[str, list[str]]:
    """Map each function's name to its OpInfo entries.

    `fft.rfft` is also listed as `fft_rfft` and `rfft`, unless another function has that name.
    """
    found: dict[str, list[str]] = {}
    for entry in opinfo.names():
        for name in opinfo.Entry(entry).spellings():
            found.setdefault(name.removeprefix("nn.functional."), []).append(entry)
    for name, entries in list(found.items()):
        found.setdefault(name.replace(".", "_"), entries)
        found.setdefault(name.rpartition(".")[2], entries)
    return found


def _samples(name: str, dtype: torch.dtype) -> Iterator[Sample]:
    kind = _classes().get(name)
    if kind is None and name.lower() not in _functions():
        kind = next((each for known, each in _classes().items() if known.lower() == name.lower()), None)
    if kind is None:
        yield from _function_samples(name.lower(), dtype)
    elif issubclass(kind, torch.optim.Optimizer):
        yield functools.partial(_two_steps, kind), (torch.ones(2, 3, dtype=dtype),), {}
    elif samples := opinfo.module_samples(kind, dtype):
        yield from _spread(samples)
    else:  # Use the samples of the functions that the module's `forward` calls.
        for called in getattr(kind, "forward").__code__.co_names:  # noqa: B009
            if hasattr(torch.nn.functional, called) or called == kind.__name__.lower():
                yield from _function_samples(called, dtype)


def _function_samples(name: str, dtype: torch.dtype) -> Iterator[Sample]:
    for entry in map(opinfo.Entry, _functions().get(name, ())):
        requires_grad = entry.differentiable and (dtype.is_floating_point or dtype.is_complex)
        function: Any = entry.function()
        yield from _spread([(function, *sample) for sample in entry.samples(dtype, requires_grad, seed=0)])


def _spread(samples: list[Sample]) -> list[Sample]:
    """A few evenly spaced samples. Those with empty tensors are left out, since they take atypical routes."""
    usual = [sample for sample in samples if all(tensor.numel() for tensor in nested_tensors(sample[1:]))] or samples
    return usual[:: -(-len(usual) // _SAMPLES) or 1]


def _two_steps(kind: Callable[..., Any], weight: torch.Tensor) -> None:
    optimizer = kind([weight.requires_grad_()], lr=0.1)

    def closure() -> torch.Tensor:
        weight.grad = weight.detach().clone()
        return torch.ones(())

    for _ in range(2):
        optimizer.step(closure)


def _run(sample: Sample, device: torch.device) -> None:
    def move(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.detach().to(device).requires_grad_(leaf.requires_grad) if is_tensor else leaf

    function = sample[0]
    args, kwargs = tree_map(move, sample[1:])
    if "device" in kwargs:
        kwargs["device"] = device
    if isinstance(function, torch.nn.Module):
        function.to(device)
    outputs = [output for output in nested_tensors(function(*args, **kwargs)) if output.requires_grad]
    torch.autograd.backward(outputs, [torch.ones(each.shape, dtype=each.dtype).to(each.device) for each in outputs])


def _note_kernels(seen: set[str], installation: Installation) -> None:
    def layer(call: Call, inner: Kernel) -> Kernel:
        label = call.op.label

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if this_thread.reroute is None:  # Skip the calls that a route makes.
                seen.add(label)
            return inner(*args, **kwargs)

        return kernel

    for op in installation.table.own:
        if not op.is_memory_op:
            installation.hook(op, layer, Level.NATIVE)
