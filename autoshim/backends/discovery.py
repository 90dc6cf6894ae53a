"""Finding the backend that a program has loaded, or that a user has named.

The command line asks what is installed before it starts a program, so importing this does not import torch.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from autoshim.backends.descriptors import ALIASES, MODULES, OPT_IN, Descriptor
from autoshim.errors import AutoshimError

if TYPE_CHECKING:
    from autoshim.backends.base import Backend


def device_names() -> list[str]:
    """What a user may call a device that autoshim can serve."""
    from autoshim._torch import dispatch

    return list(dict.fromkeys([*OPT_IN, dispatch.private_device_type(), *ALIASES]))


def loaded() -> Backend | None:
    """The out-of-tree backend that this process has imported, if any."""
    from autoshim._torch import dispatch
    from autoshim.backends.base import Backend

    device_type = dispatch.private_device_type()
    if "aten::empty.memory_format" not in dispatch.names_with_kernel("PrivateUse1"):
        return None
    name = next((module for module in MODULES if module in sys.modules), None) or _owner_of(device_type)
    kind = backend_class(MODULES[name]) if name in MODULES else Backend
    return kind(name, device_type, "PrivateUse1")


def backend_class(descriptor: Descriptor) -> type[Backend]:
    """The subclass that holds a backend's own behaviour. The backend itself need not be installed."""
    return importlib.import_module(f"{__package__}.{descriptor.name}").BACKEND


def _owner_of(device_type: str) -> str:
    device_module = getattr(sys.modules["torch"], device_type, None)
    path = getattr(device_module, "__module__", None) or getattr(device_module, "__name__", device_type)
    return path.partition(".")[0]


def opted_in(device_type: str) -> Backend:
    """One of PyTorch's own devices."""
    from autoshim.backends.base import Backend

    backend = Backend(device_type, device_type, OPT_IN[device_type])
    # Hook only the CUDA ops that a rule names. CUDA's gaps are few and known, and a hook on every kernel would slow it
    # noticeably.
    backend.watched = device_type != "cuda"
    return backend


def to_present_as_cuda(choice: str) -> str:
    """The module of the backend that a user has chosen, or else of the one installed, with any `:index`."""
    name, colon, index = choice.lower().partition(":")
    if name in OPT_IN or name == "cpu":
        raise AutoshimError(f"only an out-of-tree backend can be presented as CUDA, and {name!r} is PyTorch's own")
    if colon and not index.isdecimal():
        raise AutoshimError(f"cannot present {choice!r} as CUDA: what follows the colon must be a device's index")
    if not name and "torch" in sys.modules and (backend := loaded()) is not None:
        return backend.name + colon + index
    wanted = [ALIASES.get(name, name)] if name else list(MODULES)
    found = [module for module in wanted if module.isidentifier() and importlib.util.find_spec(module)]
    if not found:
        raise AutoshimError(f"there is no backend to present as CUDA: looked for {', '.join(wanted)}")
    if len(found) > 1:
        raise AutoshimError(
            f"several backends are installed. Name one of {', '.join(found)}, as in --as-cuda={found[0]}"
        )
    return found[0] + colon + index


def load(device: str | None = None) -> Backend:
    """Import a backend for autoshim's own commands: the one that `device` names, or else the one installed."""
    name = (device or "").partition(":")[0].lower()
    if name in OPT_IN:
        return opted_in(name)
    if loaded() is None:
        for module in [ALIASES.get(name, name), *MODULES]:
            if module.isidentifier() and importlib.util.find_spec(module):
                importlib.import_module(module)
                break
    backend = loaded()
    if backend is None:
        raise AutoshimError(
            f"no device backend is installed: looked for {', '.join(MODULES)}. "
            f"For PyTorch's own devices, name one of {', '.join(OPT_IN)}."
        )
    if name not in ("", backend.device_type) and ALIASES.get(name, name) != backend.name:
        raise AutoshimError(f"unknown device {device!r}: the installed backend is {backend} ({backend.device_type})")
    return backend
