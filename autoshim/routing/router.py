"""The executor: it makes one kernel from the candidates that `resolve` gives for a call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoshim._torch import dispatch, door
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Reroute, Step, this_thread
from autoshim.errors import AutoshimError, Unservable
from autoshim.ops import families, validity
from autoshim.ops.call import Call
from autoshim.policy import Rule
from autoshim.policy.model import Origin
from autoshim.reporting.ledger import Ledger
from autoshim.routing import advice, retry, splitting
from autoshim.routing.accounting import Accountant
from autoshim.routing.plan import PlanCache
from autoshim.routing.resolver import Candidate, Resolver
from autoshim.routing.routes import cast, cpu, reshape, rewrite

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
#: Runs a call on the CPU. Stand-ins have their own way to get there and back.
CpuRoute = Callable[[Call, Rule, Reroute], Any]

_SPLIT = Rule("reshape", "Avoids running out of memory, by working in pieces.", source="found at run time")
_INVALID = Rule("cpu", "The call looks invalid, and only the CPU would raise for it.", source="built in")
_IN_PIECES = Step("", "in pieces", _SPLIT)


class Router:
    """Serves one backend, for kernel hooks and `ShimTensor` alike."""

    def __init__(self, resolver: Resolver, ledger: Ledger, strict: bool) -> None:
        self.backend = resolver.backend
        self.resolver = resolver
        self.ledger = ledger
        self.strict = strict
        self.plans = PlanCache()
        self.accountant = Accountant(self.backend, ledger, strict)
        self.with_accounting = self.accountant.with_accounting
        self._retried: dict[str, Rule] = {}

    def plan(self, call: Call, native: Kernel) -> Kernel:
        """The router's layer. `native` is the backend's own kernel."""
        resolver, op = self.resolver, call.op
        candidates = resolver.resolve(call)
        kernel = self._by_rules(call, [each for each in candidates if each.route != "kernel"], native)
        if not resolver.observe and not op.is_memory_op and self.backend.watched and splitting.is_large(call):
            kernel = self._within_memory(call, kernel)
        first = candidates[0]
        if first.route == "kernel":
            kernel = self._by_own_kernel(call, first, kernel)
        is_unchecked = resolver.observe or (first.route == "native" and first.rule.origin == Origin.USER)
        return kernel if is_unchecked or not validity.looks_invalid(call) else self._for_invalid(call, kernel)

    def first_that_serves(self, call: Call, candidates: Sequence[Candidate], on_cpu: CpuRoute = cpu.serve) -> Kernel:
        """A kernel that tries the routes of one rule in turn, and reports the one that served. The last is the CPU."""
        backend, op, rule = self.backend, call.op, candidates[0].rule
        # Usually a formula declines if any of its ops needs the CPU, and the whole call falls back. Two kinds let
        # single ops fall back instead: a device-only op, which has no CPU kernel, and a composite that autograd is
        # recording, whose restart would run the program's saved-tensor hooks twice.
        is_recorded = call.needs_grad and self.resolver.table(op).is_above_autograd(op)
        may_use_cpu = is_recorded or op.name in families.DEVICE_ONLY
        on_device = [(each, Step(op.family, each.route, rule, may_use_cpu)) for each in candidates[:-1]]
        routes, last_step = [each.route for each in candidates], Step(op.family, "cpu", rule)
        note = candidates[-1].note and f"{rule.reason} {candidates[-1].note}"
        kernels: dict[str, Kernel] = {}
        has_new_outs, in_place_form = call.has_new_outs, call.in_place_form

        def serve(reroute: Reroute, args: Args, kwargs: Kwargs) -> tuple[str, Any]:
            steps = reroute.steps
            # A route that calls its own op goes on to the next route, and so cannot loop.
            outer = reroute.route_of(rule, op.family) if steps else None
            for candidate, step in on_device[routes.index(outer) + 1 :] if outer in routes else on_device:
                route = candidate.route
                steps.append(step)
                try:
                    if route not in kernels:
                        first = Call(backend, op, args, kwargs)
                        first.has_new_outs, first.in_place_form = has_new_outs, in_place_form
                        kernels[route] = _plan_on_device(first, candidate)
                    return route, kernels[route](*args, **kwargs)
                except (Unservable, NotImplementedError) as error:
                    if retry.is_the_programs(error, backend):
                        raise
                    if route == rule.route:
                        reroute.note = _why_declined(rule, error)
                finally:
                    steps.pop()
            call, reroute.note = Call(backend, op, args, kwargs), note or reroute.note
            call.require_one_device()
            return "cpu", reroute.run(last_step, on_cpu, (call, rule, reroute), {})

        return self.with_accounting(op, rule, serve)

    def _for_invalid(self, call: Call, lax: Kernel) -> Kernel:
        """Send the program's call to the CPU, which raises PyTorch's own error. A route may rely on a lax kernel."""
        on_cpu = self.first_that_serves(call, [Candidate("cpu", _INVALID)])

        def kernel(*args: Any, **kwargs: Any) -> Any:
            reroute = this_thread.reroute
            return (lax if reroute and reroute.steps else on_cpu)(*args, **kwargs)

        return kernel

    def _by_rules(self, call: Call, candidates: list[Candidate], native: Kernel) -> Kernel:
        op, own = call.op, self._with_retry(call, native)
        groups = [list(group) for _, group in itertools.groupby(candidates, lambda each: each.rule)]
        choices = [(group[0].rule, self._by_rule(call, group, native) or own) for group in groups]
        if not choices or choices[0][1] is own:
            return own
        first, family = choices[0][1], op.family

        def choose(*args: Any, **kwargs: Any) -> Any:
            reroute = this_thread.reroute
            if reroute is None or not reroute.steps:
                return first(*args, **kwargs)
            skips_rewrites = reroute.route_of(None, family) == "native"  # See `natively`.
            rule, kernel = next(
                (each for each in choices if not (skips_rewrites and each[0].route == "rewrite")), (None, own)
            )
            # Use the backend's kernel for the route's own inner call, which a rule with no conditions would match
            # again.
            route = rule and reroute.route_of(rule, family)
            is_its_own_call = (
                rule and route and (op.is_memory_op or (route in ("reshape", "cast") and not rule.conditions))
            )
            return (own if is_its_own_call else kernel)(*args, **kwargs)

        return choose

    def _by_rule(self, call: Call, candidates: list[Candidate], native: Kernel) -> Kernel | None:
        """The kernel for one rule's candidates, or None if the rule leaves the call to the backend's own kernel."""
        route, rule = candidates[0].route, candidates[0].rule
        backend, op = self.backend, call.op

        def refuse(call: Call) -> Any:
            raise AutoshimError(f"{call} is refused by {rule.source}: {rule.reason}")

        def fall_back(reroute: Reroute, args: Args, kwargs: Kwargs) -> tuple[str, Any]:
            call = Call(backend, op, args, kwargs)
            cpu.require_allowed(call, rule, reroute)
            result = native(*args, **kwargs)
            cpu.count_fallback(call, result, reroute)
            return "fallback", result

        if route == "fallback":
            return self.with_accounting(op, rule, fall_back)
        if route == "error":
            return call.kernel(refuse)
        return None if route == "native" else self.first_that_serves(call, candidates)

    def _by_own_kernel(self, call: Call, candidate: Candidate, otherwise: Kernel) -> Kernel:
        try:
            own = candidate.implementations[0].kernel(call)
        except Unservable:
            return otherwise
        call.has_own_kernel = True
        launch = self.accountant.with_count(call.op, candidate.rule, own)
        if not self.resolver.table(call.op).is_above_autograd(call.op):
            return launch

        def kernel(*args: Any, **kwargs: Any) -> Any:
            """Launch the kernel, unless that would skip a dispatch mode, forward-mode AD or a negative bit."""
            for value in args:
                if type(value) is torch.Tensor and value.is_neg():
                    return otherwise(*args, **kwargs)
            return (otherwise if dispatch.is_transformed() else launch)(*args, **kwargs)

        return kernel

    def _with_retry(self, call: Call, native: Kernel) -> Kernel:
        """Wrap the backend's kernel so that if it raises, this call and later ones with its key run on the CPU."""
        backend, op, ledger = self.backend, call.op, self.ledger
        if self.resolver.table(op).is_above_autograd(op):
            # Do not retry a composite: the program's hooks run inside it, and each op that it calls has its own retry.
            return native
        on_cpu: Kernel | None = None
        unrecorded, thread = door.behind(native), door.this_thread

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal on_cpu
            if on_cpu is not None:
                return on_cpu(*args, **kwargs)
            ledger.device_calls += 1
            try:
                return (unrecorded if thread.recorder is None else native)(*args, **kwargs)
            except Exception as error:
                call = Call(backend, op, args, kwargs)
                if not retry.is_from_the_kernel(error, backend):
                    raise
                if advice.is_fatal(error, backend) or op.is_memory_op:
                    advice.explained(error, call)
                    raise
                rule = retry.rule_for(call, error)
                if not retry.is_repeatable(call):
                    advice.explained(
                        error, call, f"It may have written its input, so it was not retried. {rule.remedy}"
                    )
                    raise
            # Retry outside the `except` block, so that an error from the CPU, which is clearer, is raised alone.
            rule = self._retried.setdefault(f"{op.label} {rule.table['when']}", rule)
            retried = self.first_that_serves(call, [Candidate("cpu", rule)])
            result, on_cpu = retried(*args, **kwargs), retried
            return result

        return kernel

    def _within_memory(self, call: Call, whole: Kernel) -> Kernel:
        """Wrap a kernel so that a call runs in pieces if it runs out of memory or exceeds the size limit."""
        backend, op, axis = self.backend, call.op, splitting.batch_axis(call)
        is_near_the_limit = splitting.largest(call) * 8 > backend.max_tensor_size
        if axis is None and not is_near_the_limit:
            return whole

        def serve(reroute: Reroute, args: Args, kwargs: Kwargs) -> tuple[str, Any]:
            return "reshape", reroute.run(_IN_PIECES, splitting.in_pieces, (Call(backend, op, args, kwargs), axis), {})

        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                if is_near_the_limit:
                    splitting.require_within_limits(Call(backend, op, args, kwargs))
                return whole(*args, **kwargs)
            except Exception as error:
                reroute = this_thread.reroute
                is_a_piece = reroute is not None and _IN_PIECES in reroute.steps
                if axis is None or is_a_piece or not advice.is_out_of_memory(error, backend):
                    raise
            # Split outside the `except` block, whose traceback would keep the temporaries alive.
            return self.with_accounting(op, _SPLIT, serve)(*args, **kwargs)

        return kernel


def _why_declined(rule: Rule, error: Exception) -> str:
    if cause := str(error).partition("\n")[0].rstrip("."):
        return f"The {rule.route} route could not serve it: {cause}."
    return f"{rule.reason} The {rule.route} route does not cover this call."


def _plan_on_device(call: Call, candidate: Candidate) -> Kernel:
    call.require_one_device()
    if candidate.route == "rewrite":
        return rewrite.plan(call, candidate.implementations)
    return {"reshape": reshape, "cast": cast}[candidate.route].plan(call, candidate.rule)
