"""The private parts of torch 2.4 that the backports use. This file is imported only on torch 2.4."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._functorch import autograd_function, pyfunctorch, vmap

from autoshim._torch import dispatch, framework

#: The module whose `infer_schema` is called by `custom_op`.
SCHEMA_MODULE = "torch._custom_op.impl"
#: The module in which later releases define `TransformGetItemToIndex`.
VMAP_INDEXING_MODULE = "torch._dynamo._trace_wrapped_higher_order_op"
#: The dispatch key of rules for `vmap`.
VMAP_KEY = "FuncTorchBatched"
#: Private modules, by the public name that later releases give them.
MOVED_MODULES = {
    "torch.distributed.tensor": "torch.distributed._tensor",
    "torch.distributed.tensor.placement_types": "torch.distributed._tensor.placement_types",
    "torch.distributed.tensor._utils": "torch.distributed._tensor._utils",
    "torch.distributed.tensor.experimental": "torch.distributed._tensor.experimental",
    "torch.distributed.fsdp": "torch.distributed._composable.fsdp",
}

# Patch targets, as (owner, attribute name).
TORCHSCRIPT_TEST = (torch.serialization, "_is_torchscript_zip")
QUANTIZED_REBUILDER = (torch._utils, "_rebuild_qtensor")

CustomOpDef = torch._library.custom_ops.CustomOpDef

_serialization: Any = torch.serialization
#: What `torch.load` passes as `pickle_module` under `weights_only`.
weights_only_module = _serialization._weights_only_unpickler
#: Python 2's names for globals and for modules, which pickle protocol 2 writes, with their Python 3 names.
RENAMED_GLOBALS, RENAMED_MODULES = torch._utils.NAME_MAPPING, torch._utils.IMPORT_MAPPING


def default_safe_globals() -> dict[str, Any]:
    return dict(weights_only_module._get_allowed_globals())


def is_loading_weights_only() -> bool:
    """The `weights_only` argument of the running `torch.load`, read from its frame.

    `torch.load` does not pass that argument to `_is_torchscript_zip`.
    """
    frame: Any = sys._getframe(1)
    while frame is not None and not (frame.f_globals is vars(_serialization) and frame.f_code.co_name == "load"):
        frame = frame.f_back
    return frame is not None and bool(frame.f_locals["weights_only"])


def checkpoint_pickle(file: Any) -> bytes:
    """The pickle in a file that `torch.save` wrote in the zip format."""
    with _serialization._open_file_like(file, "rb") as opened:
        if not _serialization._is_zipfile(opened):
            raise ValueError("expected a checkpoint in the zip format of torch.save")
        with _serialization._open_zipfile_reader(opened) as archive:
            if _serialization._is_torchscript_zip(archive):
                raise ValueError("expected a checkpoint of torch.save, and got a TorchScript archive")
            return archive.get_record("data.pkl")


def let_compiler_trace(package: str, compiler: Any) -> None:
    """Let `torch.compile` trace into one of autoshim's packages. It skips the rest of autoshim."""
    compiler.trace_rules.get_mod_inlinelist().add(importlib.import_module(package).__path__[0])


def let_compiler_fold(function: Callable[..., Any], compiler: Any) -> None:
    """Have Dynamo constant-fold a function. Dynamo lists such functions by identity when it is imported."""
    compiler.variables.torch.constant_fold_functions[function] = None


def schema_inferrer() -> Callable[..., str]:
    return importlib.import_module("torch._library.infer_schema").infer_schema


def dtype_code(dtype: torch.dtype) -> int:
    """The number that stands for a dtype in a schema."""
    return torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="meta"))


def overload_and_library(op: Any, library: torch.library.Library | None) -> tuple[Any, torch.library.Library]:
    """For a custom op, an overload or a name: the overload, and the library in which to register its kernels."""
    if isinstance(op, str):
        op = torch._library.utils.lookup_op(op)
    op = torch.library._maybe_get_opdef(op) or op
    if isinstance(op, CustomOpDef):  # Use the op's own library, which is destroyed when the op is redefined.
        return op._opoverload, op._lib
    if library is None:
        library = torch.library.Library(op.namespace, "FRAGMENT")
        torch.library._keep_alive.append(library)
    return op, library


def select_by_device_argument(op: Any) -> None:
    """If a custom op takes a device and no tensor, have the device choose its kernel."""
    arguments = op._opoverload._schema.arguments
    names = [argument.name for argument in arguments]
    if "device" not in names or any("Tensor" in str(argument.type) for argument in arguments):
        return
    if dispatch.has_kernel(op._qualname, dispatch.BACKEND_SELECT):
        return
    place = names.index("device")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        device = args[place] if place < len(args) else kwargs.get("device", arguments[place].default_value)
        function = op._backend_fns.get(device and torch.device(device).type) or op._backend_fns.get(None)
        if function is None:
            raise RuntimeError(f"{op._qualname} has no kernel for the device {device}")
        return function(*args, **kwargs)

    op._lib.impl(op._name, kernel, dispatch.BACKEND_SELECT)


def call_vmap_rule(overload: Any, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run an op's `vmap` rule at the innermost level. The rule takes and returns plain tensors with batch dims."""
    interpreter: Any = pyfunctorch.retrieve_current_functorch_interpreter()
    level = interpreter.level()
    plain, in_dims = vmap.unwrap_batched(args, level)
    with framework.excluding(VMAP_KEY)():
        if torch.utils._pytree.tree_all(lambda dim: dim is None, in_dims):
            return overload(*args, **kwargs)
        info = autograd_function.VmapInfo(interpreter.batch_size(), interpreter.randomness())
        result, out_dims = rule(info, in_dims, *plain, **kwargs)
    return vmap.wrap_batched(result, out_dims, level)


def cast_for_autocast(values: Any, device_type: str, dtype: torch.dtype) -> Any:
    return torch.amp.autocast_mode._cast(values, device_type, dtype)


def register_load_state_dict_pre_hook(module: nn.Module, hook: Callable[..., None]) -> Any:
    return module._register_load_state_dict_pre_hook(hook, with_module=True)


def register_state_dict_post_hook(module: nn.Module, hook: Callable[..., None]) -> Any:
    return module._register_state_dict_hook(hook)
