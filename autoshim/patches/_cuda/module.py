"""`torch.cuda`'s queries about the device and its memory, answered by the device's module."""

from __future__ import annotations

import contextlib
import functools
import uuid
from typing import Any

import torch

from autoshim._torch import callers, cuda
from autoshim.patches._cuda import description
from autoshim.patches._cuda.alias import Alias

_OF_A_DEVICE = """
    synchronize get_device_name mem_get_info memory_allocated max_memory_allocated memory_reserved max_memory_reserved
    memory_stats memory_summary reset_peak_memory_stats
""".split()  # noqa: SIM905
_FORMER_NAMES = {
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
}
_WITH_NO_EFFECT = """
    init ipc_collect reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode
    caching_allocator_enable empty_host_cache reset_accumulated_host_memory_stats reset_peak_host_memory_stats
""".split()  # noqa: SIM905


def install(alias: Alias) -> None:
    functions = _Functions(alias)
    table: dict[str, Any] = {name: getattr(functions, name) for name in vars(_Functions) if not name.startswith("_")}
    table |= {name: functools.partial(functions._of_a_device, name) for name in _OF_A_DEVICE}
    table |= {former: table[name] for former, name in _FORMER_NAMES.items()}
    table |= dict.fromkeys(_WITH_NO_EFFECT, _nothing) | {"empty_cache": alias.module.empty_cache}
    for name, function in table.items():
        alias.implement(torch.cuda, name, function)
    for name in ("is_available", "is_initialized"):
        alias.patch(torch.cuda, name, lambda *_: callers.is_program() and alias.is_visible())
    alias.patch(torch.cuda, "device_count", lambda *_: alias.visible_count() if callers.is_program() else 0)
    for name in ("is_bf16_supported", "is_tf32_supported", "is_current_stream_capturing", "can_device_access_peer"):
        alias.answer(torch.cuda, name, False, False)
    alias.answer(torch.cuda, "get_allocator_backend", "native", "native")
    alias.answer(torch.backends.cuda, "is_built", True, torch.backends.cuda.is_built())
    alias.answer(torch.backends.cuda, "is_flash_attention_available", False, False)
    alias.patch(*cuda.FORK_QUERY, lambda *_: cuda.is_in_bad_fork(alias.module))
    alias.implement(*cuda.ALLOCATOR_SNAPSHOT, lambda *args, **kwargs: {"segments": [], "device_traces": []})
    for owner, name in cuda.ALLOCATOR_SETTINGS:
        alias.implement(owner, name, _nothing)
    for owner in (torch.cuda.nvtx, torch.cuda.profiler):
        for name in ("range_push", "range_pop", "range_start", "range_end", "mark", "start", "stop"):
            alias.implement(owner, name, _nothing)
    if torch.version.cuda is None and torch.version.hip is None:
        alias.replace(torch.version, "cuda", description.CUDA_VERSION)
        alias.answer(torch.backends.cudnn, "version", description.CUDNN_VERSION, None)
        alias.answer(torch.backends.cudnn, "is_available", True, False)
    _replace_device_contexts(alias)
    _lead_to_cuda(alias, table)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Functions:
    """The `torch.cuda` functions that need their own code. The others just forward to the device module."""

    def __init__(self, alias: Alias) -> None:
        self._alias = alias

    def _of_a_device(self, name: str, device: Any = None, *args: Any, **options: Any) -> Any:
        return getattr(self._alias.module, name)(self._alias.checked(device), *args, **options)

    def current_device(self) -> int:
        return self._alias.cuda.index

    def set_device(self, device: Any) -> None:
        if not (isinstance(device, int) and device < 0):
            self._alias.checked(device)
            self._alias.select(self._alias.index_of(device) or 0)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        self._alias.checked(device)
        return description.CAPABILITY

    def get_arch_list(self) -> list[str]:
        return ["sm_{}{}".format(*description.CAPABILITY)]

    def get_device_properties(self, device: Any = None) -> description.DeviceProperties:
        place = self._alias.checked(device)
        own = self._alias.module.get_device_properties(place)
        identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{own.name} {place}")
        return description.DeviceProperties(own.name, own.total_memory, own.name, identity)

    def get_per_process_memory_fraction(self, device: Any = None) -> float:
        return 1.0

    def get_sync_debug_mode(self) -> int:
        return 0

    def memory_snapshot(self, *args: Any, **kwargs: Any) -> list[Any]:
        """CUDA's own allocator is never used, so it has no segments."""
        return []

    def cudart(self) -> description.Runtime:
        return description.Runtime()

    def check_error(self, res: int) -> None:
        if res != 0:
            raise RuntimeError(f"CUDA error {res}")


def _replace_device_contexts(alias: Alias) -> None:
    class device(contextlib.nullcontext[None]):
        def __init__(self, device: Any) -> None:
            super().__init__()
            index = alias.index_of(device)
            self.idx = -1 if index is None else index

    class device_of(device):
        def __init__(self, obj: Any) -> None:
            super().__init__(alias.shown(obj.device))

    for kind in (device, device_of):
        alias.replace(torch.cuda, kind.__name__, kind)


def _lead_to_cuda(alias: Alias, table: dict[str, Any]) -> None:
    """Answer with CUDA when a program asks for the current accelerator."""

    def get_device_module(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if any(device is not None for device in (*args, *kwargs.values())) or not callers.is_program():
            return wrapped(*args, **kwargs)
        return torch.cuda if alias.is_visible() else torch.cpu

    def current_accelerator(check_available: bool = False) -> torch.device | None:
        return torch.device("cuda") if alias.is_visible() or not check_available else None

    def for_the_program(function: Any, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return (function if callers.is_program() else wrapped)(*args, **kwargs)

    alias.patch(torch, "get_device_module", get_device_module)
    if accelerator := getattr(torch, "accelerator", None):
        own = {
            "current_accelerator": current_accelerator,
            "is_available": alias.is_visible,
            "device_count": alias.visible_count,
            "current_device_index": table["current_device"],
            "set_device_index": table["set_device"],
            "device_index": lambda device: torch.cuda.device(device),
            "get_memory_info": table["mem_get_info"],
            "current_stream": lambda device=None: torch.cuda.Stream(device),
            "set_stream": alias.module.set_stream,
        }
        for name, function in (table | own).items():
            alias.patch(accelerator, name, functools.partial(for_the_program, function))
