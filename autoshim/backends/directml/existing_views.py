"""Slices that are alive when autoshim is switched on or off.

The plugin synchronizes a slice with the tensor that it was taken from, and autoshim with the buffer's anchor. Neither
kind sees the other's writes. So `enable()` and `disable()` rebind every live slice to the kind in use next.
"""

from __future__ import annotations

import contextlib
import weakref

import torch
from torch import Tensor

from autoshim._torch import dispatch, memory
from autoshim.backends import spares
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, mirrors, native, queue, records
from autoshim.backends.directml.records import locate
from autoshim.tensor.shim import ShimTensor, unwrapped


def adopt(undo: contextlib.ExitStack) -> list[Tensor]:
    """Rebind the windows made before `enable()`, and the views of those windows, to their buffer's anchor.

    Returns the tensors that the program holds.
    """
    with dispatch.no_torch_function():
        tensors = [each for each in live_tensors() if records.is_native(each)]
        in_use = memory.held_by_python(tensors)
        for orphan in filter(_has_lost_its_parent, tensors):
            with memory.inference_mode(orphan.is_inference()):
                aliasing.rebind(orphan, native.alias(orphan, orphan.size(), native.strides(orphan)))
        windows = {records.own_buffer(each): each for each in tensors if records.is_window(each)}

        def place(tensor: Tensor) -> tuple[Tensor, int]:
            buffer, offset, parent = locate(tensor)
            above = memory.tensor_at(parent) if parent else windows.get(buffer)
            root, start = (tensor, 0) if above is None else place(above)
            return root, start + offset

        places = [(each, *place(each)) for each in tensors if records.own_buffer(each) in windows]
        for tensor, root, offset in places:
            if not (hasattr(root, "anchor") and records.is_window(tensor)):
                aliasing.rebind(tensor, aliasing.view(root, tensor.size(), native.strides(tensor), offset))
        undo.callback(hand_back)
        _guard_copies(in_use, undo)
    return in_use


def _has_lost_its_parent(tensor: Tensor) -> bool:
    """Whether a window's parent has been given other data, as by `Module.half`, in which the window cannot lie."""
    _, offset, address = locate(tensor)
    if not (address and tensor.numel()):
        return False
    parent = memory.tensor_at(address)
    end = offset + span(tensor.shape, native.strides(tensor))
    return parent.dtype != tensor.dtype or (end > parent.numel() and end > native.capacity(parent))


def _guard_copies(live: list[Tensor], undo: contextlib.ExitStack) -> None:
    """Make a write raise if it should pass between a tensor and a piece of it that the plugin's `split` has copied.

    Autograd knows such a piece's base, but nothing records where in the base it lies.
    """
    in_use = {_storage(each) for each in live}
    for piece in live:
        base = memory.base_of(piece)
        if base is None or memory.allows_replay(piece) or not (piece.numel() and records.is_native(base)):
            continue
        if base.dtype == piece.dtype and _storage(base) in in_use and _storage(base) != _storage(piece):
            pair = aliasing.anchor_of(piece), aliasing.anchor_of(base)
            _count_lost_views(pair, 1)
            undo.callback(weakref.finalize(piece, _count_lost_views, pair, -1))


def _count_lost_views(anchors: tuple[aliasing.Anchor, ...], change: int) -> None:
    for anchor in anchors:
        anchor.lost_views += change


def hand_back() -> None:
    """Rebind each slice as a window on its base, as the plugin would make it. ShimTensors manage their own views."""
    queue.recent_parents.clear()
    spares.release()
    mirrors.sweep()
    if not aliasing.has_windows():
        return
    with dispatch.no_torch_function():
        live = live_tensors()
        inner = [unwrapped(each) for each in live if isinstance(each, ShimTensor)]
        shimmed = {_storage(each) for each in inner if records.is_native(each)}
        bases = [base for base in map(memory.base_of, live) if base is not None]
        tensors = [each for each in live + bases if records.is_native(each) and _storage(each) not in shimmed]
        slices = {id(each): each for each in tensors if records.is_window(each) or mirrors.is_mirrored(each)}
        candidates = (each for each in tensors if id(each) not in slices)
        owners = {_storage(each): each for each in sorted(candidates, key=_claim_to_its_buffer)}
        # These keep a listed buffer alive. If it were freed, a new tensor at its address would pass for it.
        for keeper in *(m.copy for m in mirrors.by_buffer.values()), *(a.element for a in aliasing.anchors.values()):
            slices.pop(id(keeper), None)
        for tensor in slices.values():
            owner, (offset, size, stride) = owners.get(_storage(tensor)), mirrors.origin(tensor)[1]
            # Leave a mirror that has a `grad_fn`, since autograd has recorded its strides.
            is_fixed = mirrors.is_mirrored(tensor) and tensor.grad_fn is not None
            if owner is not None and owner.dtype == tensor.dtype and tensor.numel() and not is_fixed:
                with memory.inference_mode(tensor.is_inference()):
                    view = native.window(owner, size, stride, offset) if offset else native.alias(owner, size, stride)
                    aliasing.rebind(tensor, view)
    mirrors.sweep()


def _storage(tensor: Tensor) -> int:
    return locate(mirrors.origin(tensor)[0]).buffer


def _claim_to_its_buffer(tensor: Tensor) -> tuple[int, bool]:
    """A sort key that is highest for the tensor through which the program most likely writes to the buffer."""
    return tensor.numel(), memory.base_of(tensor) is None


def live_tensors() -> list[Tensor]:
    """Every live DirectML tensor. Each device is synchronized first, so the plugin's thread frees none meanwhile."""
    waited: set[torch.device] = set()
    # Devices that were used only without autoshim are found from their tensors, below.
    devices = set(native.devices_in_use)
    while True:
        for device in devices - waited:
            with contextlib.suppress(RuntimeError):  # A device that is full, or was removed, takes no command.
                queue.wait(device)
        waited |= devices
        tensors = memory.live_tensors(native.DEVICE_TYPE)
        devices = {each.device for each in tensors if records.is_native(each)}
        if devices <= waited:
            return list(map(memory.held, tensors))
        del tensors
