"""Translating between the device's real name and CUDA's, and wrapping PyTorch's functions to do so."""

from __future__ import annotations

import functools
import multiprocessing
import numbers
import os
import re
from types import ModuleType
from typing import Any

import torch

from autoshim._torch import callers, cuda, memory
from autoshim.errors import AutoshimError
from autoshim.routing.installation import Installation, PatchedFunction, Wrapper

TorchDevice = torch.device  # The real class, saved because `placement` may replace `torch.device`.

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SOME_DEVICE = re.compile(r"\s*(\d|GPU-|MIG-)")


class Alias:
    """The served device under CUDA's name.

    A process has one device, and under `torchrun` its CUDA index is the local rank.
    """

    def __init__(self, installation: Installation, adapter: int | None) -> None:
        self.installation = installation
        self.backend = installation.backend
        self.device_type = self.backend.device_type
        self.module: Any = getattr(torch, self.device_type)
        self.count = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        self._rank = int(os.environ.get("LOCAL_RANK") or 0) % self.count
        self._adapter = adapter
        self.cuda = torch.device("cuda", self._rank)  #: The device that the program sees.
        self._is_on = True  # The program may keep a function past `disable()`.
        installation.undo.callback(setattr, self, "_is_on", False)
        self._replacements: dict[int, tuple[Any, Any]] = {}

    @functools.cached_property
    def device(self) -> torch.device:
        """The real device, which PyTorch sees. Ranks take the adapters in turn, unless one was named."""
        if not self.is_visible():
            raise AutoshimError(f"No CUDA GPUs are available: {_VISIBLE} is {os.environ[_VISIBLE]!r}.")
        names, index = self.backend.adapters(), self._adapter
        count = len(names)
        if not count or (index or 0) >= count:
            raise AutoshimError(f"{self.backend} has no device {index or 0} to present as CUDA: it has {count}.")
        if index is None:
            index = (self.backend.device().index + self._rank) % count
        self.installation.router.ledger.name_adapter(names[index])
        self._show_index(index)
        return torch.device(self.device_type, index)

    def is_visible(self) -> bool:
        """Whether `CUDA_VISIBLE_DEVICES` allows the device.

        The variable is ignored after the device's first use. Any index or UUID in it selects the device, since scripts
        hard-code those.
        """
        return "device" in vars(self) or bool(_SOME_DEVICE.match(os.environ.get(_VISIBLE, "0")))

    def visible_count(self) -> int:
        return self.count if self.is_visible() else 0

    def select(self, index: int) -> None:
        """Change the CUDA index that the program sees for the device."""
        self.cuda = torch.device("cuda", index)
        self._show_index(self.device.index)

    def _show_index(self, real: int) -> None:
        """Make `get_device` return the CUDA index.

        Every hook calls `get_device`, so it is wrapped only if the real index differs.
        """
        original = torch.Tensor.get_device

        def get_device(tensor: torch.Tensor) -> int:
            is_shown = callers.is_program() and self.is_ours(tensor.device)
            return self.cuda.index if is_shown else original(tensor)

        if real != self.cuda.index and "get_device" not in vars(torch.Tensor):
            self.installation.replace(torch.Tensor, "get_device", get_device)

    def real(self, device: Any) -> Any:
        """The real device for any way of naming CUDA. Other values are returned unchanged."""
        return self.device if self.index_of(device) is not None else device

    def checked(self, device: Any) -> torch.device:
        """Return the real device. Raises if the optional `device` argument names another device type."""
        if isinstance(device, torch.cuda.device):
            device = device.idx
        if device is not None and torch.device(self.real(device)).type != self.device_type:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return self.device

    def index_of(self, device: Any) -> int | None:
        """The CUDA index that an argument names, or None if it does not name CUDA. Raises if it is out of range."""
        if isinstance(device, str):
            if not device.startswith("cuda"):
                return None
            device = torch.device(device)
        if isinstance(device, TorchDevice):
            if device.type != "cuda":
                return None
            index = self.cuda.index if device.index is None else device.index
        elif isinstance(device, numbers.Integral) and not isinstance(device, bool) and int(device) >= 0:
            index = int(device)
        else:
            return None
        # A spawned worker may use its rank as the index.
        if index >= self.count and multiprocessing.parent_process() is None:
            raise AutoshimError(f"invalid device ordinal: there is no cuda:{index}. {self.backend} is {self.cuda}.")
        return index

    def real_type(self, device_type: Any) -> Any:
        return self.device_type if isinstance(device_type, str) and device_type.startswith("cuda") else device_type

    def is_ours(self, device: torch.device) -> bool:
        return device.type == self.device_type and device.index in (None, self.device.index)

    def shown(self, device: torch.device) -> torch.device:
        return self.cuda if self.is_ours(device) else device

    def patch(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a function, if this torch has it."""
        original = getattr(owner, name, None)
        if original is None:
            return
        if not isinstance(owner, ModuleType):
            return self.installation.patch(owner, name, wrapper)
        self.replace(owner, name, PatchedFunction(owner, name, wrapper, enabled=lambda: self._is_on))

    def replace(self, owner: ModuleType, name: str, value: Any) -> None:
        """Set an attribute, if this torch has it."""
        if hasattr(owner, name):
            if callable(value):
                self._note(getattr(owner, name), value)
            self.installation.replace(owner, name, value)

    def implement(self, owner: Any, name: str, function: Any) -> None:
        """Replace a function of torch's, if this torch has it."""
        self.patch(owner, name, lambda _, __, args, kwargs: function(*args, **kwargs))

    def answer(self, owner: ModuleType, name: str, to_program: Any, to_framework: Any) -> None:
        """Make a query return one answer to the program, and another to PyTorch."""
        self.patch(owner, name, lambda *_: to_program if callers.is_program() else to_framework)

    def translate(self, owner: Any, name: str, parameter: str, place: int | None, convert: Any = None) -> None:
        """Convert one argument of a function, by default with `real`."""
        convert = convert or self.real

        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            if parameter in kwargs:
                kwargs[parameter] = convert(kwargs[parameter])
            elif place is not None and len(args) > place:
                args = (*args[:place], convert(args[place]), *args[place + 1 :])
            return wrapped(*args, **kwargs)

        self.patch(owner, name, wrapper)

    def _note(self, original: Any, replacement: Any) -> None:
        self._replacements[id(original)] = original, replacement
        if op_name := cuda.script_op(original):
            self.installation.undo.enter_context(memory.scriptable(replacement, op_name))

    def replace_copies(self) -> None:
        """Update earlier by-name imports of the replaced functions, such as `from torch import zeros`.

        That includes the imports in `torch.cuda`'s submodules.
        """
        replacements = {key: pair[1] for key, pair in self._replacements.items()}
        self.installation.replace_copies(replacements, within=("torch.cuda",))
