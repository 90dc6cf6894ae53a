"""The public functions. Each checks its arguments and hands over to the session."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import TypeVar

import torch

from autoshim import files
from autoshim.backends import discovery
from autoshim.backports import require_in_time
from autoshim.errors import AutoshimError
from autoshim.files import StrPath
from autoshim.policy import load
from autoshim.reporting.profile import Profile
from autoshim.reporting.report import Report
from autoshim.session import Diagnostics, Restorer, Settings, session

Wrappable = TypeVar("Wrappable", torch.Tensor, torch.nn.Module)


def enable(
    policy: StrPath | Iterable[StrPath] | None = None,
    *,
    builtin: bool = True,
    devices: str | torch.device | Iterable[str | torch.device] | None = None,
    as_cuda: bool | str = False,
    backports: bool = False,
    strict: bool = False,
    observe: bool = False,
    verify: bool | float = False,
    report: StrPath | bool | None = True,
    full_report: bool = False,
) -> Restorer:
    """Shim the whole process, before or after the backend's import. In a `with` block, shim only that long.

    Args:
        policy: Policy files, which come before `AUTOSHIM_POLICY`, `./autoshim.toml` and the shipped ones.
        builtin: False drops the shipped policies. Missing kernels are still served.
        devices: Device types to serve, such as `["cuda"]`. By default, the out-of-tree backend that the program loads.
        as_cuda: Load the installed backend and present it as CUDA. A name, such as `"directml:1"`, chooses one.
        backports: Give torch 2.4 what current libraries expect of 2.6, with its stricter `torch.load`. Call this
            before those libraries are imported.
        strict: Raise `StrictError` in place of any trip to the CPU.
        observe: Change nothing, and only account for the backend's own fallbacks.
        verify: Repeat each device op on the CPU and name the first that differs. A fraction checks that share of them.
        report: A `.json` or `.html` file to write at exit, besides the summary. False or None prints nothing.
        full_report: At exit, print a row for every rerouted op in place of the summary.
    """
    if not isinstance(verify, int | float) or not 0 <= verify <= 1:
        raise AutoshimError(f"verify must be True, False or a share between 0 and 1, not {verify!r}")
    paths = [policy] if isinstance(policy, str | os.PathLike) else policy or []
    destination = bool(report) if report is None or isinstance(report, bool) else files.require_writable(report)
    job = session.job  # Under `autoshim run`, a script's own call adds to the command line and takes nothing away.
    if not isinstance(as_cuda, bool | str):
        raise AutoshimError(f"as_cuda must be True, False or a backend's name, not {as_cuda!r}")
    served = tuple(job.devices) or None if devices is None else (*device_types(devices), *job.devices)
    chosen = as_cuda if isinstance(as_cuda, str) and as_cuda else job.as_cuda
    if (as_cuda or chosen) and "cuda" in (served or ()):
        raise AutoshimError('devices=["cuda"] means a real NVIDIA GPU, which as_cuda puts out of reach. Give only one.')
    if backports and not job.backports:
        require_in_time()
    settings = Settings(
        policies=tuple(load([*job.policy, *paths], builtin=False, ambient=not job.folder)),
        builtin=builtin and job.builtin,
        devices=served,
        as_cuda=discovery.to_present_as_cuda(chosen) if as_cuda or chosen else "",
        backports=bool(backports) or job.backports,
        strict=strict or job.strict,
        observe=observe or job.observe,
        verify=max(verify, job.verify),
        report=destination,
        full_report=full_report,
        diagnostics=_diagnostics() if verify or job.verify or job.record else None,
    )
    return session.apply(settings)


@functools.cache
def _diagnostics() -> Diagnostics:
    from autoshim.diagnosis.watching.instruments import Instruments  # Few runs need them, and `enable()` must be quick.

    return Instruments(session.job)


def device_types(devices: str | torch.device | Iterable[str | torch.device]) -> tuple[str, ...]:
    """Return the device types, without indices. Raises for a type that autoshim cannot serve."""
    listed = [devices] if isinstance(devices, str | torch.device) else devices
    types = tuple(dict.fromkeys(str(device).partition(":")[0].lower() for device in listed))
    known = discovery.device_names()
    for name in types:
        if name not in known:
            raise AutoshimError(f"autoshim cannot serve the device {name!r}. Choose from: {', '.join(known)}.")
    return types


def disable() -> None:
    """Restore every kernel and patch, however often `enable()` was called. The report keeps its rows."""
    session.apply(None)


def report() -> Report:
    """What every reroute in this process has cost so far."""
    return session.ledger.report()


def profile(*, max_cpu_calls: int | None = None, max_bytes_to_host: int | None = None) -> Profile:
    """Count one region: `with autoshim.profile() as p: step()`, then `p.report`.

    With a budget, the block raises `BudgetError` at its end if more calls or bytes than that left the device.
    """
    return Profile(session.ledger, max_cpu_calls, max_bytes_to_host)


def wrap(tensor_or_module: Wrappable) -> Wrappable:
    """Shim just these tensors and what is computed from them, backward included. It needs no `enable()`."""
    return session.stand_in_dispatcher.wrap(tensor_or_module)
