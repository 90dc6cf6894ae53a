"""Tensor subclasses that wrap another tensor, and the dispatcher's state while one is served."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autoshim._torch import memory
from autoshim._torch.dispatch import Kernel, Overload
from autoshim._torch.lookup import private

T = TypeVar("T", bound=Tensor)

#: The op by which `a.data = b` asks whether it may copy the one's metadata into the other.
SHALLOW_COPY_QUERY = "_has_compatible_shallow_copy_type"
SHALLOW_COPY_OP = getattr(torch.ops.aten, SHALLOW_COPY_QUERY).default
#: The op by which C++ asks a wrapper for its layout, if the dispatch keys do not tell.
LAYOUT_QUERY = torch.ops.prim.layout.default

no_subclass_torch_function = _C.DisableTorchFunctionSubclass
no_torch_dispatch = _C._DisableTorchDispatch
leaves = tree_leaves
add_suffixes = private("torch._tensor_str:_add_suffixes")

# The strides and offset that C++ sees. A backend's patch may report others to the program.
_stride, offset_in_kernels = _C.TensorBase.stride, _C.TensorBase.storage_offset

_Key: Any = _C.DispatchKey
_NEEDED_BY_KERNELS = _C.DispatchKeySet(_Key.Python)
for _key in (_Key.PythonTLSSnapshot, _Key.Conjugate, _Key.Negative, _Key.ZeroTensor):
    _NEEDED_BY_KERNELS = _NEEDED_BY_KERNELS.add(_key)


def geometry(like: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    """The sizes, strides and offset of `like`, viewed in `dtype`. A complex element takes a pair of real ones."""
    if dtype.is_complex and not like.is_complex():
        return like.shape[:-1], tuple([step // 2 for step in _stride(like)[:-1]]), like.storage_offset() // 2
    return like.shape, _stride(like), offset_in_kernels(like)


def wrapper(kind: type[T], like: Tensor, dtype: torch.dtype, device: torch.device, conj: bool, neg: bool) -> T:
    """A tensor without data that has the geometry of `like`, and claims another dtype and device."""
    make: Any = Tensor._make_wrapper_subclass
    if like.layout != torch.strided:
        return make(kind, like.shape, dtype=dtype, device=device, layout=like.layout, dispatch_layout=True)
    result = make(kind, *geometry(like, dtype), dtype=dtype, device=device)
    if conj or like.is_conj():
        _C._set_conj(result, True)
    if neg or like.is_neg():
        _C._set_neg(result, True)
    return result


def as_zero_tensor(tensor: T) -> T:
    """A copy of a wrapper with the ZeroTensor key, which forward-mode AD uses for a missing tangent."""
    make: Any = Tensor._make_wrapper_subclass
    options = {
        "dtype": tensor.dtype,
        "device": tensor.device,
        "_extra_dispatch_keys": _C.DispatchKeySet(_Key.ZeroTensor),
    }
    zeros = make(type(tensor), tensor.shape, _stride(tensor), **options)
    vars(zeros).update(vars(tensor))
    return zeros


@contextlib.contextmanager
def passing_only_for_parameter(kind: type[Tensor]) -> Iterator[None]:
    """Make a wrapper that is flagged as a Parameter fail `isinstance` for subclasses of Parameter.

    In torch 2.4 it passes, so DistributedDataParallel takes such a wrapper for an `UninitializedParameter`.
    """
    meta: Any = type(torch.nn.Parameter)
    original = meta.__instancecheck__

    def check(cls: type, instance: Any) -> bool:
        if cls is not torch.nn.Parameter and isinstance(instance, kind):
            return issubclass(type(instance), cls)
        return original(cls, instance)

    meta.__instancecheck__ = check
    try:
        yield
    finally:
        meta.__instancecheck__ = original


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give a wrapper another's shape, dtype and device. It keeps its place in the autograd graph."""
    # Below autograd, `.data =` would send its check of compatible types to the subclass.
    with _C.DisableTorchFunction(), _C._AutoDispatchBelowAutograd(), full_dispatch():
        _C.TensorBase.data.__set__(target, source)  # type: ignore[attr-defined]


def untracked_alias(tensor: Tensor) -> Tensor:
    """What `Tensor.data` gives: an alias whose writes autograd does not see."""
    with _C.DisableTorchFunction():
        return memory.shallow_copy(tensor)


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a tensor of any sparse layout, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def full_dispatch(tracking_views: bool = False) -> Any:
    """A context in which subclasses and the conjugate and negative bits work.

    `torch.tensor` disables subclass dispatch. `__torch_dispatch__` disables the Conjugate and Negative keys, on which
    PyTorch's complex kernels rely.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _NEEDED_BY_KERNELS
    if tracking_views:
        excluded = excluded.remove(_Key.ADInplaceOrView)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def with_view_tracking(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel with ADInplaceOrView on, so that autograd records its views and its writes."""
    with full_dispatch(tracking_views=True):
        return kernel(*args, **kwargs)


def nested_tensors(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def map_nested_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to the tensors in nested lists, tuples and dicts."""
    return tree_map_only(Tensor, function, value)


def name_of(overload: Overload) -> str:
    """An overload's qualified name, such as `aten::add.Tensor`."""
    return overload.name()


class Interceptor(TorchDispatchMode):
    """Hands every op to `serve(overload, types, args, kwargs)`, which runs with this mode off."""

    def __init__(self, serve: Callable[[Overload, Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._serve = serve

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._serve(func, types, args, kwargs or {})

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A block in which this mode is on. Unlike `with mode`, it can be nested and used by several threads."""
        if any(_C._get_dispatch_stack_at(i) is self for i in range(_C._len_torch_dispatch_stack())):
            yield
            return
        _C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            _C._pop_torch_dispatch_stack(None)

    @contextlib.contextmanager
    def inactive(self) -> Iterator[None]:
        """A block that this mode does not see, if it is the innermost."""
        depth = _C._len_torch_dispatch_stack()
        if not depth or _C._get_dispatch_stack_at(depth - 1) is not self:
            yield
            return
        _C._pop_torch_dispatch_stack(None)
        try:
            yield
        finally:
            _C._push_on_torch_dispatch_stack(self)
