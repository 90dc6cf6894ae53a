"""Telling libraries that torch is 2.6.0, when they ask `importlib.metadata` for it by name.

`torch.__version__` keeps the real version, so libraries that read it keep their own workarounds. The list of all
distributions, which pip and `autoshim doctor` read, has the real version too.
"""

from __future__ import annotations

import copy
import importlib.metadata
from typing import Any

from autoshim.backports import REPORTED_VERSION
from autoshim.backports.backporter import Backporter


def install(patcher: Backporter) -> None:
    # `version` calls `distribution`, so this also reaches a `version` that was imported by name earlier.
    patcher.extend(importlib.metadata, "distribution", _distribution)


def _distribution(original: Any, distribution_name: str) -> Any:
    found = original(distribution_name)
    if distribution_name.lower() == "torch":
        found = copy.copy(found)
        found.__class__ = type(type(found).__name__, (type(found),), {"version": REPORTED_VERSION})
    return found
