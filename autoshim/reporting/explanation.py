"""What `autoshim explain` prints: an op's rules in order, and what becomes of a call that none matches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from autoshim import backends, rewrites
from autoshim.errors import AutoshimError
from autoshim.ops import Op
from autoshim.policy import Policy, Rule, load, selectors, writer
from autoshim.reporting.terminal import plain, route, table
from autoshim.rulebook import Rulebook

Line = tuple[str, str, str, str]  # When, route, reason, source.


def of(name: str, device: str | None, paths: Iterable[str], builtin: bool) -> RenderableType:
    policies = load(paths, builtin)
    overloads = selectors.parse(name).overloads()
    if not overloads:
        raise AutoshimError(f"{name!r} is not one of PyTorch's ops. Name one, such as lerp.")
    backend = backends.load(device)
    rulebook = Rulebook(backend, Policy.merge(policies, backend))
    # Overloads that are served alike are shown together.
    groups: dict[tuple[Line, ...], dict[str, None]] = {}
    for op in rulebook.table("aten").entrances(overloads):
        groups.setdefault(tuple(_lines(op, rulebook)), {})[op.label] = None
    parts: list[RenderableType] = []
    for lines, labels in groups.items():
        grid = table("When", "Route", "Reason")
        for when, route_name, reason, source in lines:
            grid.add_row(plain(when), route(route_name), Text(" ").join([plain(reason), plain(source, "dim")]))
        parts += [Text.assemble(plain(", ".join(labels), "bold"), plain(f" on {backend} {backend.version}")), grid, ""]
    return Group(*parts[:-1])


def _lines(op: Op, rulebook: Rulebook) -> Iterator[Line]:
    otherwise, shown = "always", set()
    for rule in rulebook.rules(op):
        source = ", ".join(filter(None, [rule.source, rule.evidence]))
        when = writer.inline(rule.table["when"])[2:-2] if rule.conditions else otherwise
        if when not in shown:  # An earlier rule with the same conditions takes all of this one's calls.
            yield when, _route_taken(op, rule), f"{rule.reason} {rule.remedy}".strip(), f"({source})"
        shown.add(when)
        if not rule.conditions:
            return
        otherwise = "otherwise"
    if op in rulebook.table(op).own:
        yield otherwise, "native", "The backend has a kernel for it.", ""
    else:
        yield otherwise, "native", "PyTorch builds it from other ops, which have rules of their own.", ""


def _route_taken(op: Op, rule: Rule) -> str:
    lacks_formula = not any(map(rewrites.find, op.forms))
    return "cpu" if rule.route == "rewrite" and not rule.conditions and lacks_formula else rule.route
