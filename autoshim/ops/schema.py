"""The properties of an operator overload, read from its schema and tags and cached."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from autoshim._torch import dispatch
from autoshim.ops import families


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    keyword_only: bool
    is_out: bool


def _default(argument: Any) -> Any:
    """An argument's default. A schema gives a dtype as its number, as for `randint`, so that is converted."""
    value = argument.default_value
    is_dtype = value is not None and str(argument.real_type) in ("ScalarType", "Optional[ScalarType]")
    return dispatch.overload("aten::empty.memory_format")([0], dtype=value, device="cpu").dtype if is_dtype else value


class Op:
    """One overload, such as `aten::add.out`. There is one instance per name: get it from `find`."""

    def __init__(self, name: str, schema: dispatch.Schema) -> None:
        self.name = name
        self.schema = schema
        self.namespace = name.partition("::")[0]
        self.family = family_of(name)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the op through the dispatcher, with arguments as a kernel receives them."""
        if not self.takes_numbers:
            args = self.box_numbers(args)
        return self.overload(*args, **kwargs)

    @cached_property
    def overload(self) -> dispatch.Overload:
        return dispatch.overload(self.name)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(Parameter(a.name, str(a.type), _default(a), a.kwarg_only, a.is_out) for a in self.schema.arguments)

    @cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters if not p.keyword_only)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Every parameter in order, with its default or None."""
        return {p.name: p.default for p in self.parameters}

    def with_defaults(self, function: dispatch.Kernel, by_position: bool = False) -> dispatch.Kernel:
        """A kernel that calls a function with every argument, since the dispatcher leaves out those at their default.

        Keyword-only arguments are passed by name, or with `by_position` after the others.
        """
        defaults = [self.defaults[name] for name in self.positional]
        keywords = {p.name: p.default for p in self.parameters if p.keyword_only}
        tails = [(*defaults[count:], *keywords.values()) for count in range(len(defaults) + 1)]

        def by_name(*args: Any, **kwargs: Any) -> Any:
            return function(*args, *defaults[len(args) :], **keywords | kwargs)

        def in_order(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                return function(*args, *defaults[len(args) :], *(keywords | kwargs).values())
            return function(*args + tails[len(args)])

        return in_order if by_position else by_name

    @cached_property
    def tensor_inputs(self) -> tuple[str, ...]:
        """The parameters, other than `out=`, that take a tensor or a list of them."""
        return tuple(p.name for p in self.parameters if "Tensor" in p.type and not p.is_out)

    @cached_property
    def outs(self) -> tuple[str, ...]:
        return tuple(a.name for a in self.schema.arguments if a.is_out)

    @cached_property
    def written(self) -> frozenset[str]:
        return dispatch.written_arguments(self.schema)

    @cached_property
    def returned(self) -> tuple[str | None, ...]:
        """For each result, the name of the parameter that it aliases, or None if it is a new value."""
        owners = {_alias_label(a): a.name for a in self.schema.arguments if _alias_label(a)}
        return tuple(owners.get(_alias_label(result)) for result in self.schema.returns)

    @cached_property
    def returns_a_tensor(self) -> bool:
        return [str(result.type) for result in self.schema.returns] == ["Tensor"]

    @cached_property
    def is_in_place(self) -> bool:
        return self.name.partition(".")[0].removeprefix("aten::") != self.family

    @cached_property
    def is_view(self) -> bool:
        return any(r.alias_info is not None and not r.alias_info.is_write for r in self.schema.returns)

    @cached_property
    def is_memory_op(self) -> bool:
        """Whether it allocates, copies, views or queries memory. The routes are built from these ops."""
        return (
            self.family in families.MEMORY_OPS
            or self.is_view
            or self.family.startswith(families.FOREIGN_LAYOUT_PREFIXES)
        )

    @cached_property
    def is_pointwise(self) -> bool:
        return self.family in families.UNTAGGED_POINTWISE or self.has_tag(torch.Tag.pointwise)

    @cached_property
    def is_reduction(self) -> bool:
        return self.family in families.REDUCTIONS and not self.is_pointwise

    @cached_property
    def is_arithmetic(self) -> bool:
        return self.family in families.ARITHMETIC or self.family.startswith(("_foreach", "_fused"))

    @cached_property
    def is_random(self) -> bool:
        return self.has_tag(torch.Tag.nondeterministic_seeded)

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in self._tags

    @cached_property
    def _tags(self) -> frozenset[torch.Tag]:
        return frozenset(tag for variant in self.variants for tag in dispatch.tags(variant.name))

    @cached_property
    def variants(self) -> tuple[Op, ...]:
        """The functional, in-place and `out=` overloads that compute the same thing, this one among them."""
        return tuple([op for op in family(self.family) if op is self or op._input_types == self._input_types])

    @cached_property
    def functional(self) -> Op | None:
        """The variant that returns its results as new tensors, if there is one."""
        if not self.outs and not self.is_in_place:
            return self
        return next((op for op in self.variants if not op.outs and not op.is_in_place), None)

    @cached_property
    def label(self) -> str:
        """The name under which all the variants are reported."""
        return (self.functional or self).name

    @cached_property
    def _input_types(self) -> list[Any]:
        return [a.type for a in self.schema.arguments if not a.is_out]

    @cached_property
    def takes_numbers(self) -> bool:
        """Whether `torch.ops` accepts a Python number where the schema says Tensor."""
        return dispatch.takes_numbers(self.name.partition(".")[0].removeprefix("aten::"))

    @cached_property
    def _tensor_slots(self) -> tuple[int, ...]:
        return tuple(i for i, p in enumerate(self.parameters) if p.type == "Tensor" and not p.keyword_only)

    def box_numbers(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Wrap Python numbers in Tensor arguments as 0-dim tensors, keeping the result of type promotion the same."""
        for slot in self._tensor_slots:
            if type(args[slot]) in _WIDEST:
                args = (*args[:slot], _box(args[slot], [args[i] for i in self._tensor_slots]), *args[slot + 1 :])
        return args


_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def _box(number: complex, operands: list[Any]) -> torch.Tensor:
    boxed = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
    peer = max((x for x in operands if isinstance(x, torch.Tensor)), key=torch.Tensor.dim, default=None)
    if peer is None:
        return boxed
    promoted = torch.result_type(peer, number)
    # Keep the wide dtype unless it would change the result's dtype. A narrow one would overflow in `half % 70000.0`.
    return boxed if torch.result_type(peer, boxed) == promoted else boxed.to(promoted)


def _alias_label(argument: Any) -> str:
    """The `a` of `Tensor(a!)`, if there is one."""
    return min(argument.alias_info.before_set, default="") if argument.alias_info else ""


def family_of(name: str) -> str:
    """`add` for every overload of `aten::add` and `aten::add_`. Other namespaces are kept: `torchvision::nms`."""
    packet = name.partition(".")[0].removeprefix("aten::")
    if packet.endswith("__"):
        return packet.replace("__i", "__", 1) if packet.startswith("__i") else packet
    return packet.removesuffix("_")


@functools.cache
def _families(namespace: str) -> dict[str, list[str]]:
    names, prefix = defaultdict(list), namespace + "::"
    for name in sorted(dispatch.op_names()):
        if name.startswith(prefix):
            names[family_of(name)].append(name)
    return dict(names)


def family_names() -> list[str]:
    """The names of PyTorch's own families."""
    return list(_families("aten"))


def family(name: str) -> tuple[Op, ...]:
    """Every overload of a family; none if this torch lacks it."""
    namespace = name.rpartition("::")[0]
    # A library may register its ops at any time, so only PyTorch's own are cached.
    return _found(_families.__wrapped__(namespace).get(name, ())) if namespace else _own_family(name)


@functools.cache
def _own_family(name: str) -> tuple[Op, ...]:
    return _found(_families("aten").get(name, ()))


def _found(names: Iterable[str]) -> tuple[Op, ...]:
    return tuple(filter(None, map(find, names)))


_ops: dict[str, Op] = {}


def find(name: str) -> Op | None:
    """The overload called `add.Tensor` or `aten::add.Tensor`, or None if this torch lacks it."""
    if name not in _ops:
        qualified = (name if "::" in name else f"aten::{name}").removesuffix(".default")
        schema = dispatch.schema(qualified)
        if schema is None:
            return None
        _ops[name] = _ops.setdefault(qualified, Op(qualified, schema))
    return _ops[name]


def forget(name: str) -> None:
    """Drop the cached overload of a library's op, which a program is defining again."""
    _ops.pop(name, None)


def get(name: str) -> Op:
    """Like `find`, for an op that every supported torch has."""
    op = find(name)
    if op is None:
        raise LookupError(f"this torch has no operator {name}")
    return op
