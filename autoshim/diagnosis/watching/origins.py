"""Where in the user's program a kernel call comes from, even one that the autograd engine makes."""

from __future__ import annotations

import sys
import threading
from typing import Any, NamedTuple

from autoshim._torch import dispatch, observing
from autoshim.reporting import sites, wording
from autoshim.reporting.sites import Site

_NODES_REMEMBERED = 1 << 17


def place(site: Site) -> str:
    return wording.place({"file": site[0], "line": site[1]})


class Origin(NamedTuple):
    site: Site | None
    node: str | None = None  #: In a backward pass, the autograd node.
    forward_site: Site | None = None  #: The line that made that node.

    def __str__(self) -> str:
        text = f"at {place(self.site)}" if self.site else "at an unknown line"
        if self.node:
            text += f", in {self.node}" + (f", which {place(self.forward_site)} made" if self.forward_site else "")
        return text

    @classmethod
    def from_list(cls, fields: list[Any]) -> Origin:
        """Rebuild an origin from JSON, which turns its tuples into lists."""
        return cls(*(tuple(field) if isinstance(field, list) else field for field in fields))  # type: ignore[arg-type]


class Origins:
    """Remembers the line that made each autograd node.

    Anomaly mode does that too, but is slow as it formats a whole stack.
    """

    def __init__(self) -> None:
        self._made: dict[int, dict[int, tuple[int, Site | None]]] = {}  # Each thread numbers its nodes from 0.

    def note_forward(self) -> None:
        """Record the current line for the newest autograd node, unless it has one.

        Every kernel must call this, since the first kernel after a node is made belongs to that node's op.
        """
        number, made = observing.newest_node_number(), self._made.setdefault(threading.get_ident(), {})
        known = made.get(number % _NODES_REMEMBERED)
        if known is None or known[0] != number:
            made[number % _NODES_REMEMBERED] = number, sites.current()

    def current(self) -> Origin:
        node = observing.running_node()
        if node is None:
            return Origin(sites.current())
        name, number = node
        entries = {thread: made.get(number % _NODES_REMEMBERED) for thread, made in self._made.copy().items()}
        lines = {thread: entry[1] for thread, entry in entries.items() if entry and entry[0] == number}
        if len(lines) > 1:
            frames = sys._current_frames()
            waiting = {thread for thread, frame in frames.items() if frame.f_code.co_name == dispatch.BACKWARD_ENTRY}
            lines = {thread: line for thread, line in lines.items() if thread in waiting}
        distinct = set(lines.values())
        return Origin(sites.current(), name, distinct.pop() if len(distinct) == 1 else None)
