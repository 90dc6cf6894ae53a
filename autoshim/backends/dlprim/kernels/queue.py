"""One device's command queue, with the programs that have been built for it."""

from __future__ import annotations

import functools
import logging
import threading
import warnings
from collections.abc import Callable

import numpy as np
import pyopencl as cl
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.errors import Unservable

log = logging.getLogger("autoshim")

_DEFERRED = (
    ". As on CUDA, this is raised at the next copy to the host: run with `autoshim run --verify` to stop at the op "
    "itself."
)


class Queue:
    def __init__(self, commands: cl.CommandQueue, empty_strided: Kernel) -> None:
        device = commands.device
        self.commands = commands
        self._lock = threading.Lock()  # Held from setting a kernel's arguments until it is enqueued.
        self.group_size = min(256, 1 << device.max_work_group_size.bit_length() - 1)
        self.compute_units = device.max_compute_units
        self.max_argument_bytes = device.max_parameter_size
        #: Where a kernel leaves the code of its error, and whether one that might has run since it was last read.
        self.failure = cl.Buffer(commands.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1, np.int32))
        self.may_have_failed = False
        self._empty_strided = empty_strided
        self._errors: list[tuple[type[Exception], str]] = []
        self._kernels: dict[str, cl.Kernel | None] = {}
        # Without this, x / x need not be 1.
        is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(is_exact)]

    #: The backend keeps a `cl_mem` where a storage has its address, and a tensor adds its offset in bytes to that.
    address: Callable[[Tensor], int] = staticmethod(Tensor.data_ptr)

    def lanes(self, wanted: int) -> int:
        """The nearest number of lanes that can share a row: a power of two, within a work-group, rounded down."""
        return 1 << max(min(wanted, self.group_size), 1).bit_length() - 1

    def allocator(self, like: Tensor) -> Callable[[], Tensor]:
        """Makes tensors on the device with the sizes, strides and dtype of a dense one."""
        return functools.partial(self._empty_strided, list(like.shape), list(like.stride()), dtype=like.dtype)

    def empty_like(self, contiguous: Tensor) -> Tensor:
        return self._empty_strided(contiguous.shape, contiguous.stride(), dtype=contiguous.dtype)

    def build(self, source: str, buffers: int, argument_bytes: int) -> cl.Kernel:
        """The kernel `run` of a program, which takes some buffers and then one struct.

        A buffer is given as the number of its `cl_mem`, which spares the driver a retain and a release for each.
        """
        if source not in self._kernels:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", cl.CompilerWarning)
                    kernel = cl.Kernel(cl.Program(self.commands.context, source).build(self._options), "run")
                kernel.set_scalar_arg_dtypes([np.uintp] * buffers + [np.dtype(f"V{argument_bytes}")])
                most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.commands.device)
                self._kernels[source] = kernel if most >= self.group_size else None
            except cl.Error as error:
                log.warning("The OpenCL driver could not compile a kernel, so its op takes another route. %s", error)
                self._kernels[source] = None
        if (built := self._kernels[source]) is None:
            raise Unservable("the device cannot run the kernel")
        return built

    def enqueue(self, kernel: cl.Kernel, groups: int, *arguments: int | bytes) -> None:
        with self._lock:
            kernel.set_args(*arguments)
            cl.enqueue_nd_range_kernel(self.commands, kernel, (groups * self.group_size,), (self.group_size,))

    def code_of(self, kind: type[Exception], message: str) -> int:
        with self._lock:
            if (kind, message) not in self._errors:
                self._errors.append((kind, message))
            return self._errors.index((kind, message)) + 1

    def raise_if_failed(self) -> None:
        """Raise the error that a kernel has left. It is an `AutoshimError`, so no route retries the call that reads."""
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
