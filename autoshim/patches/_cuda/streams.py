"""CUDA's streams and events, by their names in `torch.cuda` and by the generic `torch.Stream` and `torch.Event`."""

from __future__ import annotations

from typing import Any

import torch

from autoshim._torch import callers
from autoshim.patches._cuda.alias import Alias

_CUDA_DEVICE_TYPE = 1  # In `c10::DeviceType`.


def install(alias: Alias) -> None:
    class Stream(alias.module.Stream):  # type: ignore[name-defined]
        cuda_stream = 0  # The handle of CUDA's default stream.
        device_type = _CUDA_DEVICE_TYPE

        def __init__(self, device: Any = None, priority: int = 0) -> None:
            super().__init__(alias.checked(device), priority)

        @property
        def device(self) -> torch.device:
            return alias.cuda if callers.is_program() else alias.device

        @property
        def device_index(self) -> int:
            return alias.cuda.index

        def record_event(self, event: Any = None) -> Any:
            return super().record_event(event or Event())

    class Event(alias.module.Event):  # type: ignore[name-defined]
        cuda_event = 0

        @property
        def device(self) -> torch.device | None:
            real = super().device
            return alias.cuda if real and callers.is_program() else real

    def is_for_cuda(device: Any) -> bool:
        """Whether a `device` argument of `torch.Stream` or `torch.Event` means CUDA. None means the accelerator."""
        return callers.is_program(2) if device is None else alias.index_of(device) is not None

    def generic_stream(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        is_by_id = len(args) > 1 or "stream_id" in kwargs
        is_ours = not is_by_id and is_for_cuda(args[0] if args else kwargs.get("device"))
        return (Stream if is_ours else wrapped)(*args, **kwargs)

    def generic_event(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not is_for_cuda(args[0] if args else kwargs.get("device")):
            return wrapped(*args, **kwargs)
        return Event(*args[1:], **{name: value for name, value in kwargs.items() if name != "device"})

    def the_stream(device: Any = None) -> Any:
        return Stream(device)

    class StreamContext:
        """Replaces `torch.cuda.StreamContext`. It must be a class, since Dynamo passes it to `isinstance`."""

        def __new__(cls, stream: Any) -> Any:
            return alias.module.stream(stream)

    alias.replace(torch.cuda, "Stream", Stream)
    alias.replace(torch.cuda, "Event", Event)
    alias.replace(torch.cuda, "StreamContext", StreamContext)
    alias.patch(torch, "Stream", generic_stream)
    alias.patch(torch, "Event", generic_event)
    for name in ("current_stream", "default_stream"):
        alias.implement(torch.cuda, name, the_stream)
    for name in ("stream", "set_stream"):
        alias.implement(torch.cuda, name, getattr(alias.module, name))
