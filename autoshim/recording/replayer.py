"""When to record a function, and whether a later call may be replayed."""

from __future__ import annotations

import functools
import logging
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from autoshim._torch import dispatch, door, tracer
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import Reroute, this_thread
from autoshim.ops.call import Call, tensors_in
from autoshim.recording.buffers import Pool
from autoshim.recording.program import Program
from autoshim.recording.recorder import Recorder
from autoshim.recording.steps import Recording
from autoshim.recording.tensors import held_by, inputs_of
from autoshim.reporting import sites
from autoshim.routing import retry
from autoshim.routing.installation import Installation
from autoshim.routing.plan import key_of

log = logging.getLogger("autoshim")

Tensors = Sequence[Tensor]

#: A plan is recorded on its nth call. Recording costs as much as several calls, and many shapes come only once or
#: twice.
RECORDED_CALL = 4
# The most variants recorded for one key. Beyond that, a float such as a learning rate is assumed never to repeat.
_MAX_VARIANTS = 16
# A larger temporary is not pooled: allocating it is cheap next to its kernels, and keeping it is costly.
_MOST_POOLED_BYTES = 16 << 20
_COPIES = ("aten::_to_copy", "aten::clone")

#: What a replay returns for a call that it has not served.
DECLINED = object()


class Replayer:
    def __init__(self, installation: Installation) -> None:
        self._small_pool = Pool(installation.backend, installation.backend.pooled_bytes)  # For single ops.
        self.installation = installation
        self.pool = Pool(installation.backend, _MOST_POOLED_BYTES)
        #: The objects that keep recordings outside the plan cache.
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._latest_calls: dict[Hashable, Counter[Hashable]] = {}  # For each op, the calls of its newest plan.
        installation.undo.callback(self.forget)

    def forget(self) -> None:
        """Drop the recordings of compiled graphs, which frees their buffers. Later calls record them again."""
        for holder in list(self.holders):
            holder.forget()

    def replayed(self, call: Call, plan: Kernel) -> Kernel:
        """A kernel that runs a plan until it is warm, and from then on replays it."""
        return self._wrapper(call)(plan) if self._can_record(call) else plan

    def on_first_call(self, call: Call, plan: Kernel, replace: Callable[[Kernel], None]) -> Kernel:
        """Like `replayed`, but a hook's plan is recorded only if its first call does more than launch one kernel."""
        if hasattr(plan, "is_one_launch"):
            return plan
        router = self.installation.router
        is_composite = router.resolver.table(call.op).is_above_autograd(call.op)
        if (is_composite and call.op not in router.resolver.kernels) or not self._can_record(call):
            return self.replayed(call, plan)
        wrap = self._wrapper(call)

        def work() -> tuple[int, int]:
            """The counts of reroutes and of a composite's inner calls.

            One of autoshim's own kernels adds to neither.
            """
            return router.accountant.reroutes, router.ledger.device_calls * is_composite

        def kernel(*args: Any, **kwargs: Any) -> Any:
            before, result = work(), plan(*args, **kwargs)
            if this_thread.reroute is None:
                replace(plan if work() == before else wrap(plan))
            return result

        return kernel

    def _can_record(self, call: Call) -> bool:
        """Whether a call's launches depend only on its plan's key and on what `variant` adds."""
        op, values = call.op, call.arguments
        # A copy is worth recording, since a stand-in's copy takes several kernels.
        is_a_copy = op.name in _COPIES and call.device == call.inputs[0].device
        if (op.is_memory_op and not is_a_copy) or op.outs or (call.needs_grad and dispatch.is_above_autograd()):
            return False
        if op.is_random and not self.installation.table.is_above_autograd(op):
            return False
        if tensors_in(values[name] for name in values if name not in op.positional):
            return False
        tensors = tensors_in(values.values())
        if op.family == "linear" and len({tensor.dtype for tensor in tensors}) > 1:
            return False  # Under a dispatch mode, PyTorch adds its bias out of place, which promotes the result.
        if op.written and any(held_by(tensor) is not tensor for tensor in tensors):
            return False
        return all(map(self.takes, tensors))

    def takes(self, tensor: Tensor) -> bool:
        """Whether a tensor can be the input of a recording."""
        held = held_by(tensor)
        return held is not None and held.device.type == self.installation.backend.device_type

    def _wrapper(self, call: Call) -> Callable[[Kernel], Kernel]:
        op = call.op
        floats = (x for value in call.arguments.values() for x in (value if type(value) is list else [value]))
        has_bucketed_floats = op.is_arithmetic and any(type(x) is float for x in floats)
        written = [op.positional.index(name) for name in call.written]
        # Record sooner if the op's last shape was used many times, as each length of a growing cache is by each layer.
        calls: Counter[Hashable] = Counter()
        is_likely_to_repeat = max(self._latest_calls.get(op, calls).values(), default=0) > 2 * RECORDED_CALL
        self._latest_calls[op], at_call = calls, min(2, RECORDED_CALL) if is_likely_to_repeat else RECORDED_CALL
        return functools.partial(
            self.recorded, at_call=at_call, written=written, has_bucketed_floats=has_bucketed_floats, calls=calls
        )

    def recorded(
        self,
        plan: Kernel,
        at_call: int,
        written: Sequence[int] = (),
        has_bucketed_floats: bool = False,
        is_lasting: bool = False,
        calls: Counter[Hashable] | None = None,
    ) -> Kernel:
        """Return a kernel that runs `plan`, records call number `at_call`, and replays later calls.

        `written` has the positions of the arguments that the op mutates. `calls` counts the calls of each variant.
        A recording that `is_lasting`, as with fixed shapes in a graph, keeps large buffers and combines launches.
        """
        replays: dict[Hashable, Replay | None] = {}
        calls, variant_of = Counter() if calls is None else calls, self.variant

        def kernel(*args: Any, **kwargs: Any) -> Any:
            tensors, stand_ins = inputs_of(args)
            variant = variant_of(tensors)
            if has_bucketed_floats and variant is not None:
                key = key_of(args, kwargs)
                variant = key and (variant, key)
            if replay := replays.get(variant):
                calls[variant] += 1
                result = replay(tensors, stand_ins)
                return plan(*args, **kwargs) if result is DECLINED else result
            if variant is not None and (variant in calls or len(calls) < _MAX_VARIANTS):
                calls[variant] += 1
                if calls[variant] == at_call:
                    recorder = Recorder(self.installation)
                    result = recorder.record(plan, args, kwargs, tensors_in(args[i] for i in written if i < len(args)))
                    replays[variant] = self.replay(recorder, tensors, stand_ins, is_lasting)
                    return result
            return plan(*args, **kwargs)

        return kernel

    def variant(self, tensors: Tensors) -> Hashable:
        """The part of a recording's key that the plan's key lacks: storage offsets and autocast.

        Returns None if replay is not possible now, as when a dispatch mode or the profiler has to see each op.
        """
        if this_thread.reroute is not None or door.this_thread.recorder is not None:
            return None
        if dispatch.is_transformed() or tracer.is_tracing() or dispatch.profiler_is_running():
            return None
        backend = self.installation.backend
        offsets = backend.offsets_of(tensors)
        if None in offsets:
            return None
        return (offsets, dispatch.autocast_dtype(backend.device_type)) if dispatch.is_autocast_on() else offsets

    def replay(
        self, recorder: Recorder, tensors: Tensors, stand_ins: Tensors, is_lasting: bool = False
    ) -> Replay | None:
        """Build a `Replay` from the recording just made on these tensors. None if it cannot be replayed."""
        if recorder.refusals:
            log.debug("Not recorded: %s.", recorder.refusals[0])
            return None
        try:
            pool = self.pool if is_lasting else self._small_pool
            replay = Replay(self.installation, recorder.recording, pool, is_lasting)
        except RuntimeError as error:  # The pooled buffers do not fit in memory, so do without them.
            if retry.is_the_programs(error, self.installation.backend):
                raise
            replay = Replay(self.installation, recorder.recording, None)
        return replay if replay.suits(tensors, stand_ins) else None


class Replay:
    """Runs a recording, and enters its rerouted calls in the report."""

    def __init__(
        self, installation: Installation, recording: Recording, pool: Pool | None, combines: bool = False
    ) -> None:
        self._backend, self._router = installation.backend, installation.router
        with dispatch.as_in_a_kernel():
            self.program = Program(recording, installation.backend, pool, combines)
        self.written, self._versioned = recording.written, recording.versioned
        self._lock = pool.lock if pool and self.program.buffers else None
        self._device_calls = recording.device_calls
        firsts: dict[Any, int] = {}
        pairs = ((firsts.setdefault(value, i), i) for i, value in enumerate(recording.inputs))
        self._repeated = [(first, again) for first, again in pairs if first != again]
        self._distinct = list(firsts.values())
        shares: defaultdict[Any, list[float]] = defaultdict(list)
        for item, has_site, seconds in recording.entries:
            shares[item, has_site].append(seconds / recording.seconds)
        self._entries = [(item, has_site, len(each), sum(each)) for (item, has_site), each in shares.items()]
        self._needs_site = any(has_site for _, has_site in shares)

    def suits(self, tensors: Tensors, stand_ins: Tensors) -> bool:
        """Whether the inputs alias as the recording assumes. A written input may share no buffer with another."""
        if self._repeated:
            inputs = *tensors, *stand_ins
            if any(inputs[first] is not inputs[again] for first, again in self._repeated):
                return False
        backend = self._backend
        if not all(backend.is_written_alone(tensors[i]) for i in self.written):
            return False
        if not self.written or len(self._distinct) == 1:
            return True
        buffers = Counter(backend.buffer_of(tensors[i]) for i in self._distinct if i < len(tensors))
        return all(buffers[backend.buffer_of(tensors[i])] == 1 for i in self.written)

    def __call__(self, tensors: Tensors, stand_ins: Tensors) -> Any:
        if (self.written or self._repeated) and not self.suits(tensors, stand_ins):
            return DECLINED
        if self._lock is not None and not self._lock.acquire(blocking=False):
            return DECLINED  # Another thread is using the buffers.
        start = perf_counter()
        try:
            # Any op that a kernel calls is in the recording's entries already.
            this_thread.reroute = Reroute(self._backend, self._router.strict)
            with dispatch.as_in_a_kernel():
                result = self.program.run(*tensors, *stand_ins)
        except RuntimeError as error:
            if self.written or self._versioned or retry.is_the_programs(error, self._backend):
                raise
            return DECLINED  # This is usually a lack of memory. The plan can then split the call, or explain the error.
        finally:
            this_thread.reroute = None
            if self._lock is not None:
                self._lock.release()
        if self._versioned:
            inputs = *tensors, *stand_ins
            for tensor in (inputs[i] for i in self._versioned if not inputs[i].is_inference()):
                increment_version(tensor)
        ledger = self._router.ledger
        ledger.device_calls += self._device_calls
        if self._entries:
            seconds, site = perf_counter() - start, sites.current(skip=2) if self._needs_site else None
            for item, has_site, calls, share in self._entries:
                ledger.record(item, site if has_site else None, (calls, seconds * share))
        return result
