"""The one owner of autoshim's global state."""

from __future__ import annotations

import atexit
import dataclasses
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import wrapt

from autoshim import backports, tensor
from autoshim._torch import dispatch
from autoshim.backends import descriptors, discovery
from autoshim.backends.base import Backend
from autoshim.errors import AutoshimError
from autoshim.launch import cuda_requests, stacks, windows
from autoshim.launch.job import Job
from autoshim.launch.saving import save_report
from autoshim.patcher import Patcher
from autoshim.policy import Policy, load
from autoshim.policy.model import Patch
from autoshim.policy.sources import shipped
from autoshim.reporting.ledger import Ledger
from autoshim.routing import error_advice
from autoshim.routing.installation import Installation, patch
from autoshim.routing.resolver import Resolver
from autoshim.routing.router import Router

#: The patches that need no entry in a policy: for every backend, and for every out-of-tree one.
_COMMON_PATCHES = ("printing",)
_DEFAULT_PATCHES = (
    *_COMMON_PATCHES,
    "device_module",
    "pinned_memory",
    "queues",
    "distributed",
    "library_ops",
    "recurrent_cells",
    "replay",
    "compile",
)

#: Adds layers of its own to a backend's hooks, to watch the calls.
Instrument = Callable[[Installation], None]


class Diagnostics(Protocol):
    """The per-process state of `verify` and `autoshim debug`."""

    def install(self, installation: Installation, verify: float) -> None: ...

    def finish(self) -> str | None:
        """The verdict of `verify`, if it was ever on."""


@dataclass(frozen=True)
class Settings:
    """The arguments of `enable()`, checked."""

    policies: tuple[Policy, ...]  #: The user's policies, without the shipped ones.
    devices: tuple[str, ...] | None = None
    strict: bool = False
    observe: bool = False
    verify: bool | float = False
    report: Path | bool = True
    instruments: tuple[Instrument, ...] = ()
    diagnostics: Diagnostics | None = None
    builtin: bool = False  #: Whether the shipped policies come after the user's.
    as_cuda: str = ""  #: The module of the backend to present as CUDA, with any `:index`. Empty if there is none.
    backports: bool = False
    full_report: bool = False

    @property
    def serves_out_of_tree(self) -> bool:
        return bool(self.as_cuda) or self.devices is None or not descriptors.OPT_IN.keys() >= set(self.devices)


class Session(Patcher):
    def __init__(self) -> None:
        super().__init__()
        self.job = Job.current()
        self.ledger = Ledger(self.job.folder)
        self.settings: Settings | None = None
        self.installations: dict[str, Installation] = {}  #: By dispatch key.
        self.stand_in_dispatcher = tensor.ShimDispatcher(self._unregistered)
        self._lock = threading.RLock()
        self._awaited: set[str] = set()
        self._report_at_exit: Path | bool = True
        self._is_report_full = False
        self._diagnostics: Diagnostics | None = None
        self._pid = os.getpid()
        atexit.register(self._finish)

    def apply(self, settings: Settings | None) -> Restorer:
        """Install `settings` in place of the current ones, or uninstall with None. A failure restores the old state."""
        with self._lock:
            earlier = self.settings
            try:
                for installation in self.installations.values():
                    for action in installation.before_undo:
                        action()
            finally:
                self._switch(earlier, settings)
            return Restorer(self, earlier)

    def _switch(self, earlier: Settings | None, settings: Settings | None) -> None:
        try:
            self._install(settings)
        except BaseException:
            self._install(earlier)
            raise
        if settings is not None:
            self._report_at_exit, self._is_report_full = settings.report, settings.full_report

    def instrumented(self, *instruments: Instrument) -> Restorer:
        """Add instruments to what is installed. With the shim off, they watch the bare backend."""
        settings = self.settings or Settings((), observe=True, report=False)
        return self.apply(dataclasses.replace(settings, instruments=settings.instruments + instruments))

    def _unregistered(self, device: torch.device) -> Installation | None:
        """Build an installation for `wrap()` on a device that is not served. Its hooks are never registered."""
        backend = discovery.opted_in(device.type) if device.type in descriptors.OPT_IN else discovery.loaded()
        if backend is None or backend.device_type != device.type:
            return None
        with self._lock:
            installation = Installation(self._new_router(backend, Settings(tuple(load(builtin=False)), builtin=True)))
            with installation.undo:  # Keep the patches' layers, but undo their changes to PyTorch itself.
                _add_patches(installation, f"{backend.folder}.")
            installation.add_router()
            return installation

    def _install(self, settings: Settings | None) -> None:
        self.undo.close()
        self.installations.clear()
        self.settings = settings
        if settings is None:
            return
        self._diagnostics = settings.diagnostics or self._diagnostics
        stacks.show_on_crash(self.job.folder, self.undo)
        if sys.platform == "win32" and torch.distributed.is_available():
            patch(torch.distributed.TCPStore, "__init__", windows.store_without_libuv, self)
        if settings.backports:  # First, so that the patches of `as_cuda` find what the backports add.
            backports.install(self.undo)
        for name in dict.fromkeys(settings.devices or ()):
            if name in descriptors.OPT_IN:
                self._serve(discovery.opted_in(name), settings)
        if settings.as_cuda:
            try:
                discovery.load(settings.as_cuda)
            except ImportError as error:  # Usually, another package has replaced the torch that it was built for.
                raise AutoshimError("the backend cannot be imported. `autoshim doctor` says how to fix it.") from error
        elif self.job.folder:
            cuda_requests.watch(self.job, self)
        wanted = dataclasses.replace(
            self.job, as_cuda=settings.as_cuda or self.job.as_cuda, backports=settings.backports or self.job.backports
        )
        if wanted != self.job:
            self.undo.enter_context(wanted.inherited())
        if settings.serves_out_of_tree:
            self._await_backend(settings)

    def _await_backend(self, settings: Settings) -> None:
        """Serve the out-of-tree backend now or once it is imported, since its kernels would replace earlier hooks."""
        self._serve_loaded_backend()
        if "PrivateUse1" in self.installations:
            return
        named = {name for policy in settings.policies for name in policy.backends} - descriptors.OPT_IN.keys()
        for module in (named | descriptors.MODULES.keys()) - self._awaited - sys.modules.keys():
            self._awaited.add(module)  # wrapt cannot remove an import hook, so each module gets just one.
            wrapt.register_post_import_hook(lambda _: self._serve_loaded_backend(), module)

        def on_unknown_backend(register: Any, _: Any, args: Any, kwargs: Any) -> None:
            register(*args, **kwargs)
            if self._awaited.isdisjoint(sys.modules):
                self._serve_loaded_backend()

        patch(torch, dispatch.DEVICE_MODULE_REGISTRAR, on_unknown_backend, self)

    def _serve_loaded_backend(self) -> None:
        with self._lock:
            settings, backend = self.settings, discovery.loaded()
            if settings and settings.serves_out_of_tree and backend and backend.key not in self.installations:
                self._serve(backend, settings)

    def _serve(self, backend: Backend, settings: Settings) -> None:
        installation = Installation(self._new_router(backend, settings))
        try:
            if backend.key != "PrivateUse1":
                _add_patches(installation, defaults=_COMMON_PATCHES)
            elif settings.as_cuda:
                _present_as_cuda(installation, settings.as_cuda)
            else:
                _add_patches(installation, defaults=_COMMON_PATCHES if settings.observe else _DEFAULT_PATCHES)
            installation.add_router()
            self.stand_in_dispatcher.install(installation)
            if not settings.observe:
                error_advice.install(installation)
            if self._diagnostics is not None:
                self._diagnostics.install(installation, settings.verify)
            for instrument in settings.instruments:
                instrument(installation)
            if settings.verify or settings.instruments or settings.observe or self.job.record:
                installation.replayer = None
            installation.register()
        except BaseException:
            installation.undo.close()
            raise
        self.undo.enter_context(installation.undo)
        self.installations[backend.key] = installation

    def _new_router(self, backend: Backend, settings: Settings) -> Router:
        policies = settings.policies + (shipped(backend.name) if settings.builtin else ())
        resolver = Resolver(backend, Policy.merge(policies, backend), settings.observe)
        self.ledger.describe(f"{backend} {backend.version}", resolver.policy.files)
        return Router(resolver, self.ledger, settings.strict)

    def _finish(self) -> None:
        destination = self._report_at_exit
        self.ledger.flush()
        if os.getpid() != self._pid:  # A forked child would repeat what its parent reports.
            return
        verdict = self._diagnostics and self._diagnostics.finish()
        if destination is False:
            return
        # Under `autoshim run --verify` and `debug`, the command prints the verdict.
        if verdict and not (self.job.verify or self.job.record):
            print(verdict, file=sys.stderr)
        report = self.ledger.report()
        # Under `autoshim run`, the command prints one summary for all processes.
        if report.rows and (self._is_report_full or not self.job.folder):
            report.print(file=sys.stderr, full=self._is_report_full)
        # A spawned worker runs its parent's `enable()` again, and so has the same destination.
        if isinstance(destination, Path) and (report.rows or multiprocessing.parent_process() is None):
            try:
                # `sys.last_value` is set after an uncaught exception.
                save_report(report, destination, completed=not hasattr(sys, "last_value"))
            except AutoshimError as error:
                print(f"autoshim: {error}", file=sys.stderr)


def _add_patches(installation: Installation, prefix: str = "", defaults: Sequence[str] = ()) -> None:
    """Install the patches that the policy names, and then the defaults that it does not switch off."""
    policy = installation.policy
    entries = (*policy.patches, *(Patch(name, enabled=True, reason="") for name in defaults))
    for name in dataclasses.replace(policy, patches=entries).enabled_patches():
        if name.startswith(prefix):
            importlib.import_module(descriptors.PATCHES[name]).install(installation)


def _present_as_cuda(installation: Installation, choice: str) -> None:
    from autoshim.patches import _cuda  # Few runs need it, and `enable()` must be quick.

    _add_patches(installation, defaults=_DEFAULT_PATCHES + _cuda.NEEDS)
    index = choice.partition(":")[2]
    _cuda.install(installation, int(index) if index else None)


class Restorer:
    """What `enable()` returns: at the end of a `with` block, it brings back the state from before."""

    def __init__(self, owner: Session, earlier: Settings | None) -> None:
        self._owner = owner
        self._earlier = earlier

    def __enter__(self) -> Restorer:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owner.apply(self._earlier)


session = Session()
