"""From a call to its rule, from the rule to a route, and from the route to the ledger."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoshim import rewrites
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backend import Backend
from autoshim.dispatch.hooks import Layer, Level
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import Op, families
from autoshim.ops.call import Call, dtype_name
from autoshim.policy import Rule, reader, to_toml
from autoshim.reporting import sites
from autoshim.reporting.ledger import Item, Ledger
from autoshim.routing import advice, routes
from autoshim.routing.gate import Gate
from autoshim.routing.rule_index import RuleIndex

log = logging.getLogger("autoshim")

#: Does the work of a reroute, and returns the name of the route that served and the result.
Serve = Callable[[Call, Rule, Reroute], tuple[str, Any]]

RETRIED = "learned from an error"  #: The source of a rule that a retry made.

_ON_DEVICE = tuple(routes.ON_DEVICE)


class Router:
    """Serves one backend, for kernel hooks and `ShimTensor` alike."""

    def __init__(self, backend: Backend, rule_index: RuleIndex, ledger: Ledger, strict: bool = False) -> None:
        self.backend = backend
        self.rule_index = rule_index
        self.ledger = ledger
        self.strict = strict
        self._items: dict[tuple[Op, str, Rule], Item] = {}
        self._announced: set[Rule] = set()

    def layers(self, namespace: str) -> Iterator[tuple[Op, Layer]]:
        """The hooks that the rules need."""
        for op, needs_inner in self.rule_index.hooks(namespace):
            yield op, Layer(Level.ROUTER, self.guard, needs_inner, passes=self.lets_through)

    def guard(self, op: Op, native: Kernel) -> Kernel:
        """A kernel that reroutes the calls that a rule matches, and gives the others to `native`."""
        return Gate(self, op, native).kernel

    def lets_through(self, call: Call) -> bool:
        """Whether no rule matches any call with this one's fingerprint."""
        return not self.rule_index.candidates(call)[0]

    def reroute(self, call: Call, rule: Rule) -> Any:
        """Serve a call by a rule's route, or by the next that can."""
        if rule.route == "error":
            raise AutoshimError(f"{call} is refused by {rule.source}: {rule.reason}")
        return self.account(call, rule, self._first_route_that_serves)

    def account(self, call: Call, rule: Rule, serve: Serve) -> Any:
        """Run `serve` and book it, unless it is part of a reroute that will be."""
        reroute = this_thread.reroute
        if reroute is not None:
            return serve(call, rule, reroute)[1]
        reroute = this_thread.reroute = Reroute(self.backend, self.strict)
        start = time.perf_counter()
        try:
            with dispatch.no_torch_function():
                if dispatch.profiler_is_running():
                    with torch.profiler.record_function(f"autoshim::{rule.route} {call.op.label}"):
                        route, result = serve(call, rule, reroute)
                else:
                    route, result = serve(call, rule, reroute)
        finally:
            this_thread.reroute = None
        seconds = time.perf_counter() - start
        self.ledger.record(self.item(call.op, route, rule, reroute.note), seconds, reroute, sites.current())
        return result

    def _first_route_that_serves(self, call: Call, rule: Rule, reroute: Reroute) -> tuple[str, Any]:
        call.require_one_device()
        key = (rule, call.op.family)
        outer, may_leave = reroute.serving.get(key), reroute.may_leave
        try:
            for route in _on_device_routes(rule, after=outer):
                reroute.serving[key] = route
                # An op that the CPU lacks can only be served piece by piece.
                reroute.may_leave = may_leave and call.op.name in families.DEVICE_ONLY
                try:
                    return route, routes.ON_DEVICE[route](call, rule, reroute)
                except Exception as error:
                    if not advice.leaves_other_routes(error, self.backend):
                        raise
                    if route == rule.route and str(error):
                        reroute.note = f"The {route} route could not serve it: {str(error).splitlines()[0]}"
            reroute.serving[key], reroute.may_leave = "cpu", may_leave
            return "cpu", routes.cpu.serve(call, rule, reroute)
        finally:
            reroute.serving[key], reroute.may_leave = outer, may_leave

    def let_fall_back(self, call: Call, rule: Rule, native: Kernel) -> Any:
        """Leave an op that the backend lacks to its own fallback, and book that."""

        def serve(call: Call, rule: Rule, reroute: Reroute) -> tuple[str, Any]:
            routes.cpu.require_leave(call, rule, reroute)
            result = call.apply(native)
            routes.cpu.book_fallback(call, result, reroute)
            return "fallback", result

        return self.account(call, rule, serve)

    def retry(self, call: Call, error: Exception) -> Any:
        """Meet an error that no rule foresaw: serve the call on the CPU, and make a rule for the next like it."""
        if advice.is_fatal(error, self.backend) or call.op.is_plumbing:
            raise advice.explained(error, call)
        table = _rule_like(call, error)
        remedy = f"To keep this from the start, add to autoshim.toml:\n{to_toml(table)}"
        if not _is_repeatable(call):
            raise advice.explained(error, call, f"It may have written its input, so it was not retried. {remedy}")
        rule = reader.rule(table | {"remedy": remedy}, RETRIED, shipped=True)
        try:
            result = self.reroute(call, rule)
        except (AutoshimError, Unservable):
            raise
        except Exception as mistake:
            raise mistake from None  # The CPU refuses it too, and says why more clearly.
        self.rule_index.learn(call, rule)
        return result

    def item(self, op: Op, route: str, rule: Rule, note: str = "") -> Item:
        """What the report calls such a reroute. The first of each rule is logged."""
        if item := self._items.get((op, route, rule)):
            return item
        remedy = rule.remedy
        if route in ("cpu", "fallback") and not remedy:
            if rule.route in ("cpu", "native") and rewrites.formulas(op.functional or op, self.backend):
                remedy = 'autoshim can keep it on the device, with route = "rewrite".'
            else:
                remedy = note
        reason = rule.reason if rule.to is None else f"{rule.reason} Computed in {dtype_name(rule.to)}."
        if rule not in self._announced:
            self._announced.add(rule)
            log.log(
                logging.WARNING if rule.evidence == "learned" else logging.INFO, "%s: %s. %s", op.label, route, reason
            )
        item = self._items[op, route, rule] = Item(op.label, route, reason, rule.source, remedy)
        return item


def _on_device_routes(rule: Rule, after: str | None) -> tuple[str, ...]:
    if rule.route == "cpu" or after == "cpu":
        return ()
    first = _ON_DEVICE.index(after) + 1 if after else _ON_DEVICE.index(rule.route)
    # No other shape or dtype would escape a rule without conditions.
    return _ON_DEVICE[first:] if rule.conditions else () if after else (rule.route,)


def _is_repeatable(call: Call) -> bool:
    """Whether a failed attempt cannot have spoilt the inputs."""
    op = call.op
    if op.family in families.IDEMPOTENT:
        return True
    written = {id(tensor) for tensor in call.tensors(op.written)}
    return written.isdisjoint(map(id, call.inputs))


def _rule_like(call: Call, error: Exception) -> dict[str, Any]:
    """A rule for calls of this op with these dtypes at this rank."""
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in call.operands if not tensor.is_cpu})
    when = {"dtype": dtypes} if dtypes else {}
    return {
        "op": call.op.label,
        "when": {**when, "min_rank": call.rank, "max_rank": call.rank},
        "route": "cpu",
        "reason": f"The backend raised {advice.summary(error, call.backend)}",
        "evidence": "learned",
    }
