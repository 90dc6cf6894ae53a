"""A policy as data."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from autoshim._torch import subclass
from autoshim.backends.base import Backend
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.policy.conditions import Condition, DeviceTest
from autoshim.policy.selectors import Selector

FORMAT = 1

#: From `rewrite` to `cpu`, a route that cannot serve a call hands it to the next.
ROUTES = ("native", "rewrite", "reshape", "cast", "cpu", "error")


class Origin(enum.Enum):
    """Who made a rule."""

    USER = enum.auto()
    SHIPPED = enum.auto()  #: One of the policies that come with autoshim.
    BUILT_IN = enum.auto()  #: autoshim's code, as for a missing kernel or a correction.


@dataclass(frozen=True, eq=False)
class Rule:
    route: str
    reason: str
    ops: tuple[Selector, ...] = ()
    excepted: tuple[Selector, ...] = ()
    conditions: tuple[Condition, ...] = ()
    to: torch.dtype | None = None  #: The dtype for `cast`, where the rule chooses it.
    remedy: str = ""
    evidence: str = ""
    source: str = ""  #: The file and entry, such as `directml.toml, rule 3`.
    table: dict[str, Any] = field(default_factory=dict)  #: The entry as parsed from TOML.
    origin: Origin = Origin.BUILT_IN

    def selects(self, op: Op) -> bool:
        if op.family not in self._families and None not in self._families:
            return False
        return any(s.selects(op) for s in self.ops) and not any(s.selects(op) for s in self.excepted)

    @cached_property
    def _families(self) -> frozenset[str | None]:
        """The families that the rule names, with None for a class of ops. It lets `selects` reject most ops quickly."""
        return frozenset(selector.family for selector in self.ops)

    def matches(self, call: Call) -> bool:
        """Whether the conditions hold for a call of a selected op."""
        return all(condition(call) for condition in self.conditions)

    @cached_property
    def constants(self) -> frozenset[float]:
        """The numbers that its conditions name."""
        return frozenset(leaf for leaf in subclass.leaves(self.table.get("when")) if isinstance(leaf, int | float))


@dataclass(frozen=True, eq=False)
class StandIn:
    """Tensors that a device cannot hold, and where they live instead."""

    dtypes: frozenset[torch.dtype]
    sparse: bool
    store: torch.dtype | None  #: The dtype that holds their values on the device, or None for the host.
    conditions: tuple[DeviceTest, ...]
    reason: str
    source: str
    #: Whether loaded or allocated tensors are stored in their own dtype's bits, and converted to `store` at each use.
    is_packed: bool = False

    @property
    def is_paired(self) -> bool:
        """Whether this stand-in stores each complex number on the device as two real numbers."""
        return self.store is not None and torch.complex64 in self.dtypes

    def applies(self, backend: Backend, device: torch.device) -> bool:
        return all(holds(backend, device) for holds in self.conditions)


@dataclass(frozen=True)
class Patch:
    name: str
    enabled: bool
    reason: str


@dataclass(frozen=True)
class Policy:
    """One file's entries, or several files' in order of precedence."""

    files: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()  #: The backends that it applies to. Empty means all.
    rules: tuple[Rule, ...] = ()
    stand_ins: tuple[StandIn, ...] = ()
    patches: tuple[Patch, ...] = ()

    @classmethod
    def merge(cls, policies: Iterable[Policy], backend: Backend) -> Policy:
        """Everything that the policies say about one backend."""
        names = {backend.name.lower(), backend.device_type, backend.name.lower().removeprefix("torch_")}
        chosen = [policy for policy in policies if not policy.backends or names.intersection(policy.backends)]
        parts = ("files", "backends", "rules", "stand_ins", "patches")
        return cls(**{part: tuple(item for policy in chosen for item in getattr(policy, part)) for part in parts})

    def enabled_patches(self) -> list[str]:
        """The patches to install. If several entries name one patch, the first wins."""
        first: dict[str, Patch] = {}
        for patch in self.patches:
            first.setdefault(patch.name, patch)
        return [name for name, patch in first.items() if patch.enabled]
