"""Which kernels a backend has and which it lacks, as the dispatcher has them before any hook goes in."""

from __future__ import annotations

from collections.abc import Iterable

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.ops import Op, families


class KernelTable:
    """A snapshot for one dispatch key and one namespace of ops."""

    def __init__(self, key: str, namespace: str = "aten") -> None:
        self.key = key
        self.namespace = namespace
        own = dispatch.names_with_kernel(key)
        self._above_autograd = dispatch.names_with_kernel(f"Autograd{key}")
        self._selecting = dispatch.names_with_kernel(dispatch.BACKEND_SELECT)
        self._composite = {
            name: composite
            for composite in (dispatch.IMPLICIT, dispatch.EXPLICIT, dispatch.STRUCTURED)
            for name in dispatch.names_with_kernel(composite) - families.MUST_BE_OVERRIDDEN
        }
        needed = dispatch.names_with_kernel("CPU") | families.MUST_BE_OVERRIDDEN | families.DEVICE_ONLY

        #: The overloads that the backend implements.
        self.own = self._ops(own)
        #: The overloads for which the backend has no kernel. They reach its own fallback, if it has one.
        self.absent = self._ops(needed - own - self._above_autograd - self._composite.keys())

    def _ops(self, names: Iterable[str]) -> frozenset[Op]:
        found = (ops.find(name) for name in names if name.startswith(self.namespace + "::"))
        return frozenset(op for op in found if op is not None)

    def composite(self, op: Op) -> str | None:
        """The key of the kernel that builds this op from others, if PyTorch has one."""
        return self._composite.get(op.name)

    def is_above_autograd(self, op: Op) -> bool:
        """Whether the op's gradient comes from the ops that it calls, so that a hook beneath autograd would lose it."""
        implicit = self.composite(op) == dispatch.IMPLICIT and op not in self.own
        return implicit or op.name in self._above_autograd

    def selects_backend(self, op: Op) -> bool:
        """Whether PyTorch needs the op's BackendSelect slot itself, as it does for factories."""
        return op.name in self._selecting

    def absent_with_variants(self) -> set[Op]:
        """The absent overloads, plus their variants that would only allocate a result and call them."""
        found = set(self.absent)
        for op in self.absent:
            if self.own.isdisjoint(op.variants):
                found.update(variant for variant in op.variants if not self.is_above_autograd(variant))
        return found

    def entrances(self, overloads: Iterable[Op]) -> list[Op]:
        """Select the overloads to hook so that every call of any of `overloads` is seen exactly once."""
        overloads = list(overloads)
        beneath = [op for op in overloads if not self.is_above_autograd(op.functional or op)]
        kernels = [op for op in beneath if op in self.own or op in self.absent]
        return kernels or [op for op in beneath or overloads if self.composite(op) or op in self.own]
