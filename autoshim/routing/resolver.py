"""Choosing how to serve a call, from the policy, the table of implementations and the backend's kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autoshim import rewrites
from autoshim._torch.dispatch import STRUCTURED
from autoshim.backends.base import Backend
from autoshim.dispatch.implementations import Implementation, Kind
from autoshim.dispatch.kernel_table import KernelTable
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.policy.model import Origin, Policy, Rule

#: The order of fallback: a route that declines a call passes it to the next one here.
_FALLING_THROUGH = ("rewrite", "reshape", "cast", "cpu")

_OWN_KERNEL = Rule("native", "The backend has a kernel for it.")
_COMPOSITE = Rule("native", "PyTorch builds it from other ops, which have rules of their own.")


class Candidate(NamedTuple):
    """One way to serve a call."""

    route: str  #: One of a policy's routes, or "kernel", or "fallback" for the backend's own CPU fallback.
    rule: Rule  #: The rule that gives the candidate's conditions and its reason.
    implementations: tuple[Implementation, ...] = ()  #: What the route runs, in the order in which they are tried.
    note: str = ""  #: An extra explanation, such as why the rule's own route does not apply.

    def __str__(self) -> str:
        return f"{self.route}: {self.rule.reason} {self.note}".strip()


class Resolver:
    def __init__(self, backend: Backend, policy: Policy, observe: bool = False) -> None:
        self.backend = backend
        self.policy = Policy(policy.files) if observe else policy
        self.observe = observe
        self._tables = {"aten": KernelTable(backend.key)}
        self._missing = self._tables["aten"].absent_with_variants()
        self._rules: dict[Op, tuple[Rule, ...]] = {}
        self._hooks: dict[str, dict[Op, bool]] = {}
        #: The `Kind.KERNEL` implementations that a patch has switched on, by op.
        self.kernels: dict[Op, Implementation] = {}
        self.overrides: dict[Op, Implementation] = {}

    def resolve(self, call: Call) -> list[Candidate]:
        """The candidates for a call, in order. It runs nothing, and depends only on the key of the call's plan.

        The order is: the user's rules, a kernel of autoshim's own, the shipped rules, corrections, and the backend's
        kernel. The first rule serves the call by one of its routes, the last of which is the CPU. The candidates of
        later rules are reached only when a correction calls its own op through `natively`.
        """
        return self.candidates(call.op, call)

    def candidates(self, op: Op, call: Call | None = None) -> list[Candidate]:
        """The candidates for a call, or if `call` is None, all that some call of the op may have, in the same order."""
        rules = [rule for rule in self.rules(op) if call is None or rule.matches(call)] if self.is_ruled(op) else []
        listed = [candidate for rule in rules for candidate in self._routes(op, rule, call)]
        kernel = self.kernels.get(op)
        if kernel and call and (not kernel.accepts(call) or any(rule.matches(call) for rule in self.users_rules(op))):
            kernel = None
        if kernel:
            position = sum(each.rule.origin == Origin.USER for each in listed)
            listed.insert(position, Candidate("kernel", _rule_for_kernels(kernel.reason), (kernel,)))
        return listed if self.is_missing(op) else [*listed, self._native(op)]

    def _routes(self, op: Op, rule: Rule, call: Call | None) -> list[Candidate]:
        """The candidates that one rule gives for a call, or for any call of the op if `call` is None."""
        if rule.route == "native":
            is_absent = op in self.table(op).absent
            return [Candidate("fallback", rule) if is_absent else self._native(op)._replace(rule=rule)]
        if rule.route == "error":
            return [Candidate("error", rule)]
        routes = _FALLING_THROUGH[_FALLING_THROUGH.index(rule.route) :]
        # Fall straight to the CPU unless a policy's conditions describe the fault. Without them, a reshaped or cast
        # call might hit the same fault.
        if not rule.conditions or rule.origin == Origin.BUILT_IN:
            routes = tuple(dict.fromkeys([rule.route, "cpu"]))
        if rule.route != "rewrite":
            return [Candidate(route, rule) for route in routes]
        known = rewrites.formulas(op, self.backend)
        usable = tuple(each for each in known if call is None or each.accepts(call))
        if usable or call is None or call.has_empty_operand:  # The result for an empty operand needs no formula.
            return [Candidate("rewrite", rule, usable), *(Candidate(route, rule) for route in routes[1:])]
        conditions = [each.condition for each in known if each.kind != Kind.COMPLEX_FORMULA and each.when]
        note = f"Its formula is only for: {'; '.join(conditions)}." if conditions else ""
        return [Candidate(route, rule, note=note) for route in routes[1:]]

    def table(self, op_or_namespace: Op | str) -> KernelTable:
        namespace = op_or_namespace if isinstance(op_or_namespace, str) else op_or_namespace.namespace
        if namespace not in self._tables:
            self._tables[namespace] = KernelTable(self.backend.key, namespace)
            self._missing |= self._tables[namespace].absent_with_variants()
        return self._tables[namespace]

    def rules(self, op: Op) -> tuple[Rule, ...]:
        """The op's rules in order, ending with the one that serves it if the backend has no kernel."""
        if op not in self._rules:
            rules = [rule for rule in self.policy.rules if rule.selects(op)]
            # Corrections apply only if the backend has a policy, and so not under `--no-builtin`.
            if self.policy.backends:
                rules += [_rule_for_correction(each) for each in rewrites.formulas(op, self.backend) if each.reason]
            if self.is_missing(op):
                rules = list(filter(_matters_without_a_kernel, rules))
                route = "native" if self.observe else "rewrite"
                rules.append(Rule(route, f"{self.backend} has no kernel for it.", source="found in the dispatcher"))
            self._rules[op] = tuple(rules)
        return self._rules[op]

    def users_rules(self, op: Op) -> list[Rule]:
        return [rule for rule in self.policy.rules if rule.origin == Origin.USER and rule.selects(op)]

    def is_missing(self, op: Op) -> bool:
        table = self.table(op)
        return op in (table.absent if self.observe else self._missing) and not op.is_memory_op

    def constants(self, op: Op) -> set[float] | None:
        """For an arithmetic op, the numbers that its rules may compare an argument with."""
        return {number for rule in self.rules(op) for number in rule.constants} if op.is_arithmetic else None

    def is_ruled(self, op: Op) -> bool:
        """Whether rules apply to the overload itself, and not just to the ops that PyTorch builds it from."""
        hooks = self.hooks(op.namespace)
        stands_for = (each for each in op.variants if each.name in self.backend.uncallable and each.functional is op)
        return op in hooks or any(variant in hooks for variant in stands_for)

    def hooks(self, namespace: str) -> dict[Op, bool]:
        """The ops on which the rules need a hook, and for each whether the hook may call the backend's kernel."""
        if namespace not in self._hooks:
            self._hooks[namespace] = dict(self._find_hooks(namespace))
        return self._hooks[namespace]

    def _find_hooks(self, namespace: str) -> Iterator[tuple[Op, bool]]:
        table = self.table(namespace)
        missing = {op for op in self._missing if op.namespace == namespace and self.is_missing(op)}
        named = set(self._named(table))
        others = {op for op in table.own - named if not op.is_memory_op and self._is_watched_or_in_a_class(op)}
        deciding = [rule for rule in self.policy.rules if rule.route == "native" or not rule.conditions]
        for op in missing | named | others:
            first = next((rule for rule in deciding if rule.selects(op)), None)
            if op in missing:
                yield op, self.observe or (first is not None and first.route == "native")
            else:
                yield op, first is None or not _replaces_the_kernel(first) or op.is_memory_op

    def _native(self, op: Op) -> Candidate:
        if override := self.overrides.get(op):
            return Candidate("native", Rule("native", override.reason, source=override.source), (override,))
        if op in self.table(op).own:
            return Candidate("native", _OWN_KERNEL)
        outs = [variant.name for variant in op.variants if variant.outs and self.table(op).composite(op) == STRUCTURED]
        return Candidate("native", _COMPOSITE, note=f"Resolve {outs[0]}, which it calls." if outs else "")

    def _named(self, table: KernelTable) -> Iterable[Op]:
        for rule in self.policy.rules:
            for selector in rule.ops if rule.route != "native" else ():
                for op in table.entrances(selector.overloads()) if selector.namespace == table.namespace else ():
                    yield op
                    if _replaces_the_kernel(rule):  # Then every variant can be served directly, with no extra copy.
                        yield from filter(table.composite, op.variants)

    def _is_watched_or_in_a_class(self, op: Op) -> bool:
        if self.backend.watched and op.family not in self.backend.trusted and not self.observe:
            return True
        by_class = (rule for rule in self.policy.rules if any(selector.op_class for selector in rule.ops))
        return any(rule.route != "native" and rule.selects(op) for rule in by_class)


@functools.cache
def _rule_for_correction(correction: Implementation) -> Rule:
    table = {"when": correction.condition}
    return Rule("rewrite", correction.reason, conditions=(correction.accepts,), source=correction.source, table=table)


@functools.cache
def _rule_for_kernels(reason: str) -> Rule:
    return Rule("kernel", reason, source="built in")


def _matters_without_a_kernel(rule: Rule) -> bool:
    """Whether to keep a rule for an op that has no kernel.

    Such an op is rewritten anyway, so conditional rewrite rules for a class of ops are dropped. So are reshape and cast
    rules, unless they set `to`.
    """
    if rule.route == "rewrite":
        return not rule.conditions or not all(selector.op_class for selector in rule.ops)
    return rule.route not in ("reshape", "cast") or rule.to is not None


def _replaces_the_kernel(rule: Rule) -> bool:
    return not rule.conditions and rule.route in ("rewrite", "cpu", "error")
