"""How much memory the plugin holds, how much it may take, and how much its adapter has."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import uuid
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

T = TypeVar("T")

# From DXCore's headers: the interfaces, the places of their methods, and the properties of an adapter.
_FACTORY = uuid.UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_LIST = uuid.UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = uuid.UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_CAN_COMPUTE = uuid.UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le
_RELEASE, _CREATE_LIST, _GET_ADAPTER, _GET_ADAPTER_COUNT, _GET_PROPERTY, _GET_PROPERTY_SIZE = 2, 3, 3, 4, 6, 7
_DESCRIPTION, _DEDICATED_MEMORY, _SHARED_MEMORY, _IS_INTEGRATED = 2, 7, 9, 12
_QUERY_STATE, _MEMORY_BUDGET = 9, 1


def in_use(index: int, tile_megabytes: int = 1) -> tuple[int, int]:
    """Return the allocated bytes, including buffers that only queued work holds, and the bytes reserved in heaps.

    Without tiled resources the plugin has no heaps and keeps no count, so both are 0. The plugin reports how full each
    tile of its heaps is. Larger tiles are faster to read, but round each heap up by more.
    """
    tiles = sys.modules["torch_directml"].gpu_memory(index, tile_megabytes)
    return round(sum(tiles) * tile_megabytes * 10**6), len(tiles) * tile_megabytes * 10**6


@functools.cache
def total(index: int) -> int | None:
    """The adapter's memory in bytes, from DXCore, since the plugin does not report it."""

    def size(adapter: c_void_p) -> int:
        kinds = [_DEDICATED_MEMORY, *[_SHARED_MEMORY] * any(_property(adapter, _IS_INTEGRATED))]
        return sum(int.from_bytes(_property(adapter, kind), "little") for kind in kinds)

    return _ask(index, size)


def free(index: int, reserved: int) -> int | None:
    """The bytes that the plugin can still take, once it holds `reserved`.

    The plugin sizes its heaps by the process's memory budget at startup. The budget may have shrunk since.
    """
    first, now = _first_budget(index), _ask(index, _budget)
    if first is None or now is None:
        return None
    budget, usage = now
    return max(min(first - _held_back(first) - reserved, budget - max(usage, reserved)), 0)


def _held_back(budget: int) -> int:
    """The part of the budget that the plugin leaves to the driver."""
    return 225 << 20 if budget < 2 << 30 else max(budget // 20, 300 << 20)


@functools.cache
def _first_budget(index: int) -> int | None:
    return _ask(index, lambda adapter: _budget(adapter)[0])


def _budget(adapter: c_void_p) -> tuple[int, int]:
    """The process's budget of the adapter's local memory, and its current usage, in bytes."""
    node_and_segment, figures = (c_uint32 * 2)(), (c_uint64 * 4)()
    query = _method(adapter, _QUERY_STATE, c_uint32, c_size_t, c_void_p, c_size_t, c_void_p)
    if query(_MEMORY_BUDGET, ctypes.sizeof(node_and_segment), node_and_segment, ctypes.sizeof(figures), figures) < 0:
        raise OSError("DXCore refused a call")
    return figures[0], figures[1]


def _ask(index: int, question: Callable[[c_void_p], T]) -> T | None:
    name = sys.modules["torch_directml"].device_name(index).rstrip("\0").encode()
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        for adapter in _adapters(held):
            if _property(adapter, _DESCRIPTION).rstrip(b"\0") == name:
                return question(adapter)
    return None


def _adapters(held: contextlib.ExitStack) -> Iterator[c_void_p]:
    def made_by(function: Any, *arguments: Any) -> c_void_p:
        made = c_void_p()
        if function(*arguments, byref(made)) < 0:
            raise OSError("DXCore refused a call")
        held.callback(_method(made, _RELEASE))
        return made

    dxcore = ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")
    factory = made_by(dxcore.DXCoreCreateAdapterFactory, _FACTORY)
    adapters = made_by(_method(factory, _CREATE_LIST, c_uint32, c_void_p, c_void_p, c_void_p), 1, _CAN_COMPUTE, _LIST)
    for index in range(_method(adapters, _GET_ADAPTER_COUNT)()):
        yield made_by(_method(adapters, _GET_ADAPTER, c_uint32, c_void_p, c_void_p), index, _ADAPTER)


def _property(adapter: c_void_p, which: int) -> bytes:
    size = c_size_t()
    _method(adapter, _GET_PROPERTY_SIZE, c_uint32, c_void_p)(which, byref(size))
    value = ctypes.create_string_buffer(size.value)
    if _method(adapter, _GET_PROPERTY, c_uint32, c_size_t, c_void_p)(which, size, value) < 0:
        raise OSError("DXCore refused a call")
    return value.raw


def _method(instance: c_void_p, place: int, *parameters: Any) -> Any:
    """Bind the method at index `place` in a COM object's vtable."""
    table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return functools.partial(ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, *parameters)(table[place]), instance)
