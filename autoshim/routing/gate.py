"""The router's kernel for one op. It judges a call once, and the calls that repeat it go straight to the verdict."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from autoshim._torch.dispatch import Kernel, no_torch_function, profiler_is_running
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import Op, families
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.reporting import sites
from autoshim.routing import advice
from autoshim.routing.fingerprints import Fingerprint, Memo, fingerprint
from autoshim.routing.routes import rewrite

if TYPE_CHECKING:
    from autoshim.routing.router import Router

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Verdict = Callable[[Args, Kwargs], Any]


class Gate:
    """Reroutes the calls that a rule matches, and gives the others to the backend's own kernel."""

    def __init__(self, router: Router, op: Op, native: Kernel) -> None:
        self._router = router
        self._op = op
        self._native = native
        self._verdicts: Memo[Verdict] = Memo()

    def kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        key = fingerprint(args, kwargs)
        verdict = self._verdicts.get(key) or self._verdicts.remember(key, self._judge(key, args, kwargs))
        return verdict(args, kwargs)

    def _judge(self, key: Fingerprint, args: Args, kwargs: Kwargs) -> Verdict:
        """What to do with every call that has this fingerprint."""
        call = Call(self._router.backend, self._op, args, kwargs)
        rules, is_settled = self._router.rule_index.candidates(call)
        if not rules:
            return self._natively
        by_rules = functools.partial(self._by_rules, rules)
        if is_settled and key is not None and rules[0].route == "rewrite" and this_thread.reroute is None:
            with no_torch_function():
                formula = rewrite.prepared(call, len(args), kwargs.keys())
            if formula is not None:
                return self._rewriting(key, rules[0], formula, by_rules)
        return by_rules

    def _natively(self, args: Args, kwargs: Kwargs) -> Any:
        router = self._router
        router.ledger.device_calls += 1
        try:
            return self._native(*args, **kwargs)
        except (AutoshimError, Unservable):
            raise
        except Exception as error:
            result = router.retry(Call(router.backend, self._op, args, kwargs), error)
        self._verdicts.clear()  # The retry has made a rule.
        return result

    def _by_rules(self, rules: tuple[Rule, ...], args: Args, kwargs: Kwargs) -> Any:
        router, op, reroute = self._router, self._op, this_thread.reroute
        call = Call(router.backend, op, args, kwargs)
        for rule in rules:
            if rule.still_matches(call) and not (reroute and _is_passed_over(rule, op, reroute)):
                if rule.route != "native" and not (reroute and _has_done_its_part(rule, op, reroute)):
                    return router.reroute(call, rule)
                if op in router.rule_index.table(op).absent:
                    return router.let_fall_back(call, rule, self._native)
                break
        return self._natively(args, kwargs)

    def _rewriting(self, key: Fingerprint, rule: Rule, formula: Kernel, by_rules: Verdict) -> Verdict:
        """`Router.reroute` for a call that needs no more checks. An optimizer makes one for each parameter."""
        router, op = self._router, self._op
        backend, strict, record = router.backend, router.strict, router.ledger.record
        may_leave, task = op.name in families.DEVICE_ONLY, (rule, op.family)
        item = None

        def verdict(args: Args, kwargs: Kwargs) -> Any:
            nonlocal item
            if this_thread.reroute is not None or profiler_is_running():
                return by_rules(args, kwargs)
            reroute = this_thread.reroute = Reroute(backend, strict, may_leave, {task: "rewrite"})
            start = perf_counter()
            try:
                with no_torch_function():
                    result = formula(*args, **kwargs)
            except Exception as error:
                if not advice.leaves_other_routes(error, backend):
                    raise
            else:
                item = item or router.item(op, "rewrite", rule)
                record(item, perf_counter() - start, reroute, sites.current(skip=2))
                return result
            finally:
                this_thread.reroute = None
            # A formula that fails has written nothing.
            return self._verdicts.remember(key, by_rules)(args, kwargs)

        return verdict


def _is_passed_over(rule: Rule, op: Op, reroute: Reroute) -> bool:
    """Whether a rewrite has asked for the backend's own kernel."""
    return reroute.native_family == op.family and rule.route == "rewrite"


def _has_done_its_part(rule: Rule, op: Op, reroute: Reroute) -> bool:
    """Whether this is the call that the rule's own route makes, and that it means the backend to get."""
    route = reroute.serving.get((rule, op.family))
    return route is not None and (op.is_plumbing or (route in ("reshape", "cast") and not rule.conditions))
