"""Make PyTorch programs work on incomplete device backends, and see what it costs.

>>> import autoshim
>>> autoshim.enable()
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from autoshim.errors import AutoshimError, BudgetError, PolicyError, StrictError

if TYPE_CHECKING:
    from autoshim.api import disable, enable, profile, report, wrap
    from autoshim.reporting.report import Report
    from autoshim.tensor import ShimTensor

__version__ = "0.2.0"

__all__ = [
    "AutoshimError",
    "BudgetError",
    "PolicyError",
    "Report",
    "ShimTensor",
    "StrictError",
    "disable",
    "enable",
    "profile",
    "report",
    "wrap",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
# Default to WARNING. Otherwise a program that logs at INFO would get a line for each workaround.
logging.getLogger(__name__).setLevel(logging.getLogger(__name__).level or logging.WARNING)


def __getattr__(name: str) -> Any:
    # Import the public names lazily. The command line imports this package before it starts a script, and must not
    # import torch for that.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"Report": "reporting.report", "ShimTensor": "tensor"}.get(name, "api")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return __all__
