"""Optimizers that take `named_parameters()`, as from torch 2.6."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from autoshim.backports.backporter import Backporter


def install(patcher: Backporter) -> None:
    patcher.extend(Optimizer, "add_param_group", _add_group)


def _add_group(original: Any, optimizer: Optimizer, param_group: Any) -> None:
    """Split `(name, parameter)` pairs into `param_names` and `params`. Other groups go to torch unchanged."""
    if isinstance(param_group, dict) and isinstance(param_group.get("params"), Iterator | Sequence):
        entries = param_group["params"] = list(param_group["params"])
        if entries and all(isinstance(entry, tuple) for entry in entries):
            param_group["param_names"], param_group["params"] = map(list, zip(*entries, strict=True))
    original(optimizer, param_group)
