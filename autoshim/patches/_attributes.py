"""Setting an attribute that is not a function, until an installation is undone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoshim.installation import Installation

_ABSENT = object()


def replace(installation: Installation, owner: Any, name: str, value: Any) -> None:
    """If the program has set it again by then, the program's value stays."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    @installation.undo.callback
    def restore() -> None:
        if vars(owner).get(name) is value:
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
