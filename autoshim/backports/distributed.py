"""The public names of DTensor and FSDP2, which torch 2.4 has in private modules.

Libraries import them on any machine, mostly for `isinstance`. Those modules load slowly, so each name is fetched when
it is first asked for.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from autoshim._torch.backports import MOVED_MODULES
from autoshim.backports import unsupported
from autoshim.backports.backporter import Backporter

_TENSOR, _FSDP = "torch.distributed.tensor", "torch.distributed.fsdp"
#: The public names of the two packages. Only these are forwarded, so that importing a submodule finds the real one.
_NAMES = {
    _TENSOR: """
        DTensor DeviceMesh Partial Placement Replicate Shard distribute_module distribute_tensor init_device_mesh
        empty full ones rand randn zeros
    """,
    _FSDP: "CPUOffloadPolicy FSDPModule MixedPrecisionPolicy OffloadPolicy fully_shard register_fsdp_forward_method",
}
_MISSING = {f"{_TENSOR}.placement_types": {"_StridedShard": unsupported.refused("_StridedShard")}}


def install(patcher: Backporter) -> None:
    def add_names(public: str, package: Any) -> None:
        patcher.replace(package, "__getattr__", _fetcher(public))

    for public in MOVED_MODULES:
        if public in _NAMES:
            patcher.after_import(public, functools.partial(add_names, public))
        else:
            patcher.add_module(public, __getattr__=_fetcher(public), **_MISSING.get(public, {}))


def _fetcher(public: str) -> Callable[[str], Any]:
    def fetch(name: str) -> Any:
        if name.startswith("__") or (public in _NAMES and name not in _NAMES[public].split()):
            raise AttributeError(f"module {public!r} has no attribute {name!r}")
        return getattr(importlib.import_module(MOVED_MODULES[public]), name)

    return fetch
