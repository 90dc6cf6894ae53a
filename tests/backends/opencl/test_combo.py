"""Independent launches as one OpenCL kernel, against the same calls on the CPU."""

import pytest
import torch
from support import rand
from torch.utils._pytree import tree_map_only

pytest.importorskip("pyopencl")

from backends.opencl.buffers import META, placed, queue

from autoshim import ops
from autoshim._torch import door
from autoshim.backends.dlprim.kernels import combo, planning
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.recording.steps import Kind, Layout, Step, Value

pytestmark = [pytest.mark.vulkan, pytest.mark.dlprim]


class Launches:
    """Lists the launches of ops without making them. The real recorder needs a backend."""

    def __init__(self):
        self.steps, self.owners = [], {}

    def __call__(self, name, *args):
        run = planning.plan(queue(), Call(META, ops.get(name), args, {}))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(door.this_thread, "recorder", self)
            return run(*args)

    def launch(self, kernel, op_name, args, kwargs):
        if op_name:
            return kernel(*args, **kwargs)
        return self.steps.append(Step(Kind.LAUNCH, kernel, tree_map_only(torch.Tensor, self.value, args), {}, None))

    def value(self, tensor):
        value = Value(0, Kind.VIEW, Layout(tensor.shape, (), tensor.dtype, tensor.storage_offset(), 1), tensor.device)
        value.constant = tensor
        value.base = self.owners.setdefault(tensor.untyped_storage(), value)
        return value

    def replay(self):
        steps = list(combo.combine(self.steps))
        for step in steps:
            step.kernel(*tree_map_only(Value, lambda each: each.constant, step.args))
        return len(steps)


def projections(run, x, weights, bias):
    wide = run("mul.Tensor", x, 0.5)
    query, key = run("linear", wide, weights[0], bias), run("linear", wide, weights[1, 1:], None)
    return run("silu", query), run("sum.dim_IntList", key, [1]), run("neg", bias)


def two_products(run, x, first, second):
    return run("linear", x, first, None), run("linear", x, second, None)


def writes_between_reads(run, x, y):
    before = run("neg", x[1])
    run("add_.Tensor", x[1:], 2)
    run("mul_.Tensor", y, 3)
    run("mul_.Tensor", x[:2], 5)
    return before, run("neg", x), run("abs", y)


def a_cache(run, keys, values, new, place):
    run("index_copy_", keys, 1, place, new)
    run("index_copy_", values, 1, place, run("neg", new))
    return keys, values


def more_than_one_kernel_takes(run, x):
    return [run("add.Tensor", x, number) for number in range(6)]


PROGRAMS = {
    projections: (4, rand(2, 8).half(), rand(2, 300, 8).half(), rand(300).half()),
    two_products: (1, rand(2, 32), rand(8, 32, seed=1), rand(8, 32, seed=2)),
    writes_between_reads: (4, rand(3, 700), rand(5)),
    a_cache: (2, rand(2, 5, 3), rand(2, 5, 3, seed=1), rand(2, 1, 3), torch.tensor([3])),
    more_than_one_kernel_takes: (2, rand(3)),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_fewer_launches_give_the_cpus_results(program):
    count, *inputs = PROGRAMS[program]
    got = program(launches := Launches(), *placed(inputs, queue().upload)[0])
    assert launches.replay() == count < len(launches.steps)
    want = program(lambda name, *args: ops.get(name)(*args), *map(torch.clone, inputs))
    torch.testing.assert_close(tree_map_only(torch.Tensor, queue().download, got), want)


def test_launches_stay_apart_if_the_device_cannot_run_their_kernel(monkeypatch):
    def refuse(*_):
        raise Unservable

    inputs = PROGRAMS[two_products][1:]
    got = two_products(launches := Launches(), *placed(inputs, queue().upload)[0])
    monkeypatch.setattr(queue(), "build", refuse)
    assert launches.replay() == 2
    torch.testing.assert_close(queue().download(got[1]), inputs[0] @ inputs[2].T)


def test_an_index_out_of_range_raises():
    *tensors, place = PROGRAMS[a_cache][1:]
    keys, _ = a_cache(launches := Launches(), *placed([*tensors, place + 2], queue().upload)[0])
    launches.replay()
    with pytest.raises(IndexError):
        queue().download(keys)
