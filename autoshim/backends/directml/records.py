"""Reading the plugin's own record of where a tensor's elements are.

The plugin's tensors have no storage, data pointer or offset to ask for. Nor can a table on the side follow them, since
`.data`, `.grad` and saved tensors are made where no hook can see. But each points to a record that has the answer:

    TensorImpl -> record -> buffer
                         -> link -> parent TensorImpl, offset        (only for a view with an offset)

These fields are only ever read. Their places depend on the compiler, so they are found by comparing tensors whose
relations are known.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import c_size_t, sizeof
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim.backends.directml import native
from autoshim.errors import AutoshimError

_word_at = c_size_t.from_address


class Place(NamedTuple):
    buffer: int  #: Equal for two live tensors just if they share memory.
    offset: int  #: In elements.
    parent: int  #: For a view with an offset, the address of the tensor that it is kept in step with. Otherwise 0.


class _Fields(NamedTuple):
    """Offsets in bytes, and the first word of every tensor of the plugin's."""

    vtable: int
    record: int
    buffer: int
    link: int
    parent: int
    offset: int


def is_native(tensor: Tensor) -> bool:
    """Whether the plugin made this tensor. Wrappers can claim its device too."""
    if tensor.device.type != native.DEVICE_TYPE:
        return False
    return _word_at(memory.address_of(tensor)).value == _fields(tensor.device).vtable


def is_window(tensor: Tensor) -> bool:
    """Whether a tensor of the plugin's is a view with an offset. Every view and write asks, so this is kept short."""
    fields = _fields(tensor.device)
    return _word_at(_word_at(memory.address_of(tensor) + fields.record).value + fields.link).value != 0


def locate(tensor: Tensor) -> Place:
    """Where a tensor of the plugin's lies."""
    fields = _fields(tensor.device)
    record = _word_at(memory.address_of(tensor) + fields.record).value
    link = _word_at(record + fields.link).value
    if not link:
        return Place(_word_at(record + fields.buffer).value, 0, 0)
    parent = _word_at(link + fields.parent).value
    buffer = _word_at(_word_at(parent + fields.record).value + fields.buffer).value
    return Place(buffer, _word_at(link + fields.offset).value, parent)


@functools.cache
def _fields(device: torch.device) -> _Fields:
    first, second = (native.empty((32,), torch.float32, device) for _ in range(2))
    # Two pairs that share a record, two pairs that share a buffer, and two views with an offset.
    shared = [first, native.shallow_copy(first), second, native.shallow_copy(second)]
    aliased = [first, native.alias(first, (2,), (1,)), second, native.alias(second, (2,), (1,))]
    windows = [native.window(first, (2,), (1,), 11), native.window(second, (2,), (1,), 13)]

    def in_pairs(words: list[int]) -> bool:
        return all(words) and words[0] == words[1] != words[2] == words[3]

    def follow(addresses: Sequence[int], field: int) -> list[int]:
        return [_word_at(address + field).value for address in addresses]

    def find(addresses: Sequence[int], matches: Callable[[list[int]], bool]) -> int:
        # The search stops at the field, so it never reads past the object's end.
        for field in range(0, 512, sizeof(c_size_t)):
            if matches(follow(addresses, field)):
                return field
        raise AutoshimError("this build of torch-directml lays its tensors out in a way that autoshim does not know")

    def addresses(tensors: list[Tensor]) -> list[int]:
        return [memory.address_of(tensor) for tensor in tensors]

    record = find(addresses(shared), in_pairs)
    plain, linked = follow(addresses(aliased), record), follow(addresses(windows), record)
    link = find(linked + plain, lambda words: all(words[:2]) and words[0] != words[1] and not any(words[2:]))
    links = follow(linked, link)
    return _Fields(
        vtable=_word_at(memory.address_of(first)).value,
        record=record,
        buffer=find(plain, in_pairs),
        link=link,
        parent=find(links, lambda words: words == addresses([first, second])),
        offset=find(links, lambda words: words == [11, 13]),
    )
