"""Loading onto CUDA, and loading what a real CUDA device saved."""

from __future__ import annotations

import inspect
import re
import zipfile
from typing import Any

import torch
from torch import UntypedStorage, jit

from autoshim._torch import framework
from autoshim.patches import safetensors
from autoshim.patches._cuda.alias import Alias

_CUDA = re.compile(r"cuda(:\d+)?")


def install(alias: Alias) -> None:
    def real(location: Any) -> Any:
        """Map every CUDA index to the device, since a file may come from a machine with more GPUs."""
        return str(alias.device) if _CUDA.fullmatch(str(location)) else location

    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Show a `map_location` dict or function the name "cuda" for tensors that were saved from the device."""
        file, map_location, *rest = args
        if not (isinstance(map_location, dict) or callable(map_location)):
            return wrapped(*args, **kwargs)
        restore = framework.location_restorer(map_location)

        def restore_as_cuda(storage: UntypedStorage, location: str) -> UntypedStorage:
            return restore(storage, location.replace(alias.device_type, "cuda"))

        return wrapped(file, restore_as_cuda, *rest, **kwargs)

    def load_script(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        location = given.get("map_location") or ("cuda" if _has_cuda_tensors(given["f"]) else None)
        return _retarget(wrapped(**given | {"map_location": real(location)}), alias)

    alias.translate(torch.serialization, "default_restore_location", "location", 1, real)
    alias.translate(UntypedStorage, "to", "device", None)
    alias.patch(*framework.ZIP_LOADER, load)
    alias.patch(*framework.LEGACY_LOADER, load)
    alias.patch(jit, "load", load_script)
    safetensors.install(alias.installation, alias.real)


def _has_cuda_tensors(file: Any) -> bool:
    """Whether a TorchScript archive holds CUDA tensors. An unreadable file is left for PyTorch to refuse."""
    start = file.tell() if hasattr(file, "tell") else None
    try:
        with zipfile.ZipFile(file) as archive:
            pickles = [name for name in archive.namelist() if name.endswith(("/data.pkl", "/constants.pkl"))]
            return any(b"cuda:" in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return False
    finally:
        if start is not None:
            file.seek(start)


def _retarget(scripted: jit.ScriptModule, alias: Alias) -> jit.ScriptModule:
    """Change the CUDA devices that TorchScript code names, since its interpreter would start the real CUDA for them."""
    for part in scripted.modules():
        graph: Any = getattr(part, "graph", None)  # A container module has no graph.
        for node in graph.findAllNodes("prim::Constant") if graph else ():
            if node.hasAttribute("value") and node.kindOf("value") == "s" and _CUDA.fullmatch(node.s("value")):
                value = node.output()
                if str(value.type()) == "Device" or all(use.user.kind() == "aten::device" for use in value.uses()):
                    node.s_("value", str(alias.device))
    return scripted
