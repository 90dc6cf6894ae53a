"""The private parts of PyTorch's Python layer that the patches wrap or call."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch.utils import backend_registration

from autoshim._torch.identity import attributes
from autoshim._torch.lookup import Missing, private

# Patch targets, as (owner, attribute name).
MODULE_APPLY = (nn.Module, "_apply")
SAVERS = [(torch.serialization, "_save"), (torch.serialization, "_legacy_save")]
ZIP_LOADER = (torch.serialization, "_load")
LEGACY_LOADER = (torch.serialization, "_legacy_load")
METADATA_SETTER = (private("torch._utils"), "set_tensor_metadata")
SPARSE_VALIDATOR = (private("torch._utils"), "_validate_loaded_sparse_tensors")
TYPED_STORAGE = (Tensor, "_typed_storage")
PRINTER = (private("torch._tensor_str"), "_str")
VALUES_PRINTER = (private("torch._tensor_str"), "_tensor_str")
FORMAT_CHOOSER = (private("torch._tensor_str:_Formatter"), "__init__")
FAST_PATH_DEVICE = (backend_registration, "_privateuse1_backend_name")
CAUSAL_MASK_DETECTOR = (nn.modules.transformer, "_detect_is_causal_mask")

location_restorer = private("torch.serialization:_get_restore_location")
state_of = private("torch._utils:_get_obj_state")


def unchecked_sparse_tensors() -> list[Tensor]:
    """The list of sparse tensors that `torch.load` has yet to validate. Later releases have one for each thread."""
    found = private("torch._utils:_get_sparse_tensors_to_validate", "torch._utils:_sparse_tensors_to_validate")
    return found if isinstance(found, list) else [] if isinstance(found, Missing) else found()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's `_parameters`, in which an entry can be replaced without running registration hooks."""
    return module._parameters


def reduce_plain(tensor: Tensor, protocol: int, metadata: dict[str, bool]) -> tuple[Any, ...]:
    """Pickle a CPU tensor with more metadata. PyTorch ignores the keys that it does not know."""
    rebuild, arguments = tensor._reduce_ex_internal(protocol)
    fixed = 7 if rebuild is torch._utils._rebuild_tensor_v3 else 6
    (known,) = arguments[fixed:] or ({},)
    return rebuild, (*arguments[:fixed], {**known, **metadata})


def reduce_parameter(tensor: Tensor) -> tuple[Any, ...]:
    """Pickle a tensor that is flagged as a Parameter, so that it loads as a real `nn.Parameter`."""
    arguments: tuple[Any, ...] = (tensor.data, tensor.requires_grad, OrderedDict(), attributes(tensor))
    return torch._utils._rebuild_parameter_with_state, arguments


def with_state(reduced: tuple[Any, ...], kind: type, state: Any) -> tuple[Any, ...]:
    """Add a tensor's class and attributes to its pickle."""
    if kind is Tensor and not state:
        return reduced
    return torch._tensor._rebuild_from_type_v2, (reduced[0], kind, reduced[1], state)


@contextlib.contextmanager
def falling_through(key: str) -> Iterator[None]:
    """Let every op that has no kernel at `key` go on to the next key, including ops that do not exist yet."""
    if _C._dispatch_has_backend_fallback(getattr(_C.DispatchKey, key)):
        yield
        return
    library = _C._dispatch_library("IMPL", "_", key)
    library.fallback_fallthrough()
    try:
        yield
    finally:
        library.reset()


def excluding(key: str) -> Any:
    """A factory of `with` blocks in which the dispatcher skips `key`."""
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return lambda: _C._ExcludeDispatchKeyGuard(keys)
