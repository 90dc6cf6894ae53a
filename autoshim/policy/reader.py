"""Parsing a TOML file into a `Policy`. An error names the file, the entry and the likely fix."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from autoshim import files
from autoshim.backends import descriptors
from autoshim.errors import PolicyError
from autoshim.policy import backend_names, conditions, selectors, values
from autoshim.policy.model import FORMAT, ROUTES, Origin, Patch, Policy, Rule, StandIn

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20
MAX_NESTING = 16

# tomllib takes quadratic time on a long dotted key, so such a file is refused before it is parsed.
_DEEP_KEY = re.compile(rf"""\.(?:[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.){{{MAX_NESTING}}}""")
_TOO_DEEP = f"is nested more deeply than the limit of {MAX_NESTING} levels"
_NO_BREAK_SPACE = "\xa0"  # Rules that are pasted from a web page have these for spaces.

T = TypeVar("T")


def read(path: files.StrPath) -> Policy:
    """Read a user's file."""
    return parse(files.read_text(path, MAX_BYTES, PolicyError), str(path))


def parse(text: str, name: str, shipped: bool = False) -> Policy:
    """Parse a policy's text. A `shipped` policy may name ops that this torch lacks."""
    with _inside(name):
        top = values.table(_toml(text), ("format", "backend", "rule", "stand_in", "patch"))
        if str(top.get("format", FORMAT)) != str(FORMAT):
            raise PolicyError(f"has format = {top['format']!r}, but this autoshim reads format = {FORMAT}")
        backends = tuple(map(backend_names.parse, values.listed(top["backend"]))) if "backend" in top else ()

    def entries(kind: str, build: Callable[[Any, str], T]) -> tuple[T, ...]:
        tables = top.get(kind, [])
        numbered = enumerate(tables if isinstance(tables, list) else [tables], start=1)
        return tuple(build(table, f"{name}, {kind} {number}") for number, table in numbered)

    rules = entries("rule", lambda table, source: rule(table, source, shipped))
    return Policy((name,), backends, rules, entries("stand_in", _stand_in), entries("patch", _patch))


def _toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise PolicyError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise PolicyError(_TOO_DEEP) from None
    except ValueError as error:
        if _NO_BREAK_SPACE in text:
            return _toml(text.replace(_NO_BREAK_SPACE, " "))
        raise PolicyError(f"is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None
    if files.nesting(document) > MAX_NESTING:
        raise PolicyError(_TOO_DEEP)
    return document


def _syntax_hint(text: str, message: str) -> str:
    found = re.search(r"line (\d+)", message)
    lines = text.split("\n")[: int(found[1])] if found else text.rstrip().split("\n")
    rules = sum(line.strip().lower().startswith("[[rule") for line in lines)
    where = f" In rule {rules}, the" if rules else " The"
    if re.search("[\u2018\u2019\u201c\u201d]", lines[-1]):
        advice = 'Use straight quotes (").'
    else:
        advice = "Check that text is in quotes, that brackets close, and that each rule starts with [[rule]]."
    return f"{where} line reads: {lines[-1].strip()[:100]!r}. {advice}"


def rule(table: Any, source: str, shipped: bool = False) -> Rule:
    """Build a rule from its table."""
    with _inside(source):
        entry = values.table(table, ("op", "except", "when", "route", "to", "reason", "remedy", "evidence"))
        _require(entry, op='"lerp"', route='"cpu"')
        built = Rule(
            route=values.choice("route", entry["route"], ROUTES),
            reason=values.text(entry.get("reason", f"A rule says so ({source}).")),
            ops=_selectors(entry, "op", shipped),
            excepted=_selectors(entry, "except", shipped),
            conditions=conditions.parse(entry.get("when", {})),
            to=values.dtype(entry["to"]) if "to" in entry else None,
            remedy=values.text(entry.get("remedy", "")),
            evidence=values.text(entry.get("evidence", "")),
            source=source,
            table=entry,
            origin=Origin.SHIPPED if shipped else Origin.USER,
        )
        if built.to is not None and built.route != "cast":
            raise PolicyError('"to" belongs with route = "cast"')
        if not shipped:
            _check_against_schemas(built)
        return built


def _check_against_schemas(built: Rule) -> None:
    """Refuse a rule that could never take effect."""
    parameters = set()
    for selector in built.ops:
        overloads = selector.overloads()
        if not overloads:  # The selector is a class of ops, or an op of a library that is not imported yet.
            return
        if built.route in ("reshape", "cast", "cpu") and all((op.functional or op).is_view for op in overloads):
            raise PolicyError(f"{selector} returns a view, which a copy cannot replace. Name the op that uses it.")
        parameters |= {name.lower() for op in overloads for name in op.defaults}
    when = values.table(built.table.get("when", {}), conditions.CONDITIONS)
    for name in when.get("arg", ()):
        values.choice("argument", name, sorted(parameters))


def _stand_in(table: Any, source: str) -> StandIn:
    with _inside(source):
        entry = values.table(table, ("dtype", "layout", "store", "when", "reason", "evidence"))
        sparse = "layout" in entry and bool(values.choice("layout", entry["layout"], ("sparse",)))
        _require(entry, store='"host"', **({} if sparse else {"dtype": '"bfloat16"'}))
        on_host = values.text(entry["store"]).lower() in ("host", "cpu")
        dtypes = values.dtypes(entry["dtype"]) if "dtype" in entry else frozenset()
        is_packed = values.text(entry["store"]).lower() == "packed"
        store = None if on_host else torch.float32 if is_packed else values.dtype(entry["store"])
        if is_packed and not dtypes <= {torch.bfloat16, *values.DTYPE_GROUPS["float8"]}:
            raise PolicyError('only bfloat16 and the float8 dtypes can have store = "packed"')
        is_paired = (dtypes, store) == ({torch.complex64}, torch.float32)
        if store and (sparse or not (is_paired or all(dtype.is_floating_point for dtype in (store, *dtypes)))):
            raise PolicyError(
                'only one floating dtype can stand in for another, or float32 for complex64. Others need store = "host"'
            )
        return StandIn(
            dtypes=dtypes,
            sparse=sparse,
            store=store,
            conditions=conditions.parse(entry.get("when", {}), conditions.DEVICE_CONDITIONS),
            reason=values.text(entry.get("reason", f"A stand-in says so ({source}).")),
            source=source,
            is_packed=is_packed,
        )


def _patch(table: Any, source: str) -> Patch:
    with _inside(source):
        entry = values.table(table, ("name", "enabled", "reason", "evidence"))
        _require(entry, name='"module_to"')
        name = values.choice("patch", entry["name"], descriptors.PATCHES)
        return Patch(name, values.flag(entry.get("enabled", True)), values.text(entry.get("reason", "")))


def _selectors(entry: dict[str, Any], key: str, shipped: bool) -> tuple[selectors.Selector, ...]:
    names = values.listed(entry[key]) if key in entry else []
    return tuple(selectors.parse(values.text(name), must_exist=not shipped) for name in names)


def _require(entry: dict[str, Any], **examples: str) -> None:
    for key, example in examples.items():
        if key not in entry:
            raise PolicyError(f"has no {key}. Add a line such as: {key} = {example}")


@contextlib.contextmanager
def _inside(place: str) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{place}: {error}") from None
