"""Everything that `enable()` has put in place for one backend, and the way to take it out again."""

from __future__ import annotations

import functools
import logging
import pkgutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
import wrapt

from autoshim import ops
from autoshim._torch import dispatch, dynamo
from autoshim._torch.dispatch import Kernel
from autoshim._torch.lookup import Missing
from autoshim.dispatch.hooks import Hooks, Original, for_fake_tensors
from autoshim.dispatch.implementations import Implementation, Kind
from autoshim.dispatch.kernel_table import KernelTable
from autoshim.ops import Op, validity
from autoshim.ops.call import Call
from autoshim.patcher import Patcher
from autoshim.routing.plan import Layer, Level
from autoshim.routing.router import Router

#: wrapt's form: `wrapper(wrapped, instance, args, kwargs)`.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

log = logging.getLogger("autoshim")


class Installation(Patcher):
    """One backend's hooks and patches. Patches, stand-ins and diagnostics register themselves through it."""

    def __init__(self, router: Router) -> None:
        super().__init__()
        self.router = router
        self.backend = router.backend
        self.policy = router.resolver.policy
        self.table = router.resolver.table("aten")
        self.is_registered = False
        #: Takes an error from a hooked call, and returns the error to raise in its place.
        self.explain: Callable[[Exception, Call], Exception] = lambda error, call: error
        self.kernels: dict[Op, Kernel] = {}  #: The kernel of each registered hook on the backend's key, by op.
        self.replayer: Any = None  #: The `Replayer`, or None if replay is off, as when `verify` has to see every call.
        #: Called before the program disables or replaces this installation, to raise any error that is still due.
        self.before_undo: list[Callable[[], None]] = []
        self._hooks = Hooks(self.backend, self.undo)
        self._layers: dict[Op, list[tuple[Level, Layer]]] = defaultdict(list)
        self._overrides = router.resolver.overrides
        self._without_original: set[Op] = set()
        self._deferred: set[Op] = set()
        self._pending: list[Callable[[], None]] = []
        self._routed: set[str] = set()
        self._library_watchers: list[Callable[[KernelTable], None]] = []
        self._lock = threading.RLock()

    @property
    def hooked(self) -> set[Op]:
        """The ops that have a layer, or a kernel in place of the backend's."""
        return self._layers.keys() | self._overrides.keys()

    def hook(self, op: Op | str, layer: Layer, level: Level = Level.PATCH) -> None:
        """Put a layer around an op on this backend."""
        op = _found(op)
        if op.name in self.backend.uncallable and op not in self._without_original and level > Level.PATCH:
            op = op.functional or op
        if (level, layer) not in self._layers[op]:
            self._layers[op].append((level, layer))

    def take_over(self, op: Op | str, kernel: Kernel, reason: str = "autoshim replaces the backend's kernel.") -> None:
        """Put a kernel in place of the backend's own."""
        op = _found(op)
        self._overrides[op] = Implementation(op.name, kernel, Kind.OVERRIDE, self.backend.folder, reason=reason)

    def add_kernel(self, implementation: Implementation) -> None:
        """Serve an op by a device kernel of autoshim's own. Its `kernel` takes a `Call` and returns the launch."""
        op, table, resolver = ops.get(implementation.op), self.table, self.router.resolver
        if not resolver.observe and (op in table.own or op in table.absent or table.composite(op)):
            resolver.kernels[op] = implementation

    def register_at(self, name: str, key: str, kernel: Kernel) -> None:
        """Put a kernel on another key than the backend's own, such as its autograd or autocast key."""
        self.when_registered(functools.partial(self._hooks.register, name, kernel, key))

    def defer(self, names: Iterable[str]) -> Callable[[], None]:
        """Leave ops unhooked until the returned function is called, unless they have layers other than a patch's.

        After that the hooks stay, since a kernel that another thread is in must not be removed.
        """
        waiting = set(map(ops.get, names))
        self._deferred |= waiting

        def register() -> None:
            with self._lock:
                self._register(filter(self._is_deferred, waiting))
                waiting.clear()

        return lambda: self.when_registered(register) if waiting else None

    def kernel(self, op: Op, original: Original) -> Kernel:
        """The kernel of an op's hook: it looks up the plan for each call, and runs that."""
        if op in self._overrides and op not in self._layers:
            return self._overrides[op].kernel
        return self.router.plans.kernel(
            lambda args, kwargs: self.plan(Call(self.backend, op, args, kwargs), original),
            functools.partial(self.router.resolver.constants, op),
            lambda error, args, kwargs: self.explain(error, Call(self.backend, op, args, kwargs)),
            functools.partial(self._on_first_call, op) if self.replayer and not op.is_memory_op else None,
        )

    def _on_first_call(self, op: Op, args: Any, kwargs: Any, plan: Kernel, replace: Any) -> Kernel:
        return self.replayer.on_first_call(Call(self.backend, op, args, kwargs), plan, replace)

    def plan(self, call: Call, original: Original) -> Kernel:
        """The op's layers around its kernel, for calls like this one."""
        if any(map(dynamo.is_fake, call.inputs)):
            return for_fake_tensors(call, self.router.resolver.table(call.op), original)
        override = self._overrides.get(call.op)
        kernel = override.kernel if override else original(call)
        if call.op in self.table.own and not override:
            kernel = self.backend.adapt(call, kernel)
        for _, layer in sorted(self._layers.get(call.op, ()), key=lambda entry: entry[0]):
            kernel = layer(call, kernel)
        return kernel

    def patch(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a function of a module or class."""
        patch(owner, name, wrapper, self)

    def before_inference_mode(self, action: Callable[[], None]) -> None:
        """Act whenever the program enters `torch.inference_mode`, and now if it has."""

        def enter(wrapped: Callable[..., Any], context: Any, args: Any, kwargs: Any) -> Any:
            if (context or args[0]).mode:
                action()
            return wrapped(*args, **kwargs)

        self.patch(torch.inference_mode, "__enter__", enter)
        if torch.is_inference_mode_enabled():
            action()

    def for_each_library(self, action: Callable[[KernelTable], None]) -> None:
        """Act on the backend's kernels for ATen, and on those for another library once that is imported."""
        action(self.table)
        self._library_watchers.append(action)

    def add_router(self, namespace: str = "aten") -> None:
        """Add the router's layer to the ops of a library that the rules need it on."""
        if namespace not in self._routed:
            self._routed.add(namespace)
            for op, needs_original in self.router.resolver.hooks(namespace).items():
                if not needs_original:
                    self._without_original.add(op)
                self.hook(op, self.router.plan, Level.ROUTER)
            lax = filter(self.table.composite, map(ops.get, validity.LAX_COMPOSITES if self.policy.backends else ()))
            for op in (*self.router.resolver.kernels, *lax):
                self.hook(op, self.router.plan, Level.ROUTER)

    def register(self) -> None:
        """Hand the hooks to the dispatcher. Other libraries' ops follow once they exist."""
        self.is_registered = True
        self.undo.callback(setattr, self, "is_registered", False)
        with dispatch.overriding_quietly():
            self._register(op for op in self.hooked if not self._is_deferred(op))
            while self._pending:
                self._pending.pop()()
        self.after_import(dispatch.COMPILER, dispatch.hide_from_compiler)
        named = {selector.namespace for rule in self.policy.rules for selector in rule.ops}
        for namespace in (named | {"torchvision", "torchaudio"}) - {"aten"}:
            self.after_import(namespace, lambda module: self._register_library(module.__name__))

    def _is_deferred(self, op: Op) -> bool:
        return op in self._deferred and all(level == Level.PATCH for level, _ in self._layers.get(op, ()))

    def when_registered(self, register: Callable[[], None]) -> None:
        if self.is_registered:
            with dispatch.overriding_quietly():
                register()
        elif register not in self._pending:
            self._pending.append(register)

    def _register_library(self, namespace: str) -> None:
        before = self.hooked
        self.add_router(namespace)
        for action in self._library_watchers:
            action(self.router.resolver.table(namespace))
        self.when_registered(functools.partial(self._register, self.hooked - before))

    def _register(self, hooked: Iterable[Op]) -> None:
        def make(op: Op, original: Original) -> Kernel:
            kernel = self.kernel(op, original)
            self.kernels.setdefault(op, kernel)
            return kernel

        for op in hooked:
            needs_original = op not in self._overrides and op not in self._without_original
            self._hooks.wrap(op, self.router.resolver.table(op), functools.partial(make, op), needs_original)


def _found(op: Op | str) -> Op:
    return ops.get(op) if isinstance(op, str) else op


class PatchedFunction(wrapt.FunctionWrapper):
    """A wrapped function that can be copied and pickled, since a model may hold one as an attribute."""

    def __init__(self, owner: Any, name: str, wrapper: Wrapper, enabled: Callable[[], bool]) -> None:
        super().__init__(wrapt.resolve_path(owner, name)[2], wrapper, enabled)
        self._self_place = owner, name

    def __copy__(self) -> PatchedFunction:
        return self

    def __deepcopy__(self, memo: Any) -> PatchedFunction:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        owner, name = self._self_place
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)


def patch(owner: Any, name: str, wrapper: Wrapper, patcher: Patcher) -> None:
    """Wrap `owner.name`. If the program wraps it again before the undo, our wrapper stays but is disabled."""
    if isinstance(owner, Missing) or not hasattr(owner, name):  # A later torch may drop a private function.
        return log.warning("autoshim cannot patch %s of %r, which torch %s lacks.", name, owner, torch.__version__)
    undone: list[bool] = []
    patcher.replace(owner, name, PatchedFunction(owner, name, wrapper, enabled=lambda: not undone))
    patcher.undo.callback(undone.append, True)
