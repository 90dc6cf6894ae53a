"""Tracing, saving and loading TorchScript, whose C++ code expects tensors to have a storage."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import jit, nn
from torch.overrides import TorchFunctionMode

from autoshim._torch import subclass, tracer
from autoshim.routing.installation import Installation

_EXTRA_FILES = "_extra_files"
_DEVICE_NOTE = "saved_from_device"  # The name of the extra file, in a saved archive, that records the device.


def install(installation: Installation) -> None:
    device_type = installation.backend.device_type

    def is_ours(device: Any) -> bool:
        return str(device).partition(":")[0] == device_type

    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        device = given.get("map_location")
        if device is not None and not is_ours(device):
            return wrapped(*args, **kwargs)
        wanted = given.get(_EXTRA_FILES) or {}
        files = {**wanted, _DEVICE_NOTE: b""}
        module = wrapped(**given | {"map_location": device and "cpu", _EXTRA_FILES: files})
        device = device or files[_DEVICE_NOTE].decode()
        wanted.update({name: files[name] for name in wanted})
        if is_ours(device):
            # Move the graph's tensor constants too, as `map_location` would. `Module.to` skips them.
            for node in _constants(module.to(device)):
                if node.t("value").dim():
                    node.t_("value", tracer.as_constant(node.t("value").to(device)))
        return module

    def save(wrapped: Any, script: Any, args: Any, kwargs: Any) -> Any:
        is_module = isinstance(script, jit.ScriptModule)
        state = (*script.parameters(), *script.buffers()) if is_module else ()
        constants = {node: node.t("value") for node in _constants(script)}
        devices = {tensor.device for tensor in (*state, *(x for x in constants.values() if not x.is_cpu))}
        if [device.type for device in devices] != [device_type]:
            return wrapped(*args, **kwargs)
        (device,) = devices
        # `torch.jit.save` passes the extra files by position or by keyword.
        given = args[1] if args[1:] else kwargs.get(_EXTRA_FILES, {})
        with contextlib.ExitStack() as restore:
            if is_module:
                restore.callback(script.to, device)
                script.cpu()
            for node, value in constants.items():
                restore.callback(node.t_, "value", value)
                node.t_("value", value.cpu())
            return wrapped(*args[:1], **kwargs | {_EXTRA_FILES: {**given, _DEVICE_NOTE: str(device)}})

    def trace(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        modules = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
        tensors = subclass.nested_tensors((args, kwargs, [module.state_dict() for module in modules]))
        if all(tensor.device.type != device_type for tensor in tensors):
            return wrapped(*args, **kwargs)
        with _DeviceConstants(device_type):
            return wrapped(*args, **kwargs | tracer.WITHOUT_EXAMPLE_INPUTS)

    installation.patch(jit, "trace", trace)
    installation.patch(jit, "trace_module", trace)
    installation.patch(jit, "load", load)
    for owner in (jit.ScriptModule, jit.RecursiveScriptModule, jit.ScriptFunction):
        installation.patch(owner, "save", save)
        installation.patch(owner, "save_to_buffer", save)


class _DeviceConstants(TorchFunctionMode):
    """Registers device tensors with the tracer as constants.

    The tracer otherwise refuses a device tensor that is not an input, a parameter or a buffer.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if jit.is_tracing():
            tensors = subclass.nested_tensors((args, kwargs))
            tracer.make_known([tensor for tensor in tensors if tensor.device.type == self._device_type])
        return func(*args, **kwargs or {})


def _constants(script: Any) -> Iterator[Any]:
    """Yield the tensor constant nodes of a script function, or of the methods of a module and its submodules."""
    for graph in tracer.graphs_of(script):
        for node in graph.findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                yield node
