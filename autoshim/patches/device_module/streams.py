"""Streams and events for a device with one queue.

Work runs in the order of its calls, so waiting for a stream does nothing.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from autoshim._torch import devices
from autoshim.backends.base import Backend
from autoshim.patches.device_module.part import Device, Part


class Event(devices.EVENT_BASE):  # type: ignore[valid-type, misc]
    _streams: Streams
    event_id = 0

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None
        self._stream: Stream | None = None

    @property
    def device(self) -> torch.device | None:
        return self._stream and self._stream._device

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or self._streams.current_stream()
        if self._is_timed:  # The device has no timer, so synchronize and read the host's clock.
            self._stream.synchronize()
            self._time = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        if self._stream is not None and not self._is_timed:
            self._stream.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """The time from this event to `end_event`, in milliseconds."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be created with enable_timing=True, and recorded.")
        return (end_event._time - self._time) * 1000


class Stream(devices.STREAM_BASE):  # type: ignore[valid-type, misc]
    _streams: Streams
    stream_id = 0

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self._device = self._streams._resolve(device)
        self.priority = priority

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def device_index(self) -> int:
        return self._device.index

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or self._streams.Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._streams._module.synchronize(self._device)

    def query(self) -> bool:
        self.synchronize()
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._device == self._device

    def __hash__(self) -> int:
        return hash(self._device)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Streams(Part):
    Event: Any = None
    Stream: Any = None

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.Event, self.Stream = (type(kind.__name__, (kind,), {"_streams": self}) for kind in (Event, Stream))

    def current_stream(self, device: Device = None) -> Any:
        return self.Stream(device)

    def default_stream(self, device: Device = None) -> Any:
        return self.Stream(device)

    def set_stream(self, stream: Any) -> None:
        pass

    def stream(self, stream: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()
