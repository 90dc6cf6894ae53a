"""Running a process group's collectives on CPU copies of device tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch import Tensor

from autoshim._torch import devices
from autoshim.ops.call import map_tensors, tensors_in
from autoshim.patches.distributed.trip import Trip, blank_on_host
from autoshim.routing.installation import Installation

# The methods of `ProcessGroup`, by what they do to their first argument. Their other arguments are only read.
_READING = ("send",)
_UPDATING = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
_FILLING = """
    allgather _allgather_base allgather_coalesced allgather_into_tensor_coalesced all_gather_single
    all_gather_single_coalesced gather scatter reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single recv recv_anysource
""".split()  # noqa: SIM905


def install(installation: Installation) -> None:
    def is_ours(tensor: Tensor) -> bool:
        return tensor.device.type == installation.backend.device_type

    def collective(name: str, wrapped: Any, group: Any, args: Any, kwargs: Any) -> Any:
        if not any(map(is_ours, tensors_in(args))):
            return wrapped(*args, **kwargs)
        trip = Trip(installation.router, name.lstrip("_"))
        options = args[-1]
        averages = hasattr(options, "reduceOp") and options.reduceOp == dist.ReduceOp.AVG
        if averages:  # Gloo has no `ReduceOp.AVG`, so this sums and divides.
            options.reduceOp = dist.ReduceOp.SUM
        with trip.timed():
            first = map_tensors(blank_on_host if name in _FILLING else trip.download, args[0])
            work = wrapped(first, *map_tensors(trip.download, args[1:]), **kwargs)
        outputs = [] if name in _READING else tensors_in(args[:1])

        def deliver() -> None:
            with trip.timed():
                for output, values in zip(outputs, tensors_in([first]), strict=False):
                    trip.write(output, values / group.size() if averages else values)
            trip.end()

        return _Work(work, trip, deliver, outputs) if work is not None else deliver()

    def broadcast_coalesced(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        group, tensors, *rest = args
        return collective(
            "broadcast", lambda copies: wrapped(group, copies, *rest, **kwargs), None, (list(tensors),), {}
        )

    def check_parameters(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        group, tensors, *rest = args  # Only their shapes are compared.
        wrapped(group, [blank_on_host(tensor) if is_ours(tensor) else tensor for tensor in tensors], *rest, **kwargs)

    def barrier(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        options = kwargs.get("opts")
        if options is not None and options.device.type == installation.backend.device_type:
            options.device, options.device_ids = torch.device("cpu"), []
        return wrapped(*args, **kwargs)

    for name in (*_READING, *_UPDATING, *_FILLING):
        if hasattr(dist.ProcessGroup, name):
            installation.patch(dist.ProcessGroup, name, functools.partial(collective, name))
    installation.patch(dist.ProcessGroup, "barrier", barrier)
    installation.patch(*devices.COALESCED_BROADCAST, broadcast_coalesced)
    installation.patch(*devices.PARAMETER_CHECK, check_parameters)


class _Work(wrapt.ObjectProxy):
    """Wraps gloo's `Work`, and copies the results to the device on `wait`, or once `is_completed` is true."""

    def __init__(self, work: Any, trip: Trip, deliver: Callable[[], None], outputs: list[Tensor]) -> None:
        super().__init__(work)
        self._self_trip = trip
        self._self_deliver = functools.cache(deliver)
        self._self_outputs = outputs

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        with self._self_trip.timed():
            result = self.__wrapped__.wait(*args, **kwargs)
        self._self_deliver()
        return result

    def is_completed(self) -> bool:
        return self.__wrapped__.is_completed() and self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._self_outputs

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future
