"""The `op` of a rule: a class of ops, a family, or one overload with its in-place and `out=` forms."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from autoshim import ops
from autoshim.ops import Op
from autoshim.policy.values import unknown

CLASSES: dict[str, Callable[[Op], bool]] = {
    "*": lambda op: True,
    "pointwise": lambda op: op.is_pointwise,
    "reduction": lambda op: op.is_reduction,
}

_QUALIFIED = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?")
_PYTHON_PREFIX = re.compile(r"^(torch\.ops\.|torch\.|f\.|nn\.|functional\.|tensor\.)+")


@dataclass(frozen=True)
class Selector:
    family: str | None = None
    overload: str | None = None  #: In lower case.
    op_class: str | None = None

    def __str__(self) -> str:
        return self.op_class or ".".join(filter(None, (self.family, self.overload)))

    @property
    def namespace(self) -> str:
        return (self.family or "").rpartition("::")[0] or "aten"

    def selects(self, op: Op) -> bool:
        if self.op_class is not None:
            return not op.is_memory_op and CLASSES[self.op_class](op)
        if op.family != self.family:
            return False
        return self.overload is None or any(_overload_name(variant) == self.overload for variant in op.variants)

    def overloads(self) -> list[Op]:
        """The overloads that the name selects. Empty for a class of ops, such as `pointwise`."""
        return [op for op in ops.family(self.family) if self.selects(op)] if self.family else []


def _overload_name(op: Op) -> str:
    return op.name.partition(".")[2].lower() or "default"


def parse(text: str, must_exist: bool = True) -> Selector:
    """Read an op's name as people write it: `lerp_`, `torch.lerp`, `aten.lerp.Scalar`, or a backend's whole warning."""
    lowered = text.strip().strip("'\"`").lower()
    if lowered in CLASSES:
        return Selector(op_class=lowered)
    qualified = _QUALIFIED.search(lowered)
    if qualified:
        namespace, packet, overload = qualified.groups()
    else:
        namespace = "aten"
        packet, _, overload = _python_name(lowered).partition(".")
    selector = Selector(ops.family_of(f"{namespace}::{packet}"), overload or None)
    # Another library's ops exist only once it is imported, so a name of theirs cannot be checked yet.
    if must_exist and namespace == "aten" and not selector.overloads():
        siblings = [op.name for op in ops.family(selector.family or "")]
        raise unknown("op", text, siblings or [*ops.family_names(), *CLASSES])
    return selector


def _python_name(lowered: str) -> str:
    name = _PYTHON_PREFIX.sub("", lowered).removeprefix("aten.").removesuffix("()")
    return re.sub(r"^(linalg|fft|special)\.", r"\1_", name)
