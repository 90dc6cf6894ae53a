"""`torch.cuda`, answered by the device's module."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import callers, cuda
from autoshim.patches._cuda.alias import Alias

#: Libraries choose by it. This one has quick float16, and is too old for bfloat16, flash attention and Triton.
CAPABILITY = 6, 0

_OF_A_DEVICE = """
    synchronize get_device_name get_rng_state mem_get_info memory_allocated max_memory_allocated memory_reserved
    max_memory_reserved memory_stats memory_summary reset_peak_memory_stats
""".split()  # noqa: SIM905
_OF_THE_PROCESS = "empty_cache", "initial_seed", "set_stream", "stream"
_SEEDING = "manual_seed", "manual_seed_all", "seed", "seed_all"
_FORMER_NAMES = {
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
}
_WITH_NO_EFFECT = """
    init ipc_collect reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    multi_processor_count: int = 1
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def install(alias: Alias) -> None:
    functions = _Functions(alias)
    table: dict[str, Any] = {name: getattr(functions, name) for name in vars(_Functions) if not name.startswith("_")}
    table |= {name: functools.partial(functions._of_a_device, name) for name in _OF_A_DEVICE}
    table |= {former: table[name] for former, name in _FORMER_NAMES.items()}
    table |= {name: getattr(alias.module, name) for name in _OF_THE_PROCESS}
    table |= {name: functools.partial(functions._seed, name) for name in _SEEDING}
    table |= dict.fromkeys(_WITH_NO_EFFECT, _nothing)
    for name, function in table.items():
        alias.patch(torch.cuda, name, functools.partial(_instead, function))
    for name, value in {"is_available": True, "is_initialized": True, "device_count": alias.count}.items():
        alias.answer(torch.cuda, name, value, type(value)())
    for name in ("is_bf16_supported", "is_tf32_supported", "is_current_stream_capturing", "can_device_access_peer"):
        alias.answer(torch.cuda, name, False, False)
    alias.answer(torch.cuda, "get_allocator_backend", "native", "native")
    alias.answer(torch.backends.cuda, "is_built", True, torch.backends.cuda.is_built())
    alias.answer(torch.backends.cuda, "is_flash_attention_available", False, False)
    alias.patch(*cuda.FORK_QUERY, lambda *_: cuda.is_in_bad_fork(alias.module))
    for owner in (torch.cuda.nvtx, torch.cuda.profiler):
        for name in ("range_push", "range_pop", "range_start", "range_end", "mark", "start", "stop"):
            alias.patch(owner, name, _nothing)
    _replace_classes(alias)
    _lead_to_cuda(alias, table)


def _instead(function: Any, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Functions:
    """Those that are more than a call of the device's module."""

    def __init__(self, alias: Alias) -> None:
        self._alias = alias

    def _place(self, device: Any) -> torch.device:
        """The device, once the argument is seen to name it."""
        if device is not None and torch.device(self._alias.real(device)).type != self._alias.device_type:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return self._alias.device

    def _of_a_device(self, name: str, device: Any = None, **options: Any) -> Any:
        return getattr(self._alias.module, name)(self._place(device), **options)

    def _seed(self, name: str, *args: Any, **kwargs: Any) -> None:
        """A forked worker cannot use the device, but may seed it, as CUDA allows."""
        if not cuda.is_in_bad_fork(self._alias.module):
            getattr(self._alias.module, name)(*args, **kwargs)

    def current_device(self) -> int:
        return self._alias.cuda.index

    def set_device(self, device: Any) -> None:
        if not (isinstance(device, int) and device < 0):
            self._place(device)
            self._alias.select(self._alias.index_of(device) or 0)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        self._place(device)
        return CAPABILITY

    def get_arch_list(self) -> list[str]:
        return ["sm_{}{}".format(*CAPABILITY)]

    def get_device_properties(self, device: Any = None) -> DeviceProperties:
        properties = self._alias.module.get_device_properties(self._place(device))
        return DeviceProperties(properties.name, properties.total_memory)

    def current_stream(self, device: Any = None) -> Any:
        return torch.cuda.Stream(device)

    default_stream = current_stream

    def set_rng_state(self, new_state: Tensor, device: Any = None) -> None:
        """A state that a real CUDA device saved cannot continue here, so it serves as a seed."""
        module, place = self._alias.module, self._place(device)
        if new_state.shape == module.get_rng_state(place).shape:
            module.set_rng_state(new_state.cpu(), place)
        else:
            module.manual_seed_all(int.from_bytes(hashlib.sha256(bytes(new_state.tolist())).digest()[:7], "little"))

    def get_rng_state_all(self) -> list[Tensor]:
        return [self._of_a_device("get_rng_state")] * self._alias.count

    def set_rng_state_all(self, new_states: Any) -> None:
        states = list(new_states)  # The machine that saved them may have had more devices, or fewer.
        if states:
            self.set_rng_state(states[self.current_device() % len(states)])


def _replace_classes(alias: Alias) -> None:
    class device(contextlib.nullcontext[None]):
        def __init__(self, device: Any) -> None:
            super().__init__()
            index = alias.index_of(device)
            self.idx = -1 if index is None else index

    class device_of(device):
        def __init__(self, obj: Any) -> None:
            super().__init__(alias.shown(obj.device))

    class Stream(alias.module.Stream):  # type: ignore[name-defined]
        def __init__(self, device: Any = None, priority: int = 0) -> None:
            alias.index_of(device)
            super().__init__(alias.device, priority)

        @property
        def device(self) -> torch.device:
            return alias.cuda if callers.is_program() else alias.device

    class Generators:
        def __len__(self) -> int:
            return alias.count

        def __getitem__(self, index: int) -> torch.Generator:
            range(alias.count)[index]
            own = getattr(alias.module, "default_generators", None)
            return own[alias.device.index] if own else torch.default_generator

    for kind in (device, device_of, Stream, alias.module.Event):
        alias.replace(torch.cuda, kind.__name__, kind)
    alias.replace(torch.cuda, "default_generators", Generators())


def _lead_to_cuda(alias: Alias, table: dict[str, Any]) -> None:
    """The calls by which a program asks for whichever accelerator there is."""

    def get_device_module(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        is_named = any(device is not None for device in (*args, *kwargs.values()))
        return wrapped(*args, **kwargs) if is_named or not callers.is_program() else torch.cuda

    def for_the_program(function: Any, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return (function if callers.is_program() else wrapped)(*args, **kwargs)

    alias.patch(torch, "get_device_module", get_device_module)
    if accelerator := getattr(torch, "accelerator", None):
        own = {
            "current_accelerator": lambda check_available=False: torch.device("cuda"),
            "device_count": lambda: alias.count,
            "current_device_index": table["current_device"],
            "set_device_index": table["set_device"],
            "get_memory_info": table["mem_get_info"],
        }
        for name, function in (table | own).items():
            alias.patch(accelerator, name, functools.partial(for_the_program, function))
