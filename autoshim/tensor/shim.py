"""The tensor subclass itself, and the methods that it serves without PyTorch's dispatcher."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autoshim._torch import dispatch, identity, memory, subclass
from autoshim.ops.call import tensors_in
from autoshim.tensor import live_views, shortcuts
from autoshim.tensor.storage import Storage


class Dispatcher(Protocol):
    """Runs the ops of ShimTensors. `ShimDispatcher` implements it."""

    def dispatch(self, overload: dispatch.Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def scope(self, tensor: Tensor) -> AbstractContextManager[Any]: ...


class Content(NamedTuple):
    """The state of a ShimTensor."""

    inner: Tensor  #: A plain tensor with the values.
    dispatcher: Dispatcher
    storage: Storage | None = None  #: For a stand-in, what its views share.
    #: Whether the tensor comes from `wrap()`, so that the results of its ops are ShimTensors too.
    wrapped: bool = False
    #: The conjugate and negative bits. They are kept here, since the views of a device's inner tensor would lose them.
    is_conj: bool = False
    is_neg: bool = False


class ShimTensor(Tensor):
    """A tensor whose calls autoshim routes. It has the dtype and the device that the program asked for.

    `autoshim.wrap` makes one, and under `autoshim.enable` one stands in for each tensor that the device cannot hold.
    """

    _shim: Content
    #: The class that the tensor would have if the device could hold it.
    _plain_class: type[Tensor] = Tensor

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        # Libraries replace a parameter with `type(parameter)(data, requires_grad=...)`.
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types != (cls,) and not all(issubclass(cls, kind) or issubclass(kind, _ShimParameter) for kind in types):
            return NotImplemented
        name = getattr(func, "__name__", "")
        with subclass.no_subclass_torch_function():
            if name == "__get__":
                return func(*args, **kwargs)
            if name == subclass.SHALLOW_COPY_QUERY:
                return all(isinstance(tensor, cls) for tensor in args)
            if name in _OWN_METHODS and isinstance(args[0], cls):
                return getattr(args[0], name)(*args[1:], **kwargs)
            for tensor in args[:1] if args and type(args[0]) is cls else shims_in(args, kwargs):
                dispatcher = tensor._shim.dispatcher
                if not kwargs and (op := shortcuts.op_for(func, args, ShimTensor)):
                    return dispatcher.dispatch(op, args, kwargs)
                if name == "__getitem__" and tensor is args[0]:
                    args = tensor, shortcuts.with_explicit_ends(args[1], tensor.shape)
                with dispatcher.scope(tensor):
                    return func(*args, **kwargs)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is subclass.LAYOUT_QUERY:
            return content(args[0]).inner.layout
        if func is subclass.SHALLOW_COPY_OP:
            return all(isinstance(tensor, ShimTensor) for tensor in args)
        if len(types) > 1 and not all(issubclass(kind, ShimTensor) for kind in types):
            return NotImplemented  # Another wrapper unwraps itself first, and its ops come back here.
        kwargs = kwargs or {}
        first = args[0] if args and type(args[0]) is cls else shims_in(args, kwargs)[0]
        return first._shim.dispatcher.dispatch(func, args, kwargs)

    @property
    def _plan_key(self) -> Hashable:
        inner, _, storage, wrapped, _, _ = self._shim
        return wrapped, inner.dtype, inner.is_cpu, storage and storage.format, self.is_neg(), self.is_conj()

    @property
    def _held(self) -> Tensor | None:
        """The inner tensor, for use as a recording's input. None if an op depends on more than that and `_plan_key`."""
        inner, _, storage, wrapped, is_conj, is_neg = self._shim
        is_plain = type(inner) is Tensor and not (inner.is_cpu or is_conj or is_neg)
        return inner if is_plain and storage is not None and not (storage.mirror or wrapped) else None

    @property
    def _pairs(self) -> Tensor | None:
        """The inner tensor if it holds (real, imag) pairs, which complex formulas use as `view_as_real`.

        Otherwise None.
        """
        return self._shim.inner if is_paired(self) else None

    # These are methods, and not cases of `__torch_function__`, which is off in hooks and in nested calls.

    @property
    def data(self) -> Tensor:
        return self.detach() if self.is_inference() else subclass.untracked_alias(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        alias, old = value.detach(), self._shim
        new = content(alias) if isinstance(alias, ShimTensor) else Content(alias, old.dispatcher)
        set_inner(self, new._replace(wrapped=new.wrapped or old.wrapped), value.dtype, value.device)

    def as_subclass(self, cls: Any) -> Any:
        with dispatch.no_torch_function():
            alias = self.view_as(self) if self.requires_grad else self.detach()
        alias.__class__ = self._mixed_with(cls)
        return alias

    def data_ptr(self) -> int:
        return self._shim.inner.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._shim.inner.untyped_storage()

    def tolist(self) -> Any:
        return on_cpu(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force and not self.is_cpu:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return on_cpu(self).requires_grad_(self.requires_grad).numpy(force=force)

    def __float__(self) -> float:
        return float(on_cpu(self))

    def __int__(self) -> int:
        return int(on_cpu(self))

    def __complex__(self) -> complex:
        return complex(on_cpu(self))

    def __format__(self, format_spec: str) -> str:
        return format(on_cpu(self), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        text, *suffixes = re.split(r",\s+(?=(?:size|nnz|dtype|layout)=)", repr(on_cpu(self)).removesuffix(")"))
        if not self.is_cpu:
            suffixes.insert(0, f"device='{self.device}'")
        if self.grad_fn is not None:
            suffixes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            suffixes.append("requires_grad=True")
        heading = "Parameter containing:\n" if isinstance(self, torch.nn.Parameter) else ""
        return heading + subclass.add_suffixes(text, suffixes, len("tensor("), force_newline=self.is_sparse)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol at the moment"
            )
        result = memo[id(self)] = self._leaf_like(self.detach().clone())
        if not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        vars(result).update(copy.deepcopy(identity.attributes(self), memo))
        return result

    def __copy__(self) -> Tensor:
        return self._leaf_like(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a plain CPU tensor: without autoshim, the device could not take it back."""
        return self._leaf_like(on_cpu(self)).__reduce_ex__(protocol)

    def _leaf_like(self, values: Tensor) -> Tensor:
        """`values` as a leaf with this tensor's class, attributes and `requires_grad`."""
        leaf = torch.nn.Parameter(values, requires_grad=False) if isinstance(self, torch.nn.Parameter) else values
        if isinstance(leaf, ShimTensor):
            leaf.__class__ = type(self)
        vars(leaf).update(identity.attributes(self))
        return leaf.requires_grad_(self.requires_grad)

    @staticmethod
    @functools.cache
    def _mixed_with(kind: type[Tensor]) -> type[Tensor]:
        """The class of a ShimTensor that is also an instance of another subclass, such as torchvision's `Image`."""
        if kind in (Tensor, torch.nn.Parameter) or issubclass(kind, ShimTensor):
            return kind if issubclass(kind, ShimTensor) else ShimTensor

        def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # The subclass is told only of its own class, so that it does not cast plain results to the mixed one.
            return kind.__torch_function__(func, (kind,), args, kwargs or {})

        members: dict[str, Any] = {"_plain_class": kind}
        if kind.__torch_function__ is not torch.nn.Parameter.__torch_function__:
            members["__torch_function__"] = classmethod(torch_function)
        return type(
            kind.__name__, (kind, _ShimParameter if issubclass(kind, torch.nn.Parameter) else ShimTensor), members
        )


class _ShimParameter(ShimTensor, torch.nn.Parameter):
    """A base for mixing with a subclass of Parameter. It puts ShimTensor's methods before Parameter's."""


_BITS = (torch.int8, torch.int16)
_OWN_METHODS = frozenset(name for name, value in vars(ShimTensor).items() if callable(value))


def content(tensor: ShimTensor) -> Content:
    return tensor._shim


def held(tensor: ShimTensor) -> Tensor | None:
    return tensor._held


def make(inside: Content, dtype: torch.dtype, device: torch.device) -> ShimTensor:
    tensor = subclass.wrapper(ShimTensor, inside.inner, dtype, device, inside.is_conj, inside.is_neg)
    tensor._shim = inside
    return tensor


def mark_wrapped(tensor: ShimTensor) -> None:
    tensor._shim = tensor._shim._replace(wrapped=True)


def set_inner(tensor: ShimTensor, inside: Content, dtype: torch.dtype, device: torch.device) -> None:
    """Give a ShimTensor another inner tensor, with its sizes and strides."""
    with dispatch.no_torch_function():
        has_changed = inside.storage is tensor._shim.storage and _lies_elsewhere(tensor, inside.inner, dtype)
        is_view = memory.base_of(tensor) is not None
        # Autograd would rebuild a view where it was before. It refuses at once if it is recording this very op.
        if has_changed and is_view and not (tensor.requires_grad and torch.is_grad_enabled()):
            memory.forbid_replay(tensor)
    with memory.inference_mode(tensor.is_inference()):
        subclass.copy_metadata(tensor, make(inside, dtype, device))
    tensor._shim = inside
    if has_changed and not is_view and memory.holders(tensor) > 1:
        live_views.forbid_stale_replays(tensor)


def _lies_elsewhere(tensor: ShimTensor, inner: Tensor, dtype: torch.dtype) -> bool:
    if tensor.layout != torch.strided or inner.layout != torch.strided:
        return False
    has_moved = inner.storage_offset() != tensor._shim.inner.storage_offset()
    return has_moved or _geometry(tensor, dtype) != _geometry(inner, dtype)


def sync_metadata(tensor: Tensor) -> None:
    """After a write, which may have reshaped the inner tensor, give a ShimTensor the same geometry."""
    if isinstance(tensor, ShimTensor):
        inside, dtype = tensor._shim, tensor.dtype
        inner, storage = inside.inner, inside.storage
        if _geometry(tensor, dtype) != _geometry(inner, dtype):
            set_inner(tensor, inside, tensor.dtype, tensor.device)
            if storage is not None and inner.layout == torch.strided and inner.is_contiguous():
                storage.measure(inner)


def _geometry(tensor: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    return subclass.geometry(tensor, dtype) if tensor.layout == torch.strided else tensor.shape


def unwrapped(tensor: Tensor) -> Tensor:
    return tensor._shim.inner if isinstance(tensor, ShimTensor) else tensor


def shims_in(args: Any, kwargs: dict[str, Any]) -> list[ShimTensor]:
    return [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, ShimTensor)]


def is_packed(tensor: Tensor) -> bool:
    """Whether a tensor is a narrow float whose inner tensor holds its bits as integers."""
    return isinstance(tensor, ShimTensor) and tensor.dtype.is_floating_point and tensor._shim.inner.dtype in _BITS


def is_paired(tensor: Tensor) -> bool:
    """Whether a tensor is complex, and kept as real numbers with one more axis, as `view_as_real` shows them."""
    return isinstance(tensor, ShimTensor) and tensor.is_complex() and not tensor._shim.inner.is_complex()


def is_conj_or_neg(tensor: Tensor) -> bool:
    """Whether a ShimTensor has a conjugate or negative bit that its inner tensor lacks."""
    return isinstance(tensor, ShimTensor) and (tensor._shim.is_conj or tensor._shim.is_neg)


def is_on_host(tensor: Tensor) -> bool:
    """Whether a tensor reports a device while its values are on the CPU."""
    return isinstance(tensor, ShimTensor) and tensor._shim.inner.is_cpu and not tensor.is_cpu


def on_cpu(tensor: ShimTensor) -> Tensor:
    """The values, as a plain CPU tensor outside any graph."""
    with subclass.full_dispatch(), subclass.no_subclass_torch_function(), torch.no_grad():
        return tensor._shim.inner.detach() if tensor.is_cpu else tensor.to("cpu")
