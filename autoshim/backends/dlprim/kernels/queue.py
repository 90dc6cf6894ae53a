"""One device's command queue, with the programs that have been built for it."""

from __future__ import annotations

import ctypes
import functools
import logging
import math
import threading
import warnings
from collections.abc import Callable

import numpy as np
import pyopencl as cl
from torch import Tensor

from autoshim._torch import door, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends import spares
from autoshim.backends.dlprim import loader
from autoshim.errors import Unservable

log = logging.getLogger("autoshim")

_DEFERRED = (
    ". As on CUDA, this is raised at the next copy to the host: run with `autoshim run --verify` to stop at the op "
    "itself."
)


_OUT_OF_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE

#: Enqueues a kernel, given the number of each `cl_mem` and then the bytes of its struct.
Enqueue = Callable[..., None]


class Queue:
    def __init__(
        self, commands: cl.CommandQueue, empty: Kernel, empty_strided: Kernel, empty_cache: Callable[[], None]
    ) -> None:
        device = commands.device
        self.commands = commands
        self._lock = threading.Lock()  # Held from setting a kernel's arguments until it is enqueued.
        # A reduction takes 8 bytes of local memory for each work-item.
        largest = min(256, device.max_work_group_size, device.max_work_item_sizes[0], device.local_mem_size // 16)
        self.group_size = 1 << largest.bit_length() - 1
        self.compute_units = device.max_compute_units
        self.max_argument_bytes = device.max_parameter_size
        #: The buffer in which a kernel leaves its error code, and whether a kernel that can fail has run since it was
        #: read.
        self.failure = cl.Buffer(commands.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1, np.int32))
        self.may_have_failed = False
        self._empty, self._empty_strided, self._empty_cache = empty, empty_strided, empty_cache
        self._errors: list[tuple[type[Exception], str]] = []
        self._kernels: dict[str, cl.Kernel | None] = {}
        # Without this, x / x need not be 1.
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(is_exact)]

    #: A tensor's `cl_mem` handle plus its offset in bytes. The backend stores the handle as the data pointer.
    address: Callable[[Tensor], int] = staticmethod(Tensor.data_ptr)

    def lanes(self, wanted: int) -> int:
        """Round a number of lanes down to a power of two that fits in a work-group."""
        return 1 << max(min(wanted, self.group_size), 1).bit_length() - 1

    def allocator(self, like: Tensor) -> Callable[[], Tensor]:
        """Return a function that allocates device tensors with the sizes, strides and dtype of the dense `like`."""
        strides = [max(math.prod(like.shape[dim + 1 :]), 1) for dim in range(like.dim())]
        # `empty` is faster, since the backend's `empty_strided` makes a second tensor.
        if list(like.stride()) == strides:
            new = functools.partial(self._empty, list(like.shape), dtype=like.dtype)
        else:
            new = functools.partial(self._empty_strided, list(like.shape), list(like.stride()), dtype=like.dtype)
        is_small = like.nbytes <= spares.MOST_BYTES
        return door.allocation(spares.recycling(new, _watch) if is_small else new)

    def empty_like(self, contiguous: Tensor) -> Tensor:
        return self._empty(contiguous.shape, dtype=contiguous.dtype)

    def build(self, source: str, buffers: int, argument_bytes: int) -> cl.Kernel:
        """The kernel `run` of a program, which takes some buffers and then one struct.

        A buffer is given as the number of its `cl_mem`, which spares the driver a retain and a release for each.
        """
        if argument_bytes + 8 * buffers > self.max_argument_bytes:
            raise Unservable("the device does not allow a kernel so many arguments")
        if source not in self._kernels:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", cl.CompilerWarning)
                    kernel = cl.Kernel(cl.Program(self.commands.context, source).build(self._options), "run")
                kernel.set_scalar_arg_dtypes([np.uintp] * buffers + [np.dtype(f"V{argument_bytes}")])
                device, info = self.commands.device, cl.kernel_work_group_info
                fits = kernel.get_work_group_info(info.WORK_GROUP_SIZE, device) >= self.group_size
                fits &= kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device) <= device.local_mem_size
                self._kernels[source] = kernel if fits else None
            except cl.Error as error:
                log.warning("The OpenCL driver could not compile a kernel, so its op takes another route. %s", error)
                self._kernels[source] = None
        if (built := self._kernels[source]) is None:
            raise Unservable("the device cannot run the kernel")
        return built

    def enqueuer(self, kernel: cl.Kernel, groups: int) -> Enqueue:
        """A function that enqueues a kernel. It calls the loader, as pyopencl would ask for an event each time."""
        lock, set_arguments = self._lock, kernel.set_args
        queue, handle = ctypes.c_void_p(self.commands.int_ptr), ctypes.c_void_p(kernel.int_ptr)
        total, group = (ctypes.byref(ctypes.c_size_t(size)) for size in (groups * self.group_size, self.group_size))
        start = functools.partial(
            loader.library().clEnqueueNDRangeKernel, queue, handle, 1, None, total, group, 0, None, None
        )

        def enqueue(*arguments: int | bytes) -> None:
            with lock:
                set_arguments(*arguments)
                if status := start():
                    if status == _OUT_OF_MEMORY:  # Most drivers allocate a buffer at its first use.
                        self._empty_cache()
                        status = start()
                    if status:
                        name = cl.status_code.to_string(status, "%d")  # type: ignore[operator]
                        raise RuntimeError(f"clEnqueueNDRangeKernel failed: {name}")

        return enqueue

    def code_of(self, kind: type[Exception], message: str) -> int:
        with self._lock:
            if (kind, message) not in self._errors:
                self._errors.append((kind, message))
            return self._errors.index((kind, message)) + 1

    def raise_if_failed(self) -> None:
        """Raise any error that a kernel has recorded. It is an `AutoshimError`, so the read-back is not retried."""
        if not self.may_have_failed:
            return
        code = np.zeros(1, np.int32)
        with self._lock:
            self.may_have_failed = False
            cl.enqueue_copy(self.commands, code, self.failure)
            if code[0]:
                cl.enqueue_copy(self.commands, self.failure, np.zeros_like(code))
                kind, message = self._errors[code[0] - 1]
                raise kind(message + _DEFERRED)


def _watch(spare: Tensor) -> spares.IsFree:
    address = spare.data_ptr()  # `resize_` of a copy may give the storage another buffer.
    return lambda: memory.has_its_storage_alone(spare) and spare.data_ptr() == address
