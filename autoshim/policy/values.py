"""Checking the values in a policy, forgiving of letter case and strict about meaning."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import Any

import torch

from autoshim.errors import PolicyError

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
DTYPE_GROUPS = {
    "floating": {dtype for dtype in DTYPES.values() if dtype.is_floating_point},
    "float8": {dtype for name, dtype in DTYPES.items() if name.startswith("float8")},
    "complex": {dtype for dtype in DTYPES.values() if dtype.is_complex},
    "integer": {dtype for name, dtype in DTYPES.items() if name.startswith(("int", "uint"))},
}


def unknown(kind: str, given: str, known: Collection[str]) -> PolicyError:
    """The error for a name that does not exist, with the likeliest one that does."""
    word = given.lower()
    close = difflib.get_close_matches(word, known, n=3) or [name for name in known if word in name][:3]
    if close:
        hint = f"Did you mean {' or '.join(map(repr, close))}?"
    else:
        hint = f"Choose from: {', '.join(known)}." if len(known) < 30 else "Use the name from the backend's message."
    return PolicyError(f"unknown {kind} {given!r}. {hint}")


def choice(kind: str, value: Any, known: Collection[str]) -> str:
    name = text(value).strip().lower().replace("-", "_")
    if name not in known:
        raise unknown(kind, value, known)
    return name


def table(value: Any, known: Collection[str], kind: str = "key") -> dict[str, Any]:
    """Return a table with its keys normalized. Raises for an unknown or repeated key."""
    if not isinstance(value, dict):
        raise PolicyError(f"expected a table such as {{ key = value }}, not {value!r}")
    cleaned = {choice(kind, key, known): item for key, item in value.items()}
    if len(cleaned) < len(value):
        raise PolicyError(f"a {kind} is given twice among {', '.join(value)}")
    return cleaned


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise PolicyError(f"expected text in quotes, not {value!r}")
    return value


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"expected true or false, not {value!r}")
    return value


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise PolicyError(f"expected a number, not {value!r}")
    return value


def rank(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise PolicyError(f"expected a rank, a whole number from 0, not {value!r}")
    return value


def listed(value: Any) -> list[Any]:
    """One value or several, as a list."""
    if value == []:
        raise PolicyError("the list is empty, so it would match nothing")
    return value if isinstance(value, list) else [value]


def dtype(value: Any) -> torch.dtype:
    return DTYPES[choice("dtype", text(value).lower().removeprefix("torch."), DTYPES)]


def dtypes(value: Any) -> frozenset[torch.dtype]:
    groups = (DTYPE_GROUPS.get(text(name).lower()) or {dtype(name)} for name in listed(value))
    return frozenset().union(*groups)
