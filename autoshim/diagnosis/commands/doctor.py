"""The checks that `autoshim doctor` runs on a backend. They run in a worker process, since any of them may crash."""

from __future__ import annotations

import contextlib

import torch

from autoshim.backends import discovery
from autoshim.diagnosis.comparison.compare import compare
from autoshim.errors import AutoshimError
from autoshim.policy import Policy, load
from autoshim.session import Settings, session


def torch_version() -> list[str]:
    return [str(torch.__version__)]


def numpy() -> list[str]:
    """Return NumPy's version after converting a tensor, since an incompatible NumPy fails only then."""
    import numpy

    torch.from_numpy(numpy.ones(1)).numpy()
    return [numpy.__version__]


def backend(device: str | None) -> list[str]:
    found = discovery.load(device)
    return [f'{found} {found.version}, as the device "{found.device_type}"']


def adapters(device: str | None) -> list[str]:
    found = discovery.load(device)
    lines = []
    for index, name in enumerate(found.adapters()):
        has_float64 = found.has_trait("float64", torch.device(found.device_type, index))
        lines.append(f"{index}: {name}, {'with' if has_float64 else 'without'} float64")
    if not lines:
        raise AutoshimError("the backend finds no adapter. Install or update the GPU's driver.")
    return lines


def gpu(device: str | None) -> list[str]:
    """Raise if the default adapter is not a GPU. Otherwise there are no lines to show."""
    found = discovery.load(device)
    if not found.has_trait("gpu", found.device()):
        raise AutoshimError(f"{found.device()} is a CPU. Install the GPU's driver, or use the adapter that is a GPU.")
    return []


def policies(device: str | None, paths: list[str], builtin: bool) -> list[str]:
    """The policies that apply to the backend, in order of precedence."""
    found = discovery.load(device)
    return _listed([policy for policy in load(paths, builtin) if Policy.merge([policy], found).files])


def all_policies(paths: list[str], builtin: bool) -> list[str]:
    """Every policy, for when no backend loads and so none can be selected."""
    return _listed(load(paths, builtin))


def _listed(found: list[Policy]) -> list[str]:
    counts = "{} (rules: {}, stand-ins: {}, patches: {})"
    return [counts.format(p.files[0], len(p.rules), len(p.stand_ins), len(p.patches)) for p in found] or ["none"]


def smoke_test(device: str | None, paths: list[str] | None, builtin: bool = True) -> list[str]:
    """Train a small net for two steps, and compare it with the CPU's. Without `paths`, the shim is off."""
    place = discovery.load(device).device()
    expected = _train(torch.device("cpu"))
    with contextlib.ExitStack() as stack:
        if paths is not None:
            settings = Settings(tuple(load(paths, builtin=False)), (place.type,), report=False, builtin=builtin)
            stack.enter_context(session.apply(settings))
        difference = compare(_train(place), expected)
    if difference is not None:
        raise AutoshimError(str(difference))
    return ["two training steps give the CPU's answer"]


def _train(device: torch.device) -> list[torch.Tensor]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).to(device)
    inputs = torch.randn(5, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = model(inputs)
        (outputs * outputs).mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]
