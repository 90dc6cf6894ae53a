"""Changing the attributes of modules and classes, in a way that can be undone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import wrapt

_ABSENT = object()


class Patcher:
    def __init__(self) -> None:
        self.undo = ExitStack()  #: Closing this stack undoes every change, in reverse order.

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. The undo restores the original, unless the program has set the attribute since."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        @self.undo.callback
        def restore() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)

    def replace_copies(self, replacements: Mapping[int, Any], within: tuple[str, ...] = ()) -> None:
        """Update earlier by-name imports, such as `from torch import zeros`, given replacements by the original's id.

        Of torch's own modules, only those `within` these packages change.
        """
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            is_exempt = package in ("torch", "autoshim") or package in sys.stdlib_module_names
            if issubclass(type(module), ModuleType) and (not is_exempt or name.startswith(within)):
                for attribute, value in list(vars(module).items()):
                    if id(value) in replacements:
                        self.replace(module, attribute, replacements[id(value)])

    def after_import(self, module: str, action: Callable[[Any], None]) -> None:
        """Act on a module now or when the program imports it, unless this has been undone by then."""
        actions = [action]
        # wrapt never drops an import hook, so the hook must not keep this object alive.
        self.undo.callback(actions.clear)
        wrapt.register_post_import_hook(lambda imported: [act(imported) for act in actions], module)
