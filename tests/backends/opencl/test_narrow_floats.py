"""The OpenCL kernels on float16 and bfloat16, which they read and write in two bytes."""

import math

import pytest
import torch
from support import rand
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("pyopencl")

from backends.opencl.buffers import Host, check, run
from backends.opencl.test_kernels import CALLS, SPECIAL, split

from autoshim import ops

pytestmark = [pytest.mark.vulkan, pytest.mark.dlprim]

DTYPES = torch.float16, torch.bfloat16


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_value_is_read_exactly_and_copied_bit_for_bit(dtype):
    values = every_value(dtype)
    assert_equal(run("_to_copy", values, dtype=torch.float32)[0], values.float())
    assert_equal(run("clone", values)[0].view(torch.int16), values.view(torch.int16))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tie_and_its_neighbours_round_as_on_the_cpu(dtype):
    exact = every_value(dtype).double().sort().values
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.tensor([65520.0, 3.3961775e38, 3.4e38])]).float()
    values = torch.cat([ties, *(ties.nextafter(torch.tensor(end)) for end in (math.inf, -math.inf))])
    assert_equal(run("_to_copy", values, dtype=dtype)[0], values.to(dtype))


@pytest.mark.parametrize(
    "call",
    [
        ("eq.Scalar", torch.tensor([0.1, 0.3, 2049.0]).half(), 0.1),
        ("mul.Tensor", SPECIAL.half() / 1000, 1e5),
        ("add.Tensor", SPECIAL.bfloat16(), SPECIAL.half()[:, None]),
        ("lt.Tensor", torch.tensor([256.0, 258]).bfloat16(), torch.tensor([257, 259])),
        ("mul.Tensor", SPECIAL, Host(torch.tensor(0.3).bfloat16())),
        ("nan_to_num", SPECIAL.half()),
        ("masked_fill_.Scalar", SPECIAL.bfloat16(), SPECIAL > 0, torch.finfo(torch.bfloat16).min),
        ("sum.dim_IntList", torch.ones(70000).bfloat16(), [0]),
        ("mean.dim", torch.full((2, 4096), 60000.0).half(), [1]),
        ("_to_copy", SPECIAL[:-3].half(), {"dtype": torch.int64}),
    ],
    ids=lambda call: call[0],
)
def test_numbers_and_other_dtypes_are_converted_as_on_the_cpu(call):
    args, kwargs = split(call)
    check(*args, **kwargs, tolerance=0)


NAMES = [
    *("the tanh gelu", "cat of two", "flip", "tril", "max with a NaN", "norm", "cumprod", "addmm", "linear of a token"),
    *("linear of a batch", "a weight times columns", "attention with a bias", "softmax backward", "layer norm"),
    *("log_softmax down a matrix", "batch norm in training", "sort of special values", "an embedding", "one-hot"),
    *("the last row wins", "an embedding's gradient"),
]


@pytest.mark.parametrize(("name", "dtype"), [(name, DTYPES[at % 2]) for at, name in enumerate(NAMES)])
def test_a_call_is_computed_in_float32_and_rounded_once(name, dtype):
    def converted(values, source, target):
        values = tree_map_only(torch.dtype, lambda each: target if each == source else each, values)
        return tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x.clone(), values)

    (op, *args), kwargs = converted(split(CALLS[name]), torch.float32, dtype)
    got = run(op, *args, **kwargs)[0]
    args, kwargs = converted((args, kwargs), dtype, torch.float32)
    want = converted(ops.get(op)(*args, **kwargs), torch.float32, dtype)
    torch.testing.assert_close(
        tree_leaves(got), tree_leaves(want), rtol=torch.finfo(dtype).eps, atol=1e-5, equal_nan=True
    )


def test_norms_take_float32_parameters_beside_a_narrow_input():
    x, weight = rand(4, 3, 70).bfloat16(), rand(70)
    check("native_batch_norm", x, *rand(4, 3).abs(), True, 0.1, 1e-5)
    _, mean, rstd = torch.native_layer_norm(x, [70], weight, weight, 1e-5)
    (got, _), wide = run("native_layer_norm_backward", x, x, [70], mean, rstd, weight, weight, [True] * 3), x.float()
    of_x, *others = ops.get("native_layer_norm_backward")(wide, wide, [70], mean, rstd, weight, weight, [True] * 3)
    torch.testing.assert_close(got, (of_x.bfloat16(), *others))
