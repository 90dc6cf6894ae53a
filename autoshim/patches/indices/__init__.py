"""Raising for indices and probabilities that are out of range, and for integer division by zero.

A backend's kernels accept these silently. As on CUDA, the error is raised at the next copy to the host, so that nothing
waits for the check.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from autoshim import ops
from autoshim._torch import door, observing
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Step, this_thread
from autoshim.errors import AutoshimError
from autoshim.ops.call import Call
from autoshim.patches.indices import bounds
from autoshim.patches.indices.pending import PendingChecks
from autoshim.reporting import sites
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level


def install(installation: Installation) -> None:
    backend, table, resolver = installation.backend, installation.table, installation.router.resolver
    pending = PendingChecks(backend)
    backend.after_read = pending.raise_if_any_failed
    installation.before_undo.append(pending.raise_for_any_device)

    @door.check
    def queue_check(values: Tensor, limits: bounds.Bounds) -> None:
        # Autograd saves its values from a checked call. A replay asks again, as it may serve the program's own call.
        if not observing.is_in_backward() or sites.site_of(sys._getframe()) is not None:
            pending.add(values, limits)

    def check_values(call: Call, inner: Kernel) -> Kernel:
        checks = bounds.of(call)
        if not checks or call.has_own_kernel or resolver.resolve(call)[0].route == "cpu":  # Those check for themselves.
            return inner
        positions = [(call.op.positional.index(name), item, each) for name, item, each in checks]

        def check(args: tuple[Any, ...]) -> None:
            if _is_the_programs_call():
                for position, item, each in positions:
                    values = args[position] if item is None else args[position][item]
                    if not door.is_constant(values):  # A constant is one of autoshim's own tables, and needs no check.
                        queue_check(values, each)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            result = inner(*args, **kwargs)
            check(args)  # After the op, so that a call which raises by itself queues no second error.
            return result

        def writing(*args: Any, **kwargs: Any) -> Any:
            written = kwargs["out"] if "out" in kwargs else args[0]
            buffer = written.numel() and backend.buffer_of(written)
            if all(backend.buffer_of(args[position]) != buffer for position, _, _ in positions):
                return kernel(*args, **kwargs)
            check(args)  # The op may overwrite the operand, as in `x %= x`.
            return inner(*args, **kwargs)

        writes = any(not tensor.is_cpu for tensor in call.tensors(call.written))
        return writing if writes and call.op.family in bounds.OF_OPERANDS else kernel

    def check_after_read(call: Call, inner: Kernel) -> Kernel:
        if call.op.family == "copy":
            destination, source = call.arguments["self"], call.arguments["src"]
        else:
            destination, source = call.arguments.get("dst"), call.arguments["self"]
        if not isinstance(source, Tensor) or source.is_cpu or not (destination is None or destination.is_cpu):
            return inner
        device = source.device

        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                result = inner(*args, **kwargs)
            except AutoshimError:  # A kernel that a formula called has found the same fault.
                pending.discard(device)
                raise
            pending.raise_if_any_failed(device)
            return result

        return kernel

    for family in bounds.FAMILIES | bounds.OF_OPERANDS:
        for op in ops.family(family):
            if op in table.own or resolver.is_ruled(op):
                installation.hook(op, check_values, Level.PROGRAM)
    for op in map(ops.get, ("copy_", "_copy_from", "_local_scalar_dense", "equal")):
        if op in table.own and op.name not in backend.reserved:
            installation.hook(op, check_after_read)


def _is_the_programs_call() -> bool:
    """Whether the program supplied the values to check. Those that a formula computes need no check."""
    reroute = this_thread.reroute
    return reroute is None or all(map(_passes_indices_on, reroute.steps))


def _passes_indices_on(step: Step) -> bool:
    """Whether a reroute's step passes the program's indices on unchanged.

    Splitting a call does, and so does a stand-in's indexing formula, which is the only rewrite under a cast rule.
    """
    is_for_a_stand_in = step.route == "rewrite" and getattr(step.rule, "route", None) == "cast"
    return step.route == "in pieces" or (is_for_a_stand_in and step.family in bounds.FAMILIES)
