"""The OpenCL kernels without the backend: meta tensors, each storage of which has a plain OpenCL buffer."""

import functools

import numpy as np
import pyopencl as cl
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autoshim import ops
from autoshim.backends.base import Backend
from autoshim.backends.dlprim.kernels import planning
from autoshim.backends.dlprim.kernels.queue import Queue
from autoshim.ops.call import Call

META = Backend("meta", "meta", "Meta")


class Host:
    """A 0-dim tensor that is to stay on the CPU."""

    def __init__(self, tensor):
        self.tensor = tensor


class PlainQueue(Queue):
    def __init__(self):
        context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        super().__init__(cl.CommandQueue(context), self._contiguous, self._strided, lambda: None)

    def address(self, tensor):
        return tensor.untyped_storage().buffer.int_ptr + tensor.storage_offset() * tensor.itemsize

    def _contiguous(self, size, dtype):
        return self._strided(size, torch.empty(size, device="meta").stride(), dtype)

    def _strided(self, size, stride, dtype):
        tensor = torch.empty_strided(size, stride, dtype=dtype, device="meta")
        return self._holding(tensor, np.full(tensor.untyped_storage().nbytes(), 0xFF, np.uint8))

    def _holding(self, tensor, data):
        data = np.append(data, np.uint8(0))  # A buffer cannot be empty.
        tensor.untyped_storage().buffer = cl.Buffer(self.commands.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        return tensor

    def upload(self, whole):
        return self._holding(torch.empty_like(whole, device="meta"), whole.view(torch.uint8).numpy())

    def download(self, tensor):
        data = torch.empty(max(tensor.untyped_storage().nbytes(), tensor.itemsize), dtype=torch.uint8)
        if tensor.numel():
            cl.enqueue_copy(self.commands, data.numpy(), tensor.untyped_storage().buffer)
        self.raise_if_failed()
        return data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


queue = functools.cache(PlainQueue)


def placed(arguments, place):
    """The arguments on copies of their whole storages, which views of one go on sharing, and those copies."""
    storages = {}

    def move(value):
        if isinstance(value, Host):
            return value.tensor
        storage = value.untyped_storage()
        if storage not in storages:
            storages[storage] = place(torch.empty(0, dtype=value.dtype).set_(storage))
        return storages[storage].as_strided(value.shape, value.stride(), value.storage_offset())

    return tree_map_only((torch.Tensor, Host), move, arguments), list(storages.values())


def run(name, /, *args, **kwargs):
    """What the kernel returns, and afterwards holds in its arguments' storages."""
    (args, kwargs), storages = placed((args, kwargs), queue().upload)
    where = {"device": torch.device("meta")} if "device" in kwargs else {}
    result = planning.plan(queue(), Call(META, ops.get(name), args, kwargs | where))(*args, **kwargs | where)
    return tree_map_only(torch.Tensor, queue().download, (result, storages))


def check(name, /, *args, tolerance=None, same_strides=False, **kwargs):
    """The kernel returns what the CPU does, and writes the same memory and no other."""
    got = run(name, *args, **kwargs)
    (args, kwargs), storages = placed((args, kwargs), torch.clone)
    want = ops.get(name)(*args, **kwargs), storages
    limits = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    got, want = tree_leaves(got), tree_leaves(want)
    torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text: f"{name}: {text}", **limits)
    if same_strides:
        assert [s for s, n in zip(got[0].stride(), got[0].shape, strict=True) if n > 1] == [
            s for s, n in zip(want[0].stride(), want[0].shape, strict=True) if n > 1
        ]
