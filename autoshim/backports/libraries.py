"""Which releases of other libraries work on torch 2.4.1. This module imports none of them."""

from __future__ import annotations

import importlib.metadata
import sys
from pathlib import Path

from packaging.specifiers import SpecifierSet

#: The file of overrides with which uv installs libraries that ask for a later torch.
OVERRIDES = Path(__file__).with_name("overrides.txt")

#: The newest releases that were run with the backports. docs/backports.md lists the same.
TESTED = {
    "transformers": "5.27.1",
    "diffusers": "0.44.0",
    "accelerate": "1.16.0",
    "peft": "0.22.0",
    "trl": "1.21.0",
    "sentence-transformers": "6.3.0",
    "bitsandbytes": "0.51.0",
    "timm": "1.0.32",
    "lightning": "2.6.6",
    "monai": "1.6.2",
    "stable-baselines3": "2.9.2",
    "kornia": "0.10.0",
    "comfy-kitchen": "0.2.44",
    "numpy": "2.4.6",
}
#: For the libraries whose tested release needs Python 3.11, the last release that Python 3.10 can install.
TESTED_FOR_PYTHON_3_10 = {
    "transformers": "5.20.2",
    "diffusers": "0.41.0",
    "accelerate": "1.15.0",
    "peft": "0.21.3",
    "trl": "1.14.2",
    "kornia": "0.8.2",
    "numpy": "2.2.6",
}

#: Releases that fail without the backports, even where their metadata allows torch 2.4.1.
NEED_BACKPORTS = {
    "transformers": SpecifierSet(">=5.14"),
    "diffusers": SpecifierSet(">=0.37"),
    "trl": SpecifierSet(">=0.29"),
    "comfy-kitchen": SpecifierSet(">=0.2.44"),
}
#: Releases with a bug on torch 2.4.1: what goes wrong, and the next release without it.
BROKEN = {"transformers": (SpecifierSet("==4.52.*"), "cannot build a Llama", "4.53.0")}
#: Releases that the backports cannot help, with the reason.
UNUSABLE = {"torchao": (SpecifierSet(">=0.12"), "it needs dtypes and ops that torch 2.4.1 lacks")}


def tested() -> dict[str, str]:
    """The newest tested releases that this Python can install."""
    return TESTED | TESTED_FOR_PYTHON_3_10 if sys.version_info[:2] == (3, 10) else TESTED


def unusable() -> dict[str, str]:
    """The installed packages that cannot work, each with a sentence that says so."""
    found = {}
    for name, (releases, reason) in UNUSABLE.items():
        package = next(iter(importlib.metadata.distributions(name=name)), None)
        if package is not None and releases.contains(package.version, prereleases=True):
            found[name] = f"{name} {package.version} cannot work here, even with the backports: {reason}."
    return found
