"""Chains of ops as one OpenCL kernel, against the same calls on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import rand
from torch.utils._pytree import tree_map_only

pytest.importorskip("pyopencl")

from backends.opencl.buffers import placed, queue
from backends.opencl.test_kernels import SPECIAL, strided

from autoshim.backends.dlprim.kernels import fused
from autoshim.errors import Unservable

pytestmark = [pytest.mark.vulkan, pytest.mark.dlprim]


def rms_norm(x, residual, weight):
    total = x + residual
    wide = total.to(torch.float32)
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x, first, second, cos, sin):
    return (x * cos + torch.cat((-second, first), -1) * sin,)


def softmax_down(x):
    weights = (x - (top := x.amax((0, 2), keepdim=True))).exp()
    return weights / weights.sum((0, 2), keepdim=True), top


def halves(x):
    return x, x[..., :4], x[..., 4:]


CHAINS = {
    "a norm": (rms_norm, *(rand(*shape, seed=n).bfloat16() for n, shape in enumerate([(3, 2, 70), (2, 70), (70,)]))),
    "a rotation": (rotary, *halves(strided(rand(2, 3, 5, 8)).half()), *rand(2, 1, 5, 8, seed=1).half()),
    "two reductions": (softmax_down, strided(rand(9, 4, 30)) * 9),
    "dtypes and numbers": (
        lambda x, n, k: (torch.where((x > 0.1) & (n != k), F.silu(x) * n, -1), x.float(), x.half() * 1e4),
        *(SPECIAL, torch.arange(3)[:, None], 2),
    ),
}


def planned(function, *inputs):
    inputs, _ = placed(inputs, queue().upload)
    return fused.plan(queue(), function, inputs, lambda op: True), inputs


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_launch_with_the_cpus_results(name, monkeypatch):
    launches, enqueuer = [], queue().enqueuer

    def counting(*kernel):
        return lambda *arguments: (launches.append(kernel), enqueuer(*kernel)(*arguments))

    monkeypatch.setattr(queue(), "enqueuer", counting)
    function, *inputs = CHAINS[name]
    run, moved = planned(function, *inputs)
    got, want = tree_map_only(torch.Tensor, queue().download, run(*moved)), function(*inputs)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert len(launches) == 1


def test_an_input_that_is_returned_stays_the_same_tensor():
    run, (x,) = planned(lambda x: (x.float(), x.sin()), SPECIAL)
    assert run(x)[0] is x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum(0, keepdim=True) + x.sum(1, keepdim=True),),
        lambda x: (x.sum(0) + 1,),
        lambda x: (x.add(1).mul_(2),),
        lambda x: (x.add(1).T * 2,),
        lambda x: (x.long() // x.long(),),
        lambda x: (part := x + 1, torch.cat([part, x], 1)),
        lambda x: (torch.cat([x.sum(1, keepdim=True), x], 1),),
        lambda x: (x * torch.tensor(2.0) + 1,),
    ],
)
def test_what_one_kernel_cannot_compute_is_declined(function):
    with pytest.raises(Unservable):
        planned(function, rand(3, 4))
