"""What current libraries expect of torch 2.6, for the torch 2.4.1 that torch-directml needs.

Each subject is a module with a function `install(patcher)`. This package imports torch lazily, since the command line
uses it before any process has imported torch.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

from packaging.version import Version

from autoshim.errors import AutoshimError

if TYPE_CHECKING:
    from contextlib import ExitStack

#: The torch version that libraries see. It is the lowest that they accept, since with a higher one they would use more
#: features that torch 2.4 lacks.
REPORTED_VERSION = "2.6.0"

#: The modules to install, in order. `version` is last: it switches off libraries' own version checks, so the features
#: that they check for must be in place.
_SUBJECTS = (
    "loading",
    "attention",
    "normalization",
    "modules",
    "gradients",
    "optimizers",
    "custom_ops",
    "op_registration",
    "data",
    "accelerator",
    "distributed",
    "compiler",
    "unsupported",
    "version",
)


def apply_to(torch_version: str) -> bool:
    """Whether the backports are written for this version of torch."""
    return Version(torch_version).release[:2] == (2, 4)


def require_in_time() -> None:
    """Raise if transformers has already rejected this torch. It checks the version only once, as it is imported."""
    utilities = sys.modules.get("transformers.utils")
    if utilities is not None and not utilities.is_torch_available():
        raise AutoshimError(
            "transformers has already found torch too old. Call enable(backports=True) before transformers is "
            "imported, or use `autoshim run --backports`."
        )


def install(undo: ExitStack) -> None:
    """Install the backports until `undo` closes. Does nothing on torch 2.6 or later."""
    import torch

    from autoshim.backports.backporter import Backporter

    if Version(torch.__version__).release >= Version(REPORTED_VERSION).release:
        return
    if not apply_to(torch.__version__):
        raise AutoshimError(
            f"the backports are for torch 2.4, and this is {torch.__version__}. Use 2.4.1, or 2.6 or later."
        )
    patcher = Backporter()
    undo.enter_context(patcher.undo)
    for subject in _SUBJECTS:
        importlib.import_module(f"{__name__}.{subject}").install(patcher)
