"""Ops that return indices, where a device may choose any of several equal elements."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from autoshim import ops

_ALONG_AN_AXIS = {"argmax", "argmin", "max", "min", "median", "nanmedian", "mode", "kthvalue", "cummax", "cummin"}
_ORDERING = {"sort", "argsort", "topk"}
_POOL = re.compile(r"(?:adaptive_|fractional_)?max_pool(\d)d(?:_with_indices)?")


@dataclass(frozen=True)
class Ties:
    """The tensor and axis that an op's indices refer to. Two answers are equivalent if they select equal elements."""

    source: torch.Tensor
    dim: int
    distinct: bool = False  # Whether each element may be chosen only once.
    ordered: bool = True

    def arrange(self, values: torch.Tensor) -> torch.Tensor:
        """`values` in a canonical order, if the op promises none."""
        return values if self.ordered else values.sort(self.dim).values

    def pick(self, indices: torch.Tensor) -> torch.Tensor | None:
        """The elements that `indices` point at, or None if they are no valid choice."""
        shape = list(self.source.shape)
        shape[self.dim] = -1
        try:
            indices = indices.reshape(shape)
            picked = self.source.gather(self.dim, indices)
        except (RuntimeError, IndexError):
            return None
        if self.distinct and (indices.sort(self.dim).values.diff(dim=self.dim) == 0).any():
            return None
        return self.arrange(picked)


def ties_of(op: Any, args: tuple, kwargs: dict[str, Any]) -> Ties | None:
    """What this call's indices point into, if it may choose among ties. The arguments are on the CPU."""
    name = op.overloadpacket.__name__
    if pool := _POOL.fullmatch(name):
        return Ties(args[0].detach().flatten(-int(pool[1])), -1)
    if name not in _ALONG_AN_AXIS | _ORDERING:
        return None
    named = bind(op, args, kwargs)
    if "dim" not in named or named.get("stable"):
        return None
    source = torch.atleast_1d(args[0].detach())
    if named["dim"] is None:
        return Ties(source.flatten(), 0)
    return Ties(source, named["dim"], distinct=name in _ORDERING, ordered=named.get("sorted", True))


def bind(op: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A `torch.ops` overload's arguments by name, with the defaults filled in."""
    known = ops.get(op.name())
    return known.defaults | dict(zip(known.positional, args, strict=False)) | kwargs
