"""Progress indicators for commands. They are drawn only on a terminal, and erased when done."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")


@contextlib.contextmanager
def waiting(label: str) -> Iterator[None]:
    """A spinner and a clock, for work of unknown length. Print nothing inside the block."""
    with _display(progress.TimeElapsedColumn()) as display:
        display.add_task(label, total=None)
        yield


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield the items while showing a progress bar."""
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with _display(*columns) as display:
        yield from display.track(items, total, description=label)


def _display(*columns: progress.ProgressColumn) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.SpinnerColumn("line"),  # This spinner is ASCII, so every code page can show it.
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
