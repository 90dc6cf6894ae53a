"""DistributedDataParallel's all-reduce of gradients.

PyTorch's C++ reducer needs storages and a process group for the device. So the reducer is given a CPU tensor in place
of each parameter. At the end of a backward pass the gradients are copied to the CPU, all-reduced, and copied back.
Buckets and communication hooks work as on the CPU.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autoshim._torch import reducer
from autoshim.patches.distributed.trip import Trip, blank_on_host
from autoshim.routing.installation import Installation
from autoshim.routing.router import Router

_FINDS_UNUSED = 5  # The position of `find_unused_parameters` among the reducer's arguments after `parameters`.


def install(installation: Installation) -> None:
    def make(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if args[0][0].device.type != installation.backend.device_type:
            return wrapped(*args, **kwargs)
        return _HostReducer(installation.router, *args, **kwargs)

    installation.patch(dist, "Reducer", make)


class _HostReducer(reducer.Reducer):
    def __init__(self, router: Router, parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
        self._copies = [blank_on_host(parameter).requires_grad_() for parameter in parameters]
        super().__init__(self._copies, *args, **kwargs)
        self._router = router
        self._parameters = parameters
        self._finds_unused = args[_FINDS_UNUSED]
        self._is_expecting = False  #: Whether the next backward pass ends with an all-reduce.
        #: The indices of the parameters that got a gradient since the last all-reduce, including under `no_sync`.
        self._used: set[int] = set()
        #: How many gradients each parameter, by index, has received in this backward pass.
        self._arrived: Counter[int] = Counter()
        self._arrivals_in_static_pass: int | None = None
        self._accumulators = [torch.autograd.graph.get_gradient_edge(each).node for each in parameters]
        self._hooks = [
            node.register_hook(_weakly(self._arrive, index)) for index, node in enumerate(self._accumulators)
        ]

    def prepare_for_forward(self) -> None:
        # The last pass was never all-reduced. Do it now, so that PyTorch's error names the unused parameters.
        if self._is_expecting and self._arrived:
            self._average(set(self._arrived))
        super().prepare_for_forward()

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        self._is_expecting, self._arrived = True, Counter()

    def end_first_static_pass(self) -> None:
        self._arrivals_in_static_pass = self._arrived.total()
        self._end_pass()

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, index: int) -> None:
        """Count a parameter's gradient, and schedule the all-reduce once the expected gradients have arrived.

        Waiting for the end of a backward pass would not work, since reentrant checkpointing nests passes.
        """
        self._used.add(index)
        if not self._is_expecting:
            return
        self._arrived[index] += 1
        if self.is_static:
            is_last_pass = self._arrived.total() == self._arrivals_in_static_pass
        else:
            is_last_pass = len(self._arrived) == (1 if self._finds_unused else len(self._copies))
        if is_last_pass:
            reducer.after_backward(_weakly(self._end_pass))

    def _end_pass(self) -> None:
        if self._is_expecting:
            self._average(set(range(len(self._copies))) if self.is_static else self._used)

    def _average(self, used: set[int]) -> None:
        self._is_expecting, self._used = False, set()
        pairs = list(zip(self._parameters, self._copies, strict=True))
        with torch.enable_grad():
            super().prepare_for_backward([self._copies[index].view(-1) for index in used])
        trip = Trip(self._router, "allreduce")
        with trip.timed():
            gradients = {}
            for index, (parameter, copy) in enumerate(pairs):
                gradient = None if parameter.grad is None else trip.download(parameter.grad)
                if index in used:
                    gradients[copy] = torch.zeros_like(copy) if gradient is None else gradient
                else:
                    copy.grad = gradient
            torch.autograd.backward(list(gradients), list(gradients.values()))
            for parameter, copy in pairs:
                average, copy.grad = copy.grad, None
                if average is None or (self.is_static and parameter.grad is None):
                    continue
                if parameter.grad is None or average.is_sparse:
                    parameter.grad = trip.upload(average, parameter.device)
                else:
                    trip.write(parameter.grad, average)
        trip.end()


def _weakly(method: Any, *args: Any) -> Callable[..., None]:
    """Call a method through a weak reference.

    The garbage collector cannot see autograd's hooks, so they must not own the reducer.
    """
    reference = weakref.WeakMethod(method)

    def call(*_: Any) -> None:
        if (alive := reference()) is not None:
            alive(*args)

    return call
