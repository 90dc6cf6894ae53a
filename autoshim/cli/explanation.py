"""What `autoshim explain` prints: an op's rules in order, and what becomes of a call that none matches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from autoshim import backends, rewrites
from autoshim.backend import Backend
from autoshim.errors import AutoshimError
from autoshim.ops import Op
from autoshim.policy import Policy, Rule, load, selectors, writer
from autoshim.reporting.terminal import plain, route, table
from autoshim.routing.rule_index import RuleIndex

Line = tuple[str, str, str, str]  # When, route, reason, source.


def of(name: str, device: str | None, paths: Iterable[str], builtin: bool) -> RenderableType:
    policies = load(paths, builtin)
    overloads = selectors.parse(name).overloads()
    if not overloads:
        raise AutoshimError(f"{name!r} is not one of PyTorch's ops. Name one, such as lerp.")
    backend = backends.load(device)
    rule_index = RuleIndex(backend, Policy.merge(policies, backend))
    # Overloads that are served alike are shown together.
    groups: dict[tuple[Line, ...], dict[str, None]] = {}
    for op in rule_index.table("aten").entrances(overloads):
        groups.setdefault(tuple(_lines(op, rule_index)), {})[op.label] = None
    parts: list[RenderableType] = []
    for lines, labels in groups.items():
        grid = table("When", "Route", "Reason")
        for when, route_name, reason, source in lines:
            grid.add_row(plain(when), route(route_name), Text(" ").join([plain(reason), plain(source, "dim")]))
        parts += [Text.assemble(plain(", ".join(labels), "bold"), plain(f" on {backend} {backend.version}")), grid, ""]
    return Group(*parts[:-1])


def _lines(op: Op, rule_index: RuleIndex) -> Iterator[Line]:
    otherwise, shown = "always", set()
    for rule in rule_index.rules(op):
        source = ", ".join(filter(None, [rule.source, rule.evidence]))
        when = writer.inline(rule.table["when"])[2:-2] if rule.conditions else otherwise
        if when not in shown:  # An earlier rule with the same conditions takes all of this one's calls.
            yield (
                when,
                _route_taken(rule_index.backend, op, rule),
                f"{rule.reason} {rule.remedy}".strip(),
                f"({source})",
            )
        shown.add(when)
        if not rule.conditions:
            return
        otherwise = "otherwise"
    if op in rule_index.table(op).own:
        yield otherwise, "native", "The backend has a kernel for it.", ""
    else:
        yield otherwise, "native", "PyTorch builds it from other ops, which have rules of their own.", ""


def _route_taken(backend: Backend, op: Op, rule: Rule) -> str:
    lacks_formula = not any(rewrites.formulas(form, backend) for form in op.forms)
    return "cpu" if rule.route == "rewrite" and not rule.conditions and lacks_formula else rule.route
