"""Parsing a policy's `backend`. A policy for another backend is skipped silently, so a typo must be caught here."""

from __future__ import annotations

import difflib
import importlib.util
import re
import warnings
from typing import Any

from autoshim._torch import dispatch
from autoshim.backends import descriptors
from autoshim.errors import PolicyError
from autoshim.policy import values

_KNOWN = (*descriptors.ALIASES, *descriptors.OPT_IN)
_SHORT = (*(name for each in descriptors.DESCRIPTORS for name in (each.name, each.device_type)), *descriptors.OPT_IN)


def parse(value: Any) -> str:
    """Normalize a backend's module name or device type. A likely typo raises, and any other unknown name warns."""
    name = values.text(value).strip().lower().replace("-", "_").partition(":")[0]
    if name in ("privateuseone", dispatch.private_device_type()):  # Any out-of-tree backend may have this device type.
        return name
    if name in _KNOWN:
        return descriptors.ALIASES.get(name, name)
    if name.isidentifier() and any(map(importlib.util.find_spec, (name, f"torch_{name}"))):
        return name
    # Most backends' names start with "torch_", so a match on the whole name needs a stricter cutoff.
    close = difflib.get_close_matches(name, _KNOWN, cutoff=0.85)
    if close := close or difflib.get_close_matches(re.sub("^(py)?torch_?", "", name), _SHORT, cutoff=0.75):
        raise PolicyError(f"unknown backend {value!r}. Did you mean {close[0]!r}?")
    known = ", ".join(_KNOWN)
    warnings.warn(f"autoshim: a policy is for {value!r}, which is neither installed nor one of {known}", stacklevel=1)
    return name
