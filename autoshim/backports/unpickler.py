"""The unpickler for `weights_only`: Python's own, cut down to the instructions and globals that checkpoints need.

`torch.load` uses this module in place of `pickle`, and reports its RuntimeErrors as UnpicklingErrors.
"""

from __future__ import annotations

import pickle
import pickletools
from collections import Counter, OrderedDict
from collections.abc import Collection
from typing import IO, Any, NoReturn

import torch
from torch import Tensor, nn

from autoshim._torch import backports as private

#: The part of pickle's protocol 2 that `torch.save` writes.
_INSTRUCTIONS = """
    PROTO STOP MARK GLOBAL REDUCE NEWOBJ BUILD BINPERSID APPEND APPENDS SETITEM SETITEMS BINGET LONG_BINGET BINPUT
    LONG_BINPUT NONE NEWFALSE NEWTRUE BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE SHORT_BINSTRING EMPTY_TUPLE TUPLE
    TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST EMPTY_DICT EMPTY_SET
"""
#: Globals from these modules are refused, even after `add_safe_globals`.
_BLOCKED_MODULES = ("os", "posix", "nt", "sys")
_DICTS = (dict, OrderedDict, Counter)

_PythonUnpickler: Any = vars(pickle)["_Unpickler"]  # The C unpickler's opcode handlers cannot be overridden.


def _encode(text: str, encoding: str) -> bytes:
    """`codecs.encode`, limited to latin1. Pickle protocol 2 writes a bytes object as such a call."""
    if encoding != "latin1":
        raise RuntimeError(f"Bytes must be encoded as latin1, not as {encoding!r}")
    return str.encode(text, "latin1")


def _rebuild_quantized(storage: Any, offset: int, size: Any, stride: Any, quantizer: Any, *others: Any) -> Tensor:
    """Rebuild a quantized tensor, after checking that it has one scale and one zero point for each channel.

    torch's kernels would otherwise read out of bounds.
    """
    if quantizer[0] in (torch.per_channel_affine, torch.per_channel_affine_float_qparams):
        _, scales, zero_points, axis = quantizer
        counts = {len(each) if isinstance(each, list) else each.numel() for each in (scales, zero_points)}
        if not 0 <= axis < len(size) or counts != {size[axis]}:
            raise RuntimeError(f"The scales and zero points of a quantized tensor do not fit axis {axis} of {size}")
    return getattr(*private.QUANTIZED_REBUILDER)(storage, offset, size, stride, quantizer, *others)


def _default_globals() -> dict[str, Any]:
    """The globals that are allowed by default.

    torch 2.4's legacy sparse constructors are left out, since they do not check their indices.
    """
    own = {name: value for name, value in private.default_safe_globals().items() if ".sparse." not in name}
    builtins = {f"builtins.{kind.__name__}": kind for kind in (set, bytearray, complex)}
    owner, name = private.QUANTIZED_REBUILDER
    return own | builtins | {"_codecs.encode": _encode, f"{owner.__name__}.{name}": _rebuild_quantized}


def _users_globals() -> dict[str, Any]:
    """The globals from `add_safe_globals`, by qualified name. An entry may also be a pair `(object, name)`."""
    entries: list[Any] = torch.serialization.get_safe_globals()
    pairs = (each if isinstance(each, tuple) else (each, f"{each.__module__}.{each.__qualname__}") for each in entries)
    return {name: value for value, name in pairs if name.partition(".")[0] not in _BLOCKED_MODULES}


def _path(module: str, name: str) -> str:
    return ".".join(private.RENAMED_GLOBALS.get((module, name), (private.RENAMED_MODULES.get(module, module), name)))


def _require(value: Any, allowed: Collection[Any], action: str) -> None:
    if not any(value is each for each in allowed):  # By identity, since `==` would call a method of the value.
        name = value.__qualname__ if isinstance(value, type) else f"an instance of {type(value).__qualname__}"
        raise RuntimeError(f"Cannot {action} {name} with weights_only=True")


class _Instructions(dict[int, Any]):
    def __missing__(self, code: int) -> NoReturn:
        raise RuntimeError(f"Unsupported operand {code}: weights_only reads only what pickle protocol 2 writes")


class Unpickler(_PythonUnpickler):
    def __init__(self, file: IO[bytes], *, encoding: str = "ASCII") -> None:
        super().__init__(file, encoding=encoding)
        self._users = _users_globals()
        self._allowed = self._users | _default_globals()
        self.dispatch = _Instructions()
        for name in _INSTRUCTIONS.split():
            code = getattr(pickle, name)[0]
            self.dispatch[code] = vars(Unpickler).get(f"load_{name.lower()}", _PythonUnpickler.dispatch[code])

    def find_class(self, module: str, name: str) -> Any:
        path = _path(module, name)
        if path.partition(".")[0] in _BLOCKED_MODULES:
            raise RuntimeError(f"Unsupported global: GLOBAL {path} is in a module that is blocked.")
        if path not in self._allowed:  # torch and other libraries match the first sentence of this error.
            raise RuntimeError(
                f"Unsupported global: GLOBAL {path} was not an allowed global by default. If you trust it, allow it "
                f"with `torch.serialization.add_safe_globals([{path}])`. Under autoshim's backports, as from torch "
                "2.6, weights_only is True unless the call says otherwise."
            )
        return self._allowed[path]

    def load_global(self) -> None:
        """Look up a global with this class's `find_class`.

        The override in torch's subclass treats any name that contains "Storage" as a storage type.
        """
        module, name = (self.readline()[:-1].decode("utf-8") for _ in range(2))
        self.append(Unpickler.find_class(self, module, name))

    def load_reduce(self) -> None:
        _require(self.stack[-2], self._allowed.values(), "call")
        super().load_reduce()

    def load_newobj(self) -> None:
        _require(self.stack[-2], (nn.Parameter, *self._users.values()), "create")
        super().load_newobj()

    def load_build(self) -> None:
        target = self.stack[-2]
        _require(type(target), (Tensor, nn.Parameter, OrderedDict, *self._users.values()), "set the state of")
        if type(target) is Tensor:  # The earliest torch releases pickled a tensor's state as the arguments of `set_`.
            Tensor.set_(target, *self.stack.pop())
        elif type(target) is OrderedDict:  # Such as the `_metadata` of a state dict.
            vars(target).update(self.stack.pop())
        else:
            super().load_build()

    def load_binpersid(self) -> None:
        """Accept persistent ids only for storages.

        The legacy format also has ids for a module's source code, which torch may write to a file.
        """
        identity = self.stack[-1]
        if type(identity) is not tuple or identity[:1] not in (("storage",), (b"storage",)):
            raise RuntimeError("Only a storage can have a persistent id with weights_only=True")
        super().load_binpersid()

    def load_append(self) -> None:
        _require(type(self.stack[-2]), (list,), "append to")
        super().load_append()

    def load_appends(self) -> None:
        _require(type(self.metastack[-1][-1]), (list,), "append to")
        super().load_appends()

    def load_setitem(self) -> None:
        _require(type(self.stack[-3]), _DICTS, "set an item of")
        super().load_setitem()

    def load_setitems(self) -> None:
        _require(type(self.metastack[-1][-1]), _DICTS, "set an item of")
        super().load_setitems()


def load(file: IO[bytes], *, encoding: str = "ASCII") -> Any:
    return Unpickler(file, encoding=encoding).load()


def refused_globals(data: bytes) -> list[str]:
    """The globals in a pickle that are not allowed."""
    named = (str(argument) for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL")
    return sorted({_path(*each.split(" ", 1)) for each in named} - _users_globals().keys() - _default_globals().keys())
