"""`torch.load` as strict as torch 2.6's, with the checks that later releases added.

Libraries trust `weights_only` once they are told that torch is 2.6. In 2.4 it still unpacks a tar archive, hands a
TorchScript archive to `torch.jit.load`, and believes the size that a pickle claims for a storage.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tarfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from autoshim._torch import backports as private
from autoshim._torch import framework
from autoshim.backports import unpickler
from autoshim.backports.backporter import Backporter

_ADVICE = "If you trust the file, load it with weights_only=False."

#: The `weights_only` checks have their own patcher, since they may stay installed after the other backports are undone.
_checks = Backporter()


def install(patcher: Backporter) -> None:
    _checks.undo.close()
    patcher.undo.callback(_remove_checks)
    _checks.extend(*private.TORCHSCRIPT_TEST, _refuse_torchscript)
    _checks.extend(*framework.ZIP_LOADER, _load_zip)
    _checks.extend(*framework.LEGACY_LOADER, _load_legacy)
    is_one_function = torch.load is torch.serialization.load
    patcher.extend(torch.serialization, "load", _load)
    if is_one_function:
        patcher.replace(torch, "load", torch.serialization.load)
    else:  # The program has already wrapped `torch.load`.
        patcher.extend(torch, "load", _load)
    for function in (safe_globals, get_unsafe_globals_in_checkpoint):
        patcher.replace(torch.serialization, function.__name__, function)


def _remove_checks() -> None:
    """Remove the `weights_only` checks, unless transformers is imported.

    transformers caches the reported version and keeps its own guard on `torch.load` off, so it still depends on these
    checks.
    """
    if "transformers" not in sys.modules:
        _checks.undo.close()


def _load(original: Any, *args: Any, weights_only: bool | None = None, **kwargs: Any) -> Any:
    if weights_only is None:
        has_pickle_module = (args[2] if len(args) > 2 else kwargs.get("pickle_module")) is not None
        is_switched_off = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
        weights_only = not has_pickle_module and not is_switched_off
    return original(*args, weights_only=weights_only, **kwargs)


def _refuse_torchscript(is_torchscript: Any, archive: Any) -> bool:
    found = is_torchscript(archive)
    if found and private.is_loading_weights_only():
        raise RuntimeError(
            "A TorchScript archive holds code, and cannot be loaded with weights_only=True. "
            "If you trust the file, load it with torch.jit.load."
        )
    return found


def _load_zip(original: Any, archive: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any) -> Any:
    if pickle_module is private.weights_only_module:
        archive, pickle_module = _CheckedArchive(archive), unpickler
    return original(archive, map_location, pickle_module, *args, **kwargs)


def _load_legacy(original: Any, file: IO[bytes], map_location: Any, pickle_module: Any, **kwargs: Any) -> Any:
    if pickle_module is private.weights_only_module:
        if _is_tar(file):
            raise RuntimeError(f"A file in the legacy .tar format cannot be loaded with weights_only=True. {_ADVICE}")
        pickle_module = unpickler
    return original(file, map_location, pickle_module, **kwargs)


def _is_tar(file: IO[bytes]) -> bool:
    """Whether the file is an uncompressed tar archive, tested as `torch.load` tests it."""
    position = file.tell()
    try:
        with tarfile.open(fileobj=file, mode="r:"):
            return True
    except tarfile.TarError:
        return False
    finally:
        file.seek(position)


class _CheckedArchive:
    """A zip reader that checks each storage's size against its record. A larger storage would expose other memory."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        # Read the record to learn its size, since torch's reader has no query for it. A second reader, such as
        # `zipfile`, might resolve the name to another record.
        if (size := len(self._archive.get_record(name))) != nbytes:
            raise RuntimeError(f"The record {name} has {size} bytes, and its storage claims {nbytes}.")
        return self._archive.get_storage_from_record(name, nbytes, kind)


@contextlib.contextmanager
def safe_globals(safe_globals: list[Any]) -> Iterator[None]:
    """Allow more classes and functions under `weights_only`, for the length of a `with` block."""
    added = [each for each in safe_globals if each not in torch.serialization.get_safe_globals()]
    torch.serialization.add_safe_globals(added)
    try:
        yield
    finally:
        kept = [each for each in torch.serialization.get_safe_globals() if each not in added]
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(kept)


def get_unsafe_globals_in_checkpoint(f: Any) -> list[str]:
    """The classes and functions in a checkpoint that `weights_only` would refuse. Nothing is unpickled."""
    return unpickler.refused_globals(private.checkpoint_pickle(f))
