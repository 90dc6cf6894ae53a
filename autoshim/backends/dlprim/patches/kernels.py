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
from torch.fx import GraphModule

from autoshim import ops
from autoshim._torch import dispatch, door, subclass
from autoshim._torch.dispatch import Kernel
from autoshim.backends import spares
from autoshim.backends.base import Backend
from autoshim.backends.dlprim import DEVICE_TYPE
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation

if TYPE_CHECKING:
    from autoshim.backends.dlprim.kernels.queue import Queue

log = logging.getLogger("autoshim")

#: Composites, with the ops that their kernels replace. A user's rule for one of those ops turns the kernel off.
_COMPOSITES = {"aten::linear": ("mm", "addmm"), "aten::scaled_dot_product_attention": ("bmm", "_softmax")}

_queues: dict[int, Queue | None] = {}  # Kept across `enable()` calls, with their compiled programs.
_lock = threading.RLock()


def install(installation: Installation) -> None:
    if not importlib.util.find_spec("pyopencl"):
        return None
    try:
        from autoshim.backends.dlprim import sharing
        from autoshim.backends.dlprim.kernels import combo, planning
    except ImportError as error:
        return log.warning("autoshim's OpenCL kernels are not used, since pyopencl does not load: %s", error)
    sharing.platforms()
    installation.undo.callback(spares.release)

    # Allocation skips the hooks that look for stand-ins, as they would cost as much as the launch.
    allocators: list[Any] = [torch.empty, torch.empty_strided]
    if dispatch.CAN_SAVE_KERNELS:
        names = "aten::empty.memory_format", "aten::empty_strided"
        allocators = [door.behind(dispatch.saved_kernel(name, installation.backend.key)) for name in names]

    def queue_of(device: torch.device) -> Queue | None:
        # There is no queue under `wrap()` alone, since a kernel's errors are raised by the hook on copies to the CPU.
        is_served = installation.is_registered and device.type == DEVICE_TYPE
        return _queue(installation.backend, device.index or 0, allocators) if is_served else None

    def plan(call: Call) -> Kernel:
        if not (queue := queue_of(call.device)):
            raise Unservable("there is no queue to launch on")
        return planning.plan(queue, call)

    def fuse(graph: GraphModule) -> None:
        from autoshim.backends.dlprim import fusion

        fusion.fuse(graph)

    installation.replace(installation.backend, "queue", queue_of)
    installation.replace(installation.backend, "fuse", fuse)
    installation.replace(installation.backend, "combine", combo.combine)
    for package in ("pyopencl", "pytools"):  # Hide these from Dynamo, since a hook calls them to build a kernel.
        installation.after_import(dispatch.COMPILER, functools.partial(dispatch.hide_from_compiler, package=package))
    users_rules = installation.router.resolver.users_rules
    for op, record in planning.records().items():
        is_composite, parts = installation.table.is_above_autograd(op), _COMPOSITES.get(op.name)
        if not is_composite or (parts and not any(users_rules(ops.get(part)) for part in parts)):
            when = _records_no_gradient if is_composite else None
            installation.add_kernel(dataclasses.replace(record, op=op.name, kernel=plan, when=when))
    installation.hook("_copy_from", _checked)
    installation.before_undo.append(_raise_if_any_failed)


def _raise_if_any_failed() -> None:
    for queue in filter(None, list(_queues.values())):
        queue.raise_if_failed()


def _records_no_gradient(call: Call) -> bool:
    return not call.needs_grad


def _queue(backend: Backend, index: int, allocators: list[Any]) -> Queue | None:
    from autoshim.backends.dlprim import sharing
    from autoshim.backends.dlprim.kernels.queue import Queue

    with _lock:
        if index not in _queues:
            module, device = getattr(torch, DEVICE_TYPE), torch.device(DEVICE_TYPE, index)
            empty, empty_strided = (functools.partial(each, device=device) for each in allocators)
            with subclass.no_torch_dispatch():
                any_tensor = empty([1], dtype=torch.float32)
            try:
                commands = sharing.command_queue(any_tensor.data_ptr(), functools.partial(module.synchronize, index))
                release = functools.partial(backend.release_memory, device)
                _queues[index] = Queue(commands, empty, empty_strided, release)
            except Unservable as error:
                log.warning("autoshim's OpenCL kernels are not used on %s:%d: %s.", DEVICE_TYPE, index, error)
                _queues[index] = None
        return _queues[index]


def _checked(call: Call, inner: Kernel) -> Kernel:
    if not call.arguments["dst"].is_cpu:
        return inner
    index = call.device.index or 0

    def download(*args: Any) -> Tensor:
        result = inner(*args)
        if queue := _queues.get(index):
            queue.raise_if_failed()
        return result

    return download
