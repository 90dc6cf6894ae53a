"""Deferring the out-of-memory error of a `torch.empty` vector too large for one buffer until the vector is used.

`from_pretrained(device_map=...)` allocates a vector as large as the model to warm up CUDA's allocator, and never uses
it.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from autoshim._torch import subclass
from autoshim._torch.dispatch import Kernel
from autoshim.dispatch.reroute import this_thread
from autoshim.ops.call import Call

_LARGEST_HEAP = 4 * 10**9  # Bytes. The plugin places a buffer within one heap.


class Unallocated(Tensor):
    """A tensor without memory. Any op on it raises the error that its allocation met."""

    error: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        tensor = next(each for each in subclass.leaves((args, kwargs)) if isinstance(each, cls))
        raise torch.cuda.OutOfMemoryError(tensor.error)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a tensor that could not be allocated: {self.error}>"


def defer_the_error(call: Call, inner: Kernel) -> Kernel:
    size, dtype, device = call.arguments["size"], call.arguments["dtype"] or torch.get_default_dtype(), call.device
    if len(size) != 1 or size[0] * dtype.itemsize <= _LARGEST_HEAP:
        return inner
    if size[0] * dtype.itemsize > call.backend.capacity(device if device.index is not None else call.backend.device()):
        return inner  # CUDA would refuse it too.

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        try:
            return inner(*args, **kwargs)
        except RuntimeError as error:
            # Raise at once inside a reroute, whose formula may pass the tensor straight to one of the plugin's kernels.
            if this_thread.reroute is not None:
                raise
            like = torch.empty(size, dtype=dtype, device="meta")
            result = subclass.wrapper(Unallocated, like, dtype, device, conj=False, neg=False)
            result.error = str(error)
            return result

    return kernel
