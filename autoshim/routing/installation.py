"""Everything that `enable()` has put in place for one backend, and the way to take it out again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import wrapt

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.hooks import Hooks, Layer, Level
from autoshim.ops import Op
from autoshim.routing.router import Router

#: wrapt's form: `wrapper(wrapped, instance, args, kwargs)`.
Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

_ABSENT = object()


class Installation:
    """What a patch, the stand-ins and the diagnostic instruments are given, to add themselves to."""

    def __init__(self, router: Router) -> None:
        self.router = router
        self.backend = router.backend
        self.policy = router.rule_index.policy
        self.table = router.rule_index.table("aten")
        self.undo = ExitStack()  #: Closing it restores everything, last first.
        self.hooks = Hooks(self.backend, self.table)
        self._is_open = True
        self.undo.callback(setattr, self, "_is_open", False)

    def hook(
        self, op: Op | str, wrap: Callable[[Op, Kernel], Kernel], level: Level = Level.PATCH, **traits: Any
    ) -> None:
        """Put a layer around one of PyTorch's ops on this backend. The traits are `Layer`'s other fields."""
        self.hooks.add(ops.get(op) if isinstance(op, str) else op, Layer(level, wrap, **traits))

    def take_over(self, op: str, kernel: Kernel, dormant: bool = False) -> None:
        """Put a kernel in place of the backend's own."""
        self.hook(op, lambda op, inner: kernel, needs_inner=False, dormant=dormant)

    def patch(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a function of a module or class."""
        patch(owner, name, wrapper, self.undo)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. If the program has set it again when this is undone, the program's value stays."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        @self.undo.callback
        def restore() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)

    def after_import(self, module: str, action: Callable[[Any], None]) -> None:
        """Act on a module now or when the program imports it, unless this has been undone by then."""
        wrapt.register_post_import_hook(lambda imported: action(imported) if self._is_open else None, module)

    def add_router(self) -> None:
        for op, layer in self.router.layers("aten"):
            self.hooks.add(op, layer)

    def register(self) -> None:
        """Hand the layers to the dispatcher. Other libraries' ops follow once they exist."""
        self.hooks.register(self.undo)
        self.after_import(dispatch.COMPILER, dispatch.hide_from_compiler)
        named = {selector.namespace for rule in self.policy.rules for selector in rule.ops}
        for namespace in (named | {"torchvision", "torchaudio"}) - {"aten"}:
            self.after_import(namespace, lambda module: self._register_library(module.__name__))

    def _register_library(self, namespace: str) -> None:
        hooks = Hooks(self.backend, self.router.rule_index.table(namespace))
        for op, layer in self.router.layers(namespace):
            hooks.add(op, layer)
        hooks.register(self.undo)


def patch(owner: Any, name: str, wrapper: Wrapper, undo: ExitStack) -> None:
    """Wrap `owner.name` until `undo` closes. If the program has wrapped it again by then, ours stays but is inert."""
    inherited = name not in vars(owner)
    original = wrapt.resolve_path(owner, name)[2]
    active = True
    ours = wrapt.FunctionWrapper(original, wrapper, enabled=lambda: active)
    setattr(owner, name, ours)

    @undo.callback
    def restore() -> None:
        nonlocal active
        active = False
        if vars(owner).get(name) is ours:
            delattr(owner, name) if inherited else setattr(owner, name, original)
