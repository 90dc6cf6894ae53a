"""What `autoshim explain` prints: one table, of an op's rules or of the ops that a function or module calls."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import torch
from rich.console import Group, RenderableType
from rich.text import Text

from autoshim import api
from autoshim.backends import discovery
from autoshim.diagnosis.commands import tracing
from autoshim.diagnosis.isolation.trial import Target
from autoshim.diagnosis.isolation.worker import Crashed
from autoshim.dispatch.implementations import Kind
from autoshim.errors import AutoshimError
from autoshim.ops import Op
from autoshim.ops.call import dtype_name
from autoshim.policy import Policy, Rule, selectors, values, writer
from autoshim.reporting import wording
from autoshim.reporting.terminal import plain, route, table
from autoshim.reporting.wording import OFF_DEVICE
from autoshim.routing.resolver import Resolver
from autoshim.session import session

Line = tuple[str, str, str, str]  # When, route, reason, source.

_OWNERS = re.compile(r"^((torch|nn|functional|f|tensor|optim|modules?|x|self)\.)+", re.IGNORECASE)
_CONVERSIONS = ("to", "cuda", "cpu", "type", "type_as")
#: The functions and features that a patch handles rather than a rule, each with the name of its patch.
_PATCHES = {
    "load": "loading",
    "save": "saving",
    "jit.load": "torchscript",
    "jit.save": "torchscript",
    "autocast": "autocast",
    "amp.autocast": "autocast",
    "cuda.amp.autocast": "autocast",
    "channels_last": "channels_last",
    "inference_mode": "directml.inference",
}
_NATIVE = "The backend has a kernel for it."


def of(name: str, device: str | None, paths: Sequence[str], builtin: bool) -> RenderableType:
    backend = discovery.load(device)
    with api.enable(paths, builtin=builtin, devices=[backend.device_type], report=False):
        resolver = session.installations[backend.key].router.resolver
    title = f"{name} on {backend} {backend.version}"
    short = _OWNERS.sub("", name.strip().strip("'\"`").partition("(")[0])
    if isinstance(dtype := vars(torch).get(short), torch.dtype):
        return _dtype(title, dtype, resolver)
    if short in _CONVERSIONS:
        return _conversions(title, resolver)
    if short in _PATCHES:
        return _patch(title, _PATCHES[short], resolver.policy)

    is_qualified = "::" in name or "aten." in name
    selector = selectors.parse(name if is_qualified else short, must_exist=False)
    kernels = resolver.table("aten")
    overloads = kernels.entrances(selector.overloads())
    beneath = [op for op in overloads if not kernels.is_above_autograd(op.functional or op)]
    is_class = short[:1].isupper() and not is_qualified
    if not is_class and any(op in kernels.own or op in kernels.absent for op in beneath):
        return _rules(title, overloads, resolver)

    # Trace a composite op by running it, since the ops that it calls depend on the device and on the arguments.
    target = Target(device, policy=tuple(paths), builtin=builtin)
    function = (selector.family or "") if is_qualified else re.sub(r"(?<!_)_$", "", short)
    with target.worker(seconds=300) as worker:
        try:
            trace = worker.call(tracing.trace, target, function)
        except Crashed as crash:
            raise AutoshimError(f"one of PyTorch's samples of {name} killed the process ({crash})") from None
        if trace is not None and (trace.samples or trace.errors):
            return _calls(title, trace)
        if overloads:
            return _rules(title, overloads, resolver)
        similar = " or ".join(map(repr, worker.call(tracing.similar_names, short)))
    raise AutoshimError(
        f"{name!r} is not one of PyTorch's ops, nor a function or module that it has samples of. "
        + (f"Did you mean {similar}? " if similar else "")
        + "`autoshim run --full-report` lists what a whole program calls."
    )


def _rules(title: str, overloads: Iterable[Op], resolver: Resolver) -> RenderableType:
    # Overloads with the same routes share one row.
    groups: dict[tuple[Line, ...], dict[str, None]] = {}
    for op in overloads:
        groups.setdefault(tuple(_lines(op, resolver)), {})[op.label.removeprefix("aten::")] = None
    grid = table("Op", "When", "Route", "Reason")
    for lines, labels in groups.items():
        for position, line in enumerate(lines):
            grid.add_row(plain("" if position else "\n".join(labels), "bold"), *_cells(line))
    notes = [plain("Some dtypes have stand-ins, which come first: see `autoshim explain to`.", "dim")]
    heading = plain(f"{title}. The first line that matches a call decides.", "bold")
    declined = plain(
        "A route that declines a call hands it on, last to the CPU. The report then says why. "
        "Most calls on empty tensors are answered without a kernel.",
        "dim",
    )
    return Group(heading, grid, declined, *notes if resolver.policy.stand_ins else ())


def _conversions(title: str, resolver: Resolver) -> RenderableType:
    grid = table("When", "Route", "Reason")
    for line in (*_stand_in_lines(resolver), ("otherwise", "native", "The device holds it as it is.", "")):
        grid.add_row(*_cells(line))
    return Group(plain(f"{title}. A tensor's dtype and layout decide where it is kept.", "bold"), grid)


def _dtype(title: str, dtype: torch.dtype, resolver: Resolver) -> RenderableType:
    if stand_in := next(_stand_in_lines(resolver, {dtype}), None):
        grid = table("When", "Route", "Reason")
        grid.add_row(*_cells(stand_in))
        return Group(plain(f"{title}. The device cannot hold it, so it gets a stand-in.", "bold"), grid)
    grid = table("Op", "When", "Route", "Reason")
    for rule in resolver.policy.rules:
        when = {key.lower(): value for key, value in rule.table.get("when", {}).items()}
        if "dtype" in when and dtype in values.dtypes(when["dtype"]):
            line = writer.inline(when)[2:-2], rule.route, _reason(rule), f"({rule.source})"
            grid.add_row(plain(", ".join(values.listed(rule.table["op"])), "bold"), *_cells(line))
    if not grid.row_count:
        return plain(f"{title}. The device holds it, and no rule names it.", "bold")
    return Group(plain(f"{title}. The device holds it. The first rule that matches a call decides.", "bold"), grid)


def _patch(title: str, name: str, policy: Policy) -> RenderableType:
    patch = next((each for each in policy.patches if each.name == name), None)
    grid = table("When", "Route", "Reason")
    if patch is not None and patch.enabled:
        grid.add_row(*_cells(("always", "patch", patch.reason, f"({name})")))
    else:
        grid.add_row(*_cells(("always", "native", f"No policy switches the patch {name} on.", "")))
    return Group(plain(f"{title}. It is not an op, so no rule applies.", "bold"), grid)


def _cells(line: Line) -> list[Text]:
    when, route_name, reason, source = line
    return [plain(when), route(route_name), Text(" ").join([plain(reason), plain(source, "dim")])]


def _calls(title: str, trace: tracing.Trace) -> RenderableType:
    groups: dict[tuple[str, str], set[str]] = {}
    for row in sorted(trace.report.to_dict()["rows"], key=lambda row: (row["route"] not in OFF_DEVICE, row["op"])):
        groups.setdefault((row["route"], f"{wording.why(row)} {row['remedy']}".strip()), set()).add(row["op"])
    if trace.native:
        groups["native", _NATIVE] = set(trace.native)
    evidence = f"in {wording.counted(trace.samples, trace.dtype + ' sample')}"
    verdict = f"{'uses the CPU' if trace.report.cpu_calls else 'stays on the device'}, {evidence}."
    if trace.errors:
        verdict = f"raises in {len(trace.errors)} of {len(trace.errors) + trace.samples} samples: {trace.errors[0]}"
    heading = plain(f"{title} {verdict}", "bold")
    if not groups:
        return heading
    grid = table("Ops that it calls", "Route", "Reason")
    for (route_name, reason), labels in groups.items():
        names = ", ".join(label.removeprefix("aten::") for label in sorted(labels))
        grid.add_row(plain(names, "bold"), route(route_name), plain(reason))
    hint = plain(
        "An op's route depends on its dtypes, shapes and arguments. Explain the op for all of its rules.", "dim"
    )
    return Group(heading, grid, hint)


def _stand_in_lines(resolver: Resolver, only: set[torch.dtype] | None = None) -> Iterator[Line]:
    backend, taken = resolver.backend, set[torch.dtype]()  # The first entry for a dtype decides.
    for each in resolver.policy.stand_ins:
        if not each.applies(backend, backend.device()):
            continue
        if each.sparse:
            when = "" if only else "a sparse layout"
        else:
            dtypes = (each.dtypes & only if only else each.dtypes) - taken
            taken |= dtypes
            when = ", ".join(sorted({re.sub(r"_.*", "", dtype_name(dtype)) for dtype in dtypes}))
        if when:
            kept = f"Kept in {dtype_name(each.store)} on the device." if each.store else "Kept and computed on the CPU."
            kept = "Kept in its own bytes on the device, and computed in float32." if each.is_packed else kept
            yield when, "cast" if each.store else "host", f"{each.reason} {kept}", f"({each.source})"


def _lines(op: Op, resolver: Resolver) -> Iterator[Line]:
    """Yield a table row for each rule of the op that some call can reach.

    If all of the op's formulas have conditions, add an "otherwise" row for the calls that meet none of them.
    """
    otherwise, shown = "always", set()
    for rule, group in itertools.groupby(resolver.candidates(op), lambda each: each.rule):
        first, *rest = group
        when = "most calls" if first.route == "kernel" else _when(rule) or otherwise
        if when in shown:  # An earlier rule with the same conditions takes all of this one's calls.
            continue
        source = f"({text})" if (text := ", ".join(filter(None, [rule.source, rule.evidence]))) else ""
        formulas = [each for each in first.implementations if first.route == "rewrite" and each.op == op.label]
        formulas = [each for each in formulas if each.kind != Kind.COMPLEX_FORMULA]
        if first.route == "rewrite" and not formulas and "empty = true" not in when:
            first, *rest = rest
        if files := {each.source for each in formulas} - {rule.source}:
            source = f"{source} By {', '.join(sorted(files))}."
        if formulas and all(each.when for each in formulas) and when == otherwise:
            yield "; or ".join(each.condition for each in formulas), first.route, _reason(rule), source
            yield "otherwise", rest[0].route, "No formula is for these calls.", ""
        else:
            yield when, first.route, _reason(rule), source
        if when == otherwise:
            return
        shown.add(when)
        otherwise = "otherwise"


def _when(rule: Rule) -> str:
    when = rule.table.get("when") or ""
    return when if isinstance(when, str) else writer.inline(when)[2:-2]


def _reason(rule: Rule) -> str:
    return " ".join(filter(None, [rule.reason, rule.remedy]))
