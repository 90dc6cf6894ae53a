"""The signatures that `torch.library.custom_op` takes in later releases.

torch 2.4 accepts only `typing`'s generic aliases, no string annotations, and only numbers as defaults. So each
signature is converted to that form for schema inference, and its defaults are added to the schema afterwards.
"""

from __future__ import annotations

import collections.abc
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import torch

from autoshim._torch import backports as private
from autoshim.backports.backporter import Backporter

_SPELLINGS: dict[Any, Any] = {
    list: vars(typing)["List"],
    tuple: vars(typing)["Tuple"],
    collections.abc.Sequence: typing.Sequence,
    types.UnionType: typing.Union,
    typing.Union: typing.Union,
}
#: Names that a string annotation can always use, even if its module imports them only under `TYPE_CHECKING`.
_ALWAYS_IN_SCOPE = {**vars(typing), "torch": torch, "Tensor": torch.Tensor}


def install(patcher: Backporter) -> None:
    def infer_for_custom_op(function: Callable[..., Any], mutates_args: Any = ()) -> str:
        return infer_schema(function, mutates_args=mutates_args)

    def without_tags(original: Any, *args: Any, tags: Any = None, **kwargs: Any) -> Any:
        return original(*args, **kwargs)  # `tags` is dropped, since only `torch.compile` reads it.

    patcher.after_import(private.SCHEMA_MODULE, lambda home: patcher.replace(home, "infer_schema", infer_for_custom_op))
    patcher.replace(torch.library, "infer_schema", infer_schema)
    patcher.extend(torch.library, "custom_op", without_tags)


def infer_schema(
    function: Callable[..., Any], /, *, mutates_args: str | Iterable[str], op_name: str | None = None
) -> str:
    """The schema of a function with type annotations. `mutates_args="unknown"` stands for all of its tensors."""
    signature = inspect.signature(function)
    scope = _ALWAYS_IN_SCOPE | getattr(inspect.unwrap(function), "__globals__", {})
    parameters = [
        parameter.replace(annotation=_respelled(parameter.annotation, scope), default=parameter.empty)
        for parameter in signature.parameters.values()
    ]
    if isinstance(mutates_args, str):
        if mutates_args != "unknown":
            raise ValueError(f'mutates_args must be a sequence of names or "unknown", not {mutates_args!r}')
        mutates_args = [parameter.name for parameter in parameters if _has_tensors(parameter.annotation)]

    def prototype() -> None: ...

    returns = _respelled(signature.return_annotation, scope)
    vars(prototype)["__signature__"] = inspect.Signature(parameters, return_annotation=returns)
    arguments, _, results = private.schema_inferrer()(prototype, tuple(mutates_args)).partition(" -> ")
    entries = [
        entry + _default(signature.parameters.get(entry.rpartition(" ")[2])) for entry in arguments[1:-1].split(", ")
    ]
    return f"{op_name or ''}({', '.join(entries)}) -> {results}"


def _respelled(annotation: Any, scope: dict[str, Any]) -> Any:
    """`List[int]` for `list[int]` or `"list[int]"`, `Optional[int]` for `int | None`, and so on."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            return _respelled(eval(annotation, scope), scope)
        except NameError as error:
            raise ValueError(f"custom_op cannot resolve the annotation {annotation!r}: {error}") from None
    spelling, arguments = _SPELLINGS.get(typing.get_origin(annotation)), typing.get_args(annotation)
    return spelling[tuple(_respelled(each, scope) for each in arguments)] if spelling and arguments else annotation


def _has_tensors(annotation: Any) -> bool:
    return annotation is torch.Tensor or any(map(_has_tensors, typing.get_args(annotation)))


def _default(parameter: inspect.Parameter | None) -> str:
    """The `=value` suffix of a parameter in a schema, or "" if it has no default."""
    if parameter is None or parameter.default is parameter.empty:
        return ""
    value = parameter.default
    if value is None or isinstance(value, int | float):
        return f"={value}"
    if isinstance(value, torch.dtype):
        return f"={private.dtype_code(value)}"
    if isinstance(value, str | torch.device):
        return f"={json.dumps(str(value))}"
    raise ValueError(f"custom_op cannot take a {type(value).__name__} as the default of {parameter.name}")
