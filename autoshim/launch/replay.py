"""Giving each run of a program the same standard input."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterator


class Replay:
    """Rewinds a redirected file, and buffers a pipe's input for later runs. At a terminal, the user types again."""

    def __init__(self) -> None:
        try:
            mode = os.fstat(0).st_mode
        except OSError:
            mode = 0
        self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_pipe = stat.S_ISFIFO(mode)
        self._chunks: list[bytes] = []  # An empty chunk marks the end of the input.
        self._reading = threading.Lock()

    @contextlib.contextmanager
    def stdin(self) -> Iterator[int | None]:
        """Yield the file descriptor to use as one run's stdin, or None if the run inherits this process's stdin."""
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        if not self._is_pipe:
            yield None
            return
        theirs, ours = os.pipe()
        threading.Thread(target=self._feed, args=(ours,), daemon=True).start()
        try:
            yield theirs
        finally:
            os.close(theirs)

    def _feed(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), open(descriptor, "wb") as pipe:  # The run may end before its input does.
            position = 0
            while chunk := self._chunk(position):
                pipe.write(chunk)
                pipe.flush()
                position += 1

    def _chunk(self, position: int) -> bytes:
        if position == len(self._chunks):
            with self._reading:  # The feeder of an earlier run may still be waiting for this very chunk.
                if position == len(self._chunks):
                    self._chunks.append(os.read(0, 1 << 16))
        return self._chunks[position]
