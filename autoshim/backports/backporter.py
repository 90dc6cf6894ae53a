"""Helpers that add functions and modules to torch, and can be undone."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from autoshim._torch.memory import scriptable
from autoshim.errors import AutoshimError
from autoshim.patcher import Patcher


class Backporter(Patcher):
    """A patcher for backports.

    A backport must still work after it is undone, since libraries import functions by name.
    """

    def extend(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Put `function` in place of `owner.name`. It gets the original as its first argument."""
        if not hasattr(owner, name):
            raise AutoshimError(f"the backports cannot be installed: this torch has no {owner.__name__}.{name}")
        original = getattr(owner, name)

        @functools.wraps(original)
        def extended(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        self.replace(owner, name, extended)

    def replace_op(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Replace the Python function of an ATen op. TorchScript still compiles calls of the function to that op."""
        self.undo.enter_context(scriptable(function, f"aten::{name}"))
        self.replace(owner, name, function)

    def add_module(self, path: str, **names: Any) -> None:
        """Make a module importable, once its package has been imported."""
        package, _, name = path.rpartition(".")
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(path, None))
        vars(module).update(names)

        def add(parent: Any) -> None:
            self.replace(parent, name, module)
            sys.modules[path] = module
            self.undo.callback(sys.modules.pop, path, None)

        self.after_import(package, add)
