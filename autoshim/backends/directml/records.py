"""Reading the plugin's own record of where a tensor's elements are.

The plugin's tensors have no storage, data pointer or offset to ask for. Nor can a table on the side follow them, since
`.data`, `.grad` and saved tensors are made where no hook can see. But each points to a record that has the answer:

    TensorImpl -> record -> buffer -> reference count
                         -> reference count
                         -> link -> parent TensorImpl, offset        (only for a view with an offset)

These fields are only ever read. Their places depend on the compiler, so they are found by comparing tensors whose
relations are known.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_uint32, sizeof
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim.backends.directml import native
from autoshim.errors import AutoshimError

_word_at = c_size_t.from_address
_count_at = c_uint32.from_address
_WITNESSES = 12


class Place(NamedTuple):
    buffer: int  #: An id that is equal for two live tensors exactly if they share a buffer.
    offset: int  #: The storage offset, in elements.
    parent: int  #: For a window (a view with an offset), the address of its parent's `TensorImpl`. Otherwise 0.


_new_place = functools.partial(tuple.__new__, Place)  # Three times as fast as calling the class.


class _Fields(NamedTuple):
    """The byte offset of each field within its C++ object."""

    record: int
    buffer: int
    holders: int  #: The buffer's reference count.
    sharers: int  #: The record's reference count.
    link: int
    parent: int
    offset: int


_found: _Fields | None = None  # The offsets are the same on every device.


def is_native(tensor: Tensor) -> bool:
    """Whether the plugin made this tensor. Wrappers can claim its device too."""
    if tensor.device.type != native.DEVICE_TYPE:
        return False
    return _word_at(memory.address_of(tensor)).value == _vtable(tensor.device)


def is_window(tensor: Tensor) -> bool:
    """Whether a tensor of the plugin's is a view with an offset. Every view and write calls this, so it is inlined."""
    fields = _found or _fields(tensor.device)
    return _word_at(_word_at(memory.address_of(tensor) + fields.record).value + fields.link).value != 0


def shares_a_buffer(first: Tensor, second: Tensor) -> bool:
    """Whether a kernel would be given the same memory for both. A window has a buffer of its own."""
    fields = _found or _fields(first.device)
    one = _word_at(memory.address_of(first) + fields.record).value
    other = _word_at(memory.address_of(second) + fields.record).value
    return _word_at(one + fields.buffer).value == _word_at(other + fields.buffer).value


def own_buffer(tensor: Tensor) -> int:
    """The buffer that a kernel would be given. For a window, that is its copy and not its parent's."""
    fields = _found or _fields(tensor.device)
    return _word_at(_word_at(memory.address_of(tensor) + fields.record).value + fields.buffer).value


def locate(tensor: Tensor) -> Place:
    """The buffer, the offset and the parent of a native DirectML tensor."""
    fields = _found or _fields(tensor.device)
    record = _word_at(memory.address_of(tensor) + fields.record).value
    link = _word_at(record + fields.link).value
    if not link:
        return _new_place((_word_at(record + fields.buffer).value, 0, 0))
    parent = _word_at(link + fields.parent).value
    buffer = _word_at(_word_at(parent + fields.record).value + fields.buffer).value
    return Place(buffer, _word_at(link + fields.offset).value, parent)


def holders(tensor: Tensor) -> int:
    """How many records and queued commands hold a tensor's own buffer. Shallow copies share one record."""
    fields = _found or _fields(tensor.device)
    record = _word_at(memory.address_of(tensor) + fields.record).value
    return _count_at(_word_at(record + fields.buffer).value + fields.holders).value


def watch(tensor: Tensor) -> Callable[[], bool]:
    """Return a test of whether a tensor is as it is now, and no other tensor or queued command holds its memory.

    A kernel can change the buffer or the layout through a shallow copy, which has the same record.
    """
    fields = _found or _fields(tensor.device)
    record = _word_at(memory.address_of(tensor) + fields.record).value
    sharers, buffer = _count_at(record + fields.sharers), _word_at(record + fields.buffer)
    first_buffer, shape, strides = buffer.value, tensor.shape, native.strides(tensor)
    holding = _count_at(first_buffer + fields.holders)

    def is_free() -> bool:
        is_alone = sharers.value == 1 and buffer.value == first_buffer and holding.value == 1
        return is_alone and tensor.shape == shape and native.strides(tensor) == strides

    return is_free


@functools.cache
def _vtable(device: torch.device) -> int:
    """The vtable pointer of the plugin's `TensorImpl` subclass."""
    tensor = native.empty((1,), torch.float32, device)
    return _word_at(memory.address_of(tensor)).value


def _fields(device: torch.device) -> _Fields:
    global _found
    try:
        _found = _search(device)
    except LookupError:
        raise AutoshimError(
            "autoshim does not know how this build of torch-directml lays its tensors out, so it cannot keep views "
            "and their bases equal. Install torch-directml 0.2.5.dev240914."
        ) from None
    return _found


def _search(device: torch.device) -> _Fields:
    # Compare a dozen tensors, since uninitialized padding could match a pattern by chance in just two.
    tensors = [native.empty((32,), torch.float32, device) for _ in range(_WITNESSES)]
    offsets = list(range(11, 11 + _WITNESSES))
    shared = [native.shallow_copy(tensor) for tensor in tensors]  # These have the same records,
    aliased = [native.alias(tensor, (2,), (1,)) for tensor in tensors]  # and these the same buffers.
    windows = [native.window(tensor, (2,), (1,), offset) for tensor, offset in zip(tensors, offsets, strict=True)]
    own, of_shared, of_aliased, of_windows = (
        [memory.address_of(tensor) for tensor in group] for group in (tensors, shared, aliased, windows)
    )

    record = _find(lambda at: _are_distinct(words := _follow(own, at)) and words == _follow(of_shared, at))
    plain, of_aliased, linked = (_follow(group, record) for group in (own, of_aliased, of_windows))
    link = _find(lambda at: _are_distinct(_follow(linked, at)) and not any(_follow(plain + of_aliased, at)))
    links = _follow(linked, link)
    buffer = _find(lambda at: _are_distinct(words := _follow(plain, at)) and words == _follow(of_aliased, at))

    # No command uses these, so the nth buffer is held by its n aliases alone, and the nth record by n tensors.
    groups = [[native.empty((2,), torch.float32, device)] for _ in range(_WITNESSES)]
    for count, group in enumerate(groups):
        group += [native.alias(group[0], (1,), (1,)) for _ in range(count)]
    copies = [[native.shallow_copy(group[0]) for _ in group[1:]] for group in groups]
    first_records = _follow([memory.address_of(group[0]) for group in groups], record)

    def find_count(objects: list[int]) -> int:
        counts = [1 + len(each) for each in copies]
        return _find(lambda at: [_count_at(each + at).value for each in objects] == counts, sizeof(c_uint32))

    return _Fields(
        record=record,
        buffer=buffer,
        holders=find_count(_follow(first_records, buffer)),
        sharers=find_count(first_records),
        link=link,
        parent=_find(lambda at: _follow(links, at) == own),
        offset=_find(lambda at: _follow(links, at) == offsets),
    )


def _find(matches: Callable[[int], bool], width: int = sizeof(c_size_t)) -> int:
    """The lowest byte offset that matches. The search stops there, so it never reads past the object's end."""
    for field in range(0, 512, width):
        if matches(field):
            return field
    raise LookupError


def _follow(addresses: Sequence[int], field: int) -> list[int]:
    return [_word_at(address + field).value for address in addresses]


def _are_distinct(pointers: list[int]) -> bool:
    return all(pointers) and len(set(pointers)) == len(pointers)
