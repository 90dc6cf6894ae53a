"""Processes that take short turns at the same work, as a shared machine changes speed from second to second."""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import statistics
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any


@contextlib.contextmanager
def worker(start: Callable[..., Callable[..., Any]], *arguments: Any) -> Iterator[Callable[..., Any]]:
    """Call `start(*arguments)` in a new process, and yield a way to call the function that it returns there."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, start, arguments))
    process.start()
    theirs.close()

    def call(*work: Any) -> Any:
        ours.send(work)
        return ours.recv()

    try:
        yield call
    finally:
        process.kill()
        process.join()


def _serve(pipe: Connection, start: Callable[..., Callable[..., Any]], arguments: tuple[Any, ...]) -> None:
    function = start(*arguments)
    while True:
        pipe.send(function(*pipe.recv()))


def ratio(times: Iterable[float], baseline: Iterable[float]) -> float:
    """The median ratio of neighbouring turns."""
    return statistics.median(map(operator.truediv, times, baseline))
