"""A tensor's implementation object, and the autograd state that bears on views."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object, pythonapi
from typing import Any

import torch
from torch import _C, Tensor

from autoshim._torch.lookup import private

#: The address of a tensor's `c10::TensorImpl`.
address_of: Callable[[Tensor], int] = operator.attrgetter("_cdata")
#: A view's base according to autograd, or None.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")

#: A tensor's version counter.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")

#: `detached_as(cls, tensor)` is `tensor.detach()` as an instance of a subclass.
detached_as = Tensor._make_subclass

inference_mode = private("torch._C:_InferenceMode")
no_transforms = private("torch._C:_DisableFuncTorch")
replays_views = private("torch._C:_is_view_replay_enabled")
set_replays_views = private("torch._C:_set_view_replay_enabled")

_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", pythonapi))


def storage_address(tensor: Tensor) -> int:
    """The address of a tensor's `c10::StorageImpl`."""
    return _C._storage_address(tensor)  # type: ignore[attr-defined]


def has_its_storage_alone(tensor: Tensor) -> bool:
    return _C._storage_Use_Count(_C._storage_address(tensor)) == 1  # type: ignore[attr-defined]


#: Makes a tensor with the same storage and layout, which is no view to autograd and has its own version counter.
shallow_copy = _C.TensorBase.data.__get__  # type: ignore[attr-defined]


def beneath_transforms(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers that `torch.func` has put around it."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def unbatched(tensor: Tensor) -> tuple[Tensor, int, int] | None:
    """For a wrapper of `vmap`, the tensor inside it, that tensor's batch axis, and the level. Otherwise None."""
    if not _C._functorch.is_batchedtensor(tensor):
        return None
    return (
        _C._functorch.get_unwrapped(tensor),
        _C._functorch.maybe_get_bdim(tensor),
        _C._functorch.maybe_get_level(tensor),
    )


#: `batched(tensor, axis, level)` undoes `unbatched`.
batched = _C._functorch._add_batch_dim


def without_batch_axes(tensor: Tensor, by_axis: Sequence[int]) -> Sequence[int]:
    """Of one value for each axis of `beneath_transforms(tensor)`, those for the axes that `tensor` shows."""
    if not _C._functorch.is_functorch_wrapped_tensor(tensor):
        return by_axis
    inner, batch = (
        without_batch_axes(_C._functorch.get_unwrapped(tensor), by_axis),
        _C._functorch.maybe_get_bdim(tensor),
    )
    return tuple(value for axis, value in enumerate(inner) if axis != batch)


def holders(tensor: Tensor) -> int:
    """How many references C++ has to a tensor, including those of its Python object and its views."""
    return tensor._use_count()  # type: ignore[attr-defined]


def replayed(view: Tensor) -> Tensor | None:
    """A view as autograd would rebuild it from a base without data. None if that reaches outside the base."""
    base: Any = view._base
    blank = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
    try:
        return view._view_func_unsafe(blank)
    except (IndexError, RuntimeError):
        return None


def replays_to_itself(view: Tensor, offset: int | None = None) -> bool:
    """Whether autograd would rebuild a view with the sizes and strides that it has now, and at an offset if given."""
    if (again := replayed(view)) is None or offset not in (None, again.storage_offset()):
        return False
    return (again.shape, again.stride()) == (view.shape, view.stride())


def allows_replay(view: Tensor) -> bool:
    """Whether autograd rebuilds a view after a write to its base. Otherwise it raises."""
    return _C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.DEFAULT


def forbid_replay(view: Tensor) -> None:
    """Make autograd raise where it would rebuild a view, as it does for the views from `split`."""
    _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.MULTI_OUTPUT_NODE)


def allow_replay(view: Tensor) -> None:
    _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)


def forbid_stale_replay(tensor: Tensor, has_moved: bool = False) -> None:
    """After a tensor was reshaped or moved in place, make autograd raise if it would rebuild it as it was before."""
    if tensor._base is not None and allows_replay(tensor) and (has_moved or not replays_to_itself(tensor)):
        forbid_replay(tensor)


def tensor_at(address: int) -> Tensor:
    """The tensor whose `c10::TensorImpl` is at an address. Something else must be keeping it alive."""
    return _C._wrap_tensor_impl(_capsule(address, None, None))  # type: ignore[attr-defined]


def live_tensors(device_type: str) -> list[Tensor]:
    """Every tensor of this device type that has a Python object. The search takes some tens of milliseconds.

    C++ owns some of those objects, and PyTorch warns if it frees one during the search. So finish the backend's queued
    work first.
    """

    def is_wanted(tensor: Tensor) -> bool:
        try:
            return tensor.device.type == device_type
        except RuntimeError:  # C++ freed the tensor during the search.
            return False

    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    return list(filter(is_wanted, itertools.compress(objects, map(kinds.__contains__, map(type, objects)))))


def held(tensor: Tensor) -> Tensor:
    """Take a strong reference to one of `live_tensors`. Without it, C++ may own the Python object and free it."""
    tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def held_by_python(tensors: list[Tensor]) -> list[Tensor]:
    """Those of a list of `held` tensors to which Python has a reference from outside the list."""
    # The list, the loop's variable and the argument of `getrefcount` make three.
    return [each for each in tensors if sys.getrefcount(each) > 3]


@contextlib.contextmanager
def scriptable(function: object, op_name: str) -> Iterator[None]:
    """Have TorchScript compile calls of `function` to an op. It recognizes torch's functions by identity."""
    table = torch.jit._builtins._get_builtin_table()
    table[id(function)] = op_name
    try:
        yield
    finally:
        del table[id(function)]
