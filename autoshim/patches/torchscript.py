"""Saving and loading TorchScript modules, whose C++ code needs a storage: both happen on the CPU."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import jit

from autoshim.routing.installation import Installation

_EXTRA_FILES = "_extra_files"
_DEVICE_NOTE = "saved_from_device"  # The extra file that names it.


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
            _move_the_rest(module.to(device), torch.device(str(device)))
        return module

    def save(wrapped: Any, module: jit.ScriptModule, args: Any, kwargs: Any) -> Any:
        devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
        if [device.type for device in devices] != [device_type]:
            return wrapped(*args, **kwargs)
        (device,) = devices
        try:
            module.cpu()
            return wrapped(
                *args, **kwargs | {_EXTRA_FILES: {**kwargs.get(_EXTRA_FILES, {}), _DEVICE_NOTE: str(device)}}
            )
        finally:
            module.to(device)

    installation.patch(jit, "load", load)
    for owner in (jit.ScriptModule, jit.RecursiveScriptModule):
        installation.patch(owner, "save", save)
        installation.patch(owner, "save_to_buffer", save)


def _move_the_rest(module: jit.ScriptModule, device: torch.device) -> None:
    """`map_location` also moves the tensors that tracing made constants, which `Module.to` does not."""
    for part in module.modules():
        graph: Any = getattr(part, "graph", None)  # A container has none.
        for node in graph.findAllNodes("prim::Constant") if graph else ():
            if node.hasAttribute("value") and node.kindOf("value") == "t" and node.t("value").dim():
                node.t_("value", node.t("value").to(device))
