"""OpenCL kernels of our own, where pyopencl is installed. They come before the shipped policy's rules."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import logging
import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.dlprim import DEVICE_TYPE
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation

if TYPE_CHECKING:
    from autoshim.backends.dlprim.kernels.queue import Queue

log = logging.getLogger("autoshim")

#: Their kernels take the place of these parts, so a user's rule for one of the parts turns the kernel off.
_COMPOSITES = {"aten::linear": ("mm", "addmm"), "aten::scaled_dot_product_attention": ("bmm", "_softmax")}

_queues: dict[int, Queue | None] = {}  # They outlast an installation, with their compiled programs.
_lock = threading.RLock()


def install(installation: Installation) -> None:
    if not importlib.util.find_spec("pyopencl"):
        return None
    try:
        from autoshim.backends.dlprim.kernels import planning
    except ImportError as error:
        return log.warning("autoshim's OpenCL kernels are not used, since pyopencl does not load: %s", error)

    # Past the hook that looks for dtypes which need a stand-in, which would cost as much as the launch.
    key = installation.backend.key
    empty = dispatch.saved_kernel("aten::empty_strided", key) if dispatch.CAN_SAVE_KERNELS else torch.empty_strided

    def plan(call: Call) -> Kernel:
        # With `wrap()` alone no hook sees the copies to the host, at which a kernel's error is raised.
        is_served = installation.is_registered and call.device.type == DEVICE_TYPE
        if not is_served or not (queue := _queue(max(call.device.index or 0, 0), empty)):
            raise Unservable("there is no queue to launch on")
        return planning.plan(queue, call)

    users_rules = installation.router.resolver.users_rules
    for op, record in planning.records().items():
        is_composite, parts = installation.table.is_above_autograd(op), _COMPOSITES.get(op.name)
        if not is_composite or (parts and not any(users_rules(ops.get(part)) for part in parts)):
            when = _records_no_gradient if is_composite else None
            installation.add_kernel(dataclasses.replace(record, op=op.name, kernel=plan, when=when))
    installation.hook("_copy_from", _checked)


def _records_no_gradient(call: Call) -> bool:
    return not call.needs_grad


def _queue(index: int, empty: Kernel) -> Queue | None:
    from autoshim.backends.dlprim import sharing
    from autoshim.backends.dlprim.kernels.queue import Queue

    with _lock:
        if index not in _queues:
            empty = functools.partial(empty, device=torch.device(DEVICE_TYPE, index))
            any_tensor = empty([1], [1], dtype=torch.float32)
            synchronize = functools.partial(getattr(torch, DEVICE_TYPE).synchronize, index)
            try:
                _queues[index] = Queue(sharing.command_queue(any_tensor.data_ptr(), synchronize), empty)
            except Unservable as error:
                log.warning("autoshim's OpenCL kernels are not used on %s:%d: %s.", DEVICE_TYPE, index, error)
                _queues[index] = None
        return _queues[index]


def _checked(call: Call, inner: Kernel) -> Kernel:
    if not call.arguments["dst"].is_cpu:
        return inner
    index = max(call.device.index or 0, 0)

    def download(*args: Any) -> Tensor:
        result = inner(*args)
        if queue := _queues.get(index):
            queue.raise_if_failed()
        return result

    return download
