"""Entering the cost of rerouted calls in the ledger."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from autoshim import rewrites
from autoshim._torch import door
from autoshim._torch.dispatch import Kernel, no_torch_function, profiler_is_running
from autoshim.backends.base import Backend
from autoshim.dispatch.implementations import Kind
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.ops import Op
from autoshim.ops.call import dtype_name
from autoshim.policy import Rule
from autoshim.reporting import sites
from autoshim.reporting.ledger import Item, Ledger
from autoshim.reporting.wording import OFF_DEVICE

log = logging.getLogger("autoshim")

#: Serves a call from its positional and keyword arguments. It returns the name of the route, and the result.
Serve = Callable[[Reroute, tuple[Any, ...], dict[str, Any]], tuple[str, Any]]


class Accountant:
    def __init__(self, backend: Backend, ledger: Ledger, strict: bool) -> None:
        self.reroutes = 0  #: The number of reroutes recorded so far.
        self._backend = backend
        self._ledger = ledger
        self._strict = strict
        self._items: dict[tuple[Op, str, Rule, bool], Item] = {}
        self._logged: set[Rule] = set()

    def with_accounting(self, op: Op, rule: Rule, serve: Serve) -> Kernel:
        """A kernel that runs `serve` and records its cost, unless another reroute has made the call."""
        backend, strict, ledger = self._backend, self._strict, self._ledger
        first: Any = None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal first
            reroute = this_thread.reroute
            if reroute is not None:
                return serve(reroute, args, kwargs)[1]
            reroute = this_thread.reroute = Reroute(backend, strict)
            modules, start = len(sys.modules), perf_counter()
            try:
                with no_torch_function():
                    if profiler_is_running():
                        with torch.profiler.record_function(f"autoshim::{rule.route} {op.label}"):
                            route, result = serve(reroute, args, kwargs)
                    else:
                        route, result = serve(reroute, args, kwargs)
            finally:
                this_thread.reroute = None
            if reroute.used_cpu and route not in OFF_DEVICE:
                route, reroute.note = "cpu", f"{rule.reason} Some of the ops of its formula ran on the CPU."
            # The report gives steady-state costs. A call that imported a module counts as zero time. A first call also
            # compiles shaders, so its time is later reduced to that of the second call.
            seconds = perf_counter() - start - (reroute.waited or 0) if modules == len(sys.modules) else 0.0
            item, site = self._item(op, route, rule, reroute.note), sites.current(skip=1)
            cost = 1, seconds, reroute.waited or 0.0, reroute.bytes_to_host, reroute.bytes_to_device
            ledger.record(item, site, cost)
            self.reroutes += 1
            if recorder := door.this_thread.recorder:
                recorder.count(item, True, cost)
            if first is None:
                first = item, site, ledger.epoch, seconds
            elif first:
                ledger.refund(first[0], first[1], first[2], max(first[3] - seconds, 0))
                first = False
            return result

        return kernel

    def with_count(self, op: Op, rule: Rule, launch: Kernel) -> Kernel:
        """Like `with_accounting`, for one launch. It skips finding the program's line, which would double the cost."""
        record, item = self._ledger.record, self._item(op, rule.route, rule)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter()
            result = launch(*args, **kwargs)
            if this_thread.reroute is None:
                record(item, None, cost := (1, perf_counter() - start))
                if recorder := door.this_thread.recorder:
                    recorder.count(item, False, cost)
            return result

        return kernel

    def _item(self, op: Op, route: str, rule: Rule, note: str = "") -> Item:
        """The report's row for such a reroute. The first reroute under each rule is logged."""
        key = op, route, rule, not note
        if item := self._items.get(key):
            return item
        remedy = rule.remedy
        reason = rule.reason if rule.to is None else f"{rule.reason} Computed in {dtype_name(rule.to)}."
        if route in ("cpu", "fallback"):
            reason = note or reason  # The rule's reason is for its own route, which has declined.
            has_formula = any(each.kind != Kind.COMPLEX_FORMULA for each in rewrites.formulas(op, self._backend))
            if rule.route in ("cpu", "native") and has_formula:
                remedy = remedy or 'To keep it on the device, give it a rule with route = "rewrite" in autoshim.toml.'
        if rule not in self._logged:
            self._logged.add(rule)
            level = logging.WARNING if rule.evidence == "learned" else logging.INFO
            log.log(level, "%s: %s. %s", op.label, route, reason)
        item = self._items[key] = Item(op.label, route, reason, rule.source, remedy)
        return item
