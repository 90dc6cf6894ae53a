"""The options and the checks of numbers that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any


def add_policies(parser: Any) -> None:
    """Add `--policy` and `--no-builtin` to a parser, or to a group of its options."""
    add = parser.add_argument
    add("--policy", action="append", default=[], metavar="FILE", help="a policy that comes before the shipped ones")
    add("--no-builtin", action="store_true", help="leave out the shipped policies")


def number(kind: type[float], above: int = 0, at_most: float = math.inf) -> Callable[[str], float]:
    """An argparse type for an `int` or a `float` within a range."""
    wanted = f"a whole number from {above + 1}" if kind is int else f"a number above {above}"
    if at_most < math.inf:
        wanted += f" and at most {at_most}"

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if above < (value := kind(text)) <= at_most:
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse
