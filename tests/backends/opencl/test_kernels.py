"""The OpenCL kernels against the CPU. They run on whatever driver comes first, which in CI is PoCL."""

import ctypes
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import python, rand

pytest.importorskip("pyopencl")

import pyopencl as cl
from backends.opencl.buffers import Host, check, queue, run

from autoshim import ops
from autoshim.backends import messages
from autoshim.backends.dlprim import loader, sharing
from autoshim.backends.dlprim.kernels import planning, pointwise
from autoshim.errors import AutoshimError, Unservable

pytestmark = [pytest.mark.vulkan, pytest.mark.dlprim]  # One of CI's environments is enough.

SPECIAL = torch.tensor(
    [0, -0.0, 1, -1, 0.5, -2.5, 1.5, 3, 1e-6, -0.999, 0.1, 25, -90, 1e4, math.inf, -math.inf, math.nan]
)
FINITE = SPECIAL[:-3]
BIG = torch.tensor([0, 1, -1, 2, 7, -7, 63, 64, 2**40 + 1, -(2**35) - 3, 2**63 - 1])


def ints(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def strided(tensor):
    """The same values at an offset, with gaps, and with the axes reversed in memory."""
    order = list(reversed(range(tensor.dim())))
    room = torch.ones([*(2 * size + 1 for size in reversed(tensor.shape))], dtype=tensor.dtype).permute(order)
    return room[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def overload(family):
    """The functional one with the most tensors."""
    served = [op for op in ops.family(family) if op in planning.records() and op.functional is op]
    return max(served, key=lambda op: (len(op.tensor_inputs), -len(op.parameters)))


def arguments(op, values):
    """Every combination of the values for its tensors, and a number for each scalar that has no default."""
    axes, numbers = iter(range(4)), iter([-0.5, 2, 3] if values.is_floating_point() else [-1, 2, 3])
    for parameter in op.parameters:
        if "Tensor" in parameter.type:
            tensor = values.view(-1, *[1] * next(axes))
            yield tensor > 0 if parameter.name in ("mask", "condition") else tensor
        elif parameter.default is None and ("number" in parameter.type or parameter.type == "float"):
            yield next(numbers)


#: At an infinity or a NaN, the CPU's own result depends on its instruction set.
ONLY_FINITE = {"gelu", "gelu_backward", "hardtanh_backward"}
#: So does whether it rounds a product before adding it, which shows where the sum nearly cancels.
MAY_BE_FUSED = {"addcmul", "tanh_backward"}


@pytest.mark.parametrize("family", [*pointwise.PREDICATES, *pointwise.FOR_ANY_DTYPE, *pointwise.FOR_FLOATS])
def test_each_expression_on_special_floats(family):
    op, values = overload(family), FINITE if family in ONLY_FINITE else SPECIAL
    given = list(arguments(op, values[values != -0.999] if family in MAY_BE_FUSED else values))
    if family in ("masked_fill", "fill"):
        given[-1] = torch.tensor(math.inf)
    if family == "gelu_backward":  # The CPU's does not broadcast.
        given = [each.contiguous() for each in torch.broadcast_tensors(*given)]
    check(op.name, *given)


@pytest.mark.parametrize("family", [name for name in pointwise.FOR_INTEGERS if name not in ("div", "ceil", "trunc")])
def test_each_expression_on_large_integers(family):
    op = overload(family)
    check(op.name, *arguments(op, BIG[1:] if family in ("floor_divide", "remainder", "fmod") else BIG))


def tensors(seed):
    """More than one launch takes, at offsets, and from one element to more than a work-group takes."""
    return [(rand(2, *shape, seed=seed) + 1.5)[1] for shape in [(), (3, 4), (4096,), (9001,), *[(5,)] * 15]]


def attending(queries, shared=4):
    """Queries, keys and values."""
    return strided(rand(2, 4, queries, 8) / 8), rand(2, shared, 301, 8, seed=1), rand(2, shared, 301, 5, seed=2)


CALLS = {
    "add with alpha": ("add.Tensor", BIG, BIG[:, None], {"alpha": 3}),
    "add of bools": ("add.Tensor", BIG > 0, BIG[:, None] > 1),
    "int64 plus a large number": ("add.Tensor", BIG, 2**24 + 1),
    "integers times a float": ("mul.Tensor", BIG, 0.5),
    "a number that overflows float32": ("mul.Tensor", SPECIAL, 1e300),
    "a scalar on the host, first": ("div.Tensor", Host(torch.tensor(2.0, dtype=torch.float64)), SPECIAL),
    "true division of integers": ("div.Tensor", BIG, BIG[:, None]),
    "truncated division": ("div.Tensor_mode", BIG, BIG[1:, None], {"rounding_mode": "trunc"}),
    "floats into a float out": ("lt.Tensor_out", BIG, SPECIAL[:, None], {"out": strided(rand(17, 11))}),
    "uint8 wraps": ("sub.Tensor", rand(9, dtype=torch.uint8), 5),
    "not of a bool": ("bitwise_not", BIG > 0),
    "a square": ("pow.Tensor_Scalar", SPECIAL, 2),
    "a root": ("pow.Tensor_Scalar", SPECIAL, 0.5),
    "a power of a number": ("pow.Scalar", 10000.0, SPECIAL),
    "clamp from above": ("clamp", SPECIAL, None, 1),
    "the tanh gelu": ("gelu", FINITE, {"approximate": "tanh"}),
    "its slope": ("gelu_backward", rand(14), FINITE, {"approximate": "tanh"}),
    "fill of a view": ("fill_.Scalar", strided(BIG), 2.7),
    "erfinv": ("erfinv", torch.linspace(-0.999999, 0.999999, 999)),
    "rotary angles": ("sin", torch.arange(0, 130000, 7.0)),
    "to bool": ("_to_copy", SPECIAL, {"dtype": torch.bool}),
    "to uint8": ("_to_copy", FINITE, {"dtype": torch.uint8}),
    "a broadcast copy": ("copy_", strided(rand(3, 11)), BIG),
    "cat onto an empty cache": ("cat", [rand(0), strided(rand(2, 3, 4)), rand(2, 0, 4), rand(2, 1, 4, seed=1)], -2),
    "cat of two": ("cat", [strided(rand(2, 3, 4)), rand(2, 1, 4, seed=1)], 1),
    "cat of halves": ("cat", [rand(3, 8)[:, 4:], rand(3, 1).expand(3, 5)], -1),
    "cat promotes": ("cat", [BIG, FINITE]),
    "flip": ("flip", strided(rand(2, 3, 4)), [0, -1]),
    "tril": ("tril", strided(rand(2, 5, 4)), -1),
    "triu": ("triu", rand(2, 5, 4), 1),
    "arange past 2**24": ("arange.start_step", 2**40, 2**40 - 20, -3, {"device": torch.device("cpu")}),
    "arange from a start": ("arange.start", -3, 5, {"device": torch.device("cpu"), "dtype": torch.float32}),
    "arange to an end": ("arange", 5, {"device": torch.device("cpu")}),
    "linspace": ("linspace", -3, 1e4, 1001, {"device": torch.device("cpu")}),
    "linspace of one": ("linspace", 0.1, 5, 1, {"device": torch.device("cpu")}),
    "a step of Adam": ("_foreach_addcdiv_.ScalarList", *(tensors(seed) for seed in range(3)), [*range(-9, 10)]),
    "roots of a list": ("_foreach_sqrt", tensors(0)),
    "a list plus a number": ("_foreach_add_.Scalar", tensors(0), 1e-8),
    "a list less a list": ("_foreach_sub.List", tensors(0), tensors(1), {"alpha": 0.3}),
    "sum over two axes": ("sum.dim_IntList", strided(rand(3, 4, 70)), [0, -1], True),
    "sum of bools": ("sum", rand(1000, dtype=torch.bool)),
    "sum of int64": ("sum.dim_IntList", BIG.repeat(3, 1), [1]),
    "mean down long columns": ("mean.dim", rand(3000, 37) + 5, [0]),
    "mean of a long row": ("mean.dim", rand(300001) + 5, None),
    "prod": ("prod.dim_int", rand(5, 9) + 1, 1),
    "amax with a NaN": ("amax", torch.stack([SPECIAL, SPECIAL.nan_to_num(-1)]), [1]),
    "amin of int64": ("amin", BIG.repeat(3, 1), [1]),
    "max with a NaN": ("max.dim", torch.stack([SPECIAL, SPECIAL.nan_to_num(-1), SPECIAL.nan_to_num() * 0]), 1),
    "argmax of a masked row": ("argmax", torch.full((2, 40), -math.inf), -1),
    "argmin takes the first of equals": ("argmin", ints(9, 70000).float()),
    "any": ("any.dim", ints(9, 40, 5) == 0, 1),
    "all": ("all.dim", ints(9, 40, 5) != 0, 1),
    "norm": ("linalg_vector_norm", rand(7, 50), 2, [1]),
    "max norm": ("linalg_vector_norm", rand(7, 50), math.inf, [1]),
    "cumsum of a long row": ("cumsum", rand(2, 200003) + 1, 1),
    "cumsum past an infinity": ("cumsum", SPECIAL.repeat(40, 1).T.contiguous().T, 0),
    "cumsum of a mask": ("cumsum", rand(3, 300, dtype=torch.bool), -1),
    "cumprod": ("cumprod", strided(rand(40, 3) / 9 + 1), 0),
    "a row times a weight": ("mm", rand(1, 300) / 4, rand(70, 300, seed=1).T),
    "a weight times columns": ("mm", rand(70, 30), strided(rand(30, 2, seed=1))),
    "one query's attention": ("bmm", rand(3, 1, 50), rand(1, 50, 64, seed=1).expand(3, 50, 64)),
    "int64 mm": ("mm", BIG.repeat(6, 1), ints(9, 11, 6)),
    "addmm": ("addmm", rand(7), rand(3, 9), rand(9, 7, seed=1), {"beta": 0.5, "alpha": 2}),
    "addmm leaves out a NaN": ("addmm", torch.full((7,), math.nan), rand(3, 9), rand(9, 7, seed=1), {"beta": 0}),
    "linear of a token": ("linear", strided(rand(2, 1, 300)) / 4, rand(70, 300, seed=1), rand(70)),
    "linear of a batch": ("linear", rand(11, 1, 64) / 4, rand(70, 64, seed=1), rand(70)),
    "linear at an odd offset": ("linear", rand(705)[1:].view(11, 1, 64) / 4, rand(70, 64, seed=1), rand(70)),
    "linear of a vector": ("linear", rand(9), strided(rand(5, 9, seed=1))),
    "attention": ("scaled_dot_product_attention", *attending(1), {"scale": 30.0}),
    "causal attention": ("scaled_dot_product_attention", *attending(3), None, 0.0, True),
    "attention with a bias": ("scaled_dot_product_attention", *attending(2), rand(4, 1, 301) * 9),
    "attention with shared heads, and a query that sees nothing": (
        "scaled_dot_product_attention",
        *attending(2, shared=2),
        rand(2, 1, 2, 301) > torch.tensor([[0], [1]]),
        {"enable_gqa": True},
    ),
    "softmax": ("_softmax", rand(3, 5000) * 90, 1, False),
    "softmax of special values": ("_softmax", torch.cartesian_prod(SPECIAL, SPECIAL), -1, False),
    "softmax of a masked row": ("_safe_softmax", torch.tensor([[-math.inf, -math.inf], [1, -math.inf]]), 1),
    "log_softmax down a matrix": ("_log_softmax", rand(30, 7) * 90, 0, False),
    "softmax backward": ("_softmax_backward_data", rand(3, 50), rand(3, 50, seed=1), 1, torch.float32),
    "log_softmax backward": ("_log_softmax_backward_data", rand(3, 50), rand(3, 50, seed=1), 1, torch.float32),
    "layer norm": ("native_layer_norm", strided(rand(2, 3, 70)), [70], rand(70), rand(70, seed=1), 1e-5),
    "batch norm in training": ("native_batch_norm", rand(4, 3, 5, 90), *rand(4, 3).abs(), True, 0.1, 1e-5),
    "batch norm of long channels": ("native_batch_norm", rand(3, 2, 9001) + 2, *rand(4, 2).abs(), True, 0.1, 1e-5),
    "batch norm without state": ("native_batch_norm", rand(4, 3, 5), None, None, None, None, True, 0.1, 1e-5),
    "batch norm in inference": ("native_batch_norm", rand(4, 3, 5, 6), *rand(4, 3).abs(), False, 0.1, 1e-5),
    "group norm": ("native_group_norm", rand(2, 6, 4, 5), rand(6), rand(6, seed=1), 2, 6, 20, 3, 1e-5),
    "sort of special values": ("sort.stable", SPECIAL.repeat(2, 70), {"stable": True}),
    "a descending sort": ("sort.stable", SPECIAL.repeat(2, 70), {"stable": True, "descending": True}),
    "sort of int64": ("sort.stable", strided(ints(50, 700, 2) + 2**40), {"stable": True, "dim": 0}),
    "topk": ("topk", torch.randperm(2000).view(2, -1).float(), 5),
    "gather": ("gather", strided(rand(4, 5, 6)), 1, ints(5, 3, 7, 6)),
    "an embedding": ("index_select", rand(50, 8), 0, ints(50, 9).int()),
    "subscripts apart": ("index.Tensor", rand(4, 5, 6), [ints(4, 3, 1) - 4, None, ints(6, 2)]),
    "subscripts together": ("index.Tensor", strided(rand(4, 5, 6)), [None, ints(5, 3, 1), ints(6, 2) - 3]),
    "a token into a cache": ("index_copy_", strided(rand(2, 9, 4)), 1, torch.tensor([3]), rand(2, 1, 4, seed=1)),
    "the last of a scatter wins": ("scatter.src", rand(4, 5), 1, ints(5, 3, 600), rand(4, 601, seed=1)),
    "the last row wins": ("_index_put_impl_", rand(4, 5, 6), [None, ints(5, 9, 1), ints(6, 8) - 3], rand(4, 9, 8)),
    "a number by subscript": ("_index_put_impl_", rand(4, 5), [ints(4, 2)], Host(torch.tensor(2.0))),
    "one-hot": ("scatter_.value", torch.zeros(4, 5), 1, ints(5, 4, 1), 1),
    "index_fill": ("index_fill.int_Scalar", rand(4, 5), 1, torch.tensor([-1, 2]), -math.inf),
    "scatter_add": ("scatter_add", strided(rand(4, 5)), 1, ints(5, 3, 600), ints(9, 4, 601).float()),
    "index_add": ("index_add_", ints(9, 3, 7, 2), 1, ints(6, 300), ints(2**40, 3, 300, 2), {"alpha": 2}),
    "an embedding's gradient": ("embedding_dense_backward", strided(rand(2, 30, 4)), ints(9, 2, 30), 11, 3, False),
    "one scaled by frequency": ("embedding_dense_backward", rand(60, 4), ints(9, 60), 11, -1, True),
}


def split(call):
    return (call[:-1], call[-1]) if isinstance(call[-1], dict) else (call, {})


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_cpus_result(name):
    args, kwargs = split(CALLS[name])
    check(*args, **kwargs)


def test_the_norms_gradients():
    x, grad, weight = rand(6, 3, 70), strided(rand(6, 3, 70, seed=1)), rand(70, seed=2)
    _, mean, rstd = torch.native_layer_norm(x, [70], weight, weight, 1e-5)
    check("native_layer_norm_backward", grad, x, [70], mean, rstd, weight, weight, [True] * 3)
    _, mean, rstd = torch.native_batch_norm(x, weight[:3], None, None, None, True, 0.1, 1e-5)
    check("native_batch_norm_backward", grad, x, weight[:3], None, None, mean, rstd, True, 1e-5, [True] * 3)
    x, grad = rand(3, 2, 9001), rand(3, 2, 9001, seed=1) + 1
    _, mean, rstd = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    check("native_batch_norm_backward", grad + x, x, weight[:2], None, None, mean, rstd, True, 1e-5, [True] * 3)


@pytest.mark.parametrize(
    ("filters", "window", "stride", "padding", "dilation"),
    [(70, (7, 5), [2, 1], [3, 0], [1, 2]), (5, (3, 3), [1, 1], [1, 1], [1, 1]), (64, (1, 1), [2, 2], [0, 0], [1, 1])],
)
def test_a_filters_gradient(filters, window, stride, padding, dilation, monkeypatch):
    monkeypatch.setattr(queue(), "compute_units", 64)
    x, weight = rand(5, 3, 23, 29, dtype=torch.int64).float(), rand(filters, 3, *window).requires_grad_()
    result = torch.conv2d(x, weight, None, stride, padding, dilation)
    grad = rand(*result.shape, dtype=torch.int64, seed=1).float()  # Whole numbers add up exactly, in any order.
    options = stride, padding, dilation, False, [0, 0], 1, [False, True, False]
    (_, got, _), _ = run("convolution_backward_overrideable", grad, x, weight.detach(), *options)
    assert torch.equal(got, torch.autograd.grad(result, weight, grad)[0])


@pytest.mark.parametrize(
    ("dtype", "layout", "window", "stride", "padding", "dilation"),
    [
        (torch.float32, torch.channels_last, (7, 7), [1, 1], [3, 3], [1, 1]),
        (torch.bfloat16, torch.contiguous_format, (3, 2), [2, 3], [0, 2], [2, 1]),
    ],
)
def test_a_depthwise_convolution_and_its_gradients(dtype, layout, window, stride, padding, dilation):
    x = (ints(5, 3, 6, 23, 19) - 2.0).contiguous(memory_format=layout)
    inputs = [each.requires_grad_() for each in (x, ints(5, 6, 1, *window) - 2.0, ints(5, 6) - 2.0)]
    want = torch.conv2d(*inputs, stride, padding, dilation, 6)
    grad = torch.empty_like(want).copy_(ints(3, *want.shape, seed=1) - 1)
    given, options = (
        [each.detach().to(dtype) for each in (grad, *inputs)],
        (stride, padding, dilation, False, [0, 0], 6),
    )
    got = run("convolution_overrideable", *given[1:], *options)[0]
    assert torch.equal(got, want.to(dtype)) and got.stride() == want.stride()
    got = run("convolution_backward_overrideable", *given[:3], *options, [True] * 3)[0]
    assert all(map(torch.equal, got, (each.to(dtype) for each in torch.autograd.grad(want, inputs, grad))))


@pytest.mark.parametrize(
    ("dtype", "units", "height", "depth", "width"),
    [(torch.float32, 64, 70, 1003, 65), (torch.bfloat16, 1, 257, 90, 260), (torch.float16, 1, 100, 300, 50)],
    ids=["in shares", "large tiles", "small tiles"],
)
def test_a_product_in_tiles(dtype, units, height, depth, width, monkeypatch):
    monkeypatch.setattr(queue(), "compute_units", units)
    first, second = (ints(3, 2, height, depth) - 1).to(dtype), (ints(3, 2, width, depth, seed=1) - 1).to(dtype).mT
    check("addmm", ints(9, width).to(dtype), first[1], second[1], alpha=2, tolerance=0)
    check("bmm", first.mT.contiguous().mT, second.contiguous(), tolerance=0)


@pytest.mark.parametrize("reduction", [0, 1, 2], ids=["none", "mean", "sum"])
@pytest.mark.parametrize("name", ["nll_loss", "nll_loss2d"])
def test_a_classifiers_loss_and_its_gradient(name, reduction):
    is_plain = name == "nll_loss"
    scores = strided(rand(300, 7)) if is_plain else rand(2, 7, 3, 4)
    target, weight = ints(7, len(scores), *scores.shape[2:]), None if is_plain else strided(rand(7) + 1)
    scores[:, 2] = -math.inf  # An ignored class counts for nothing, whatever its score.
    check(f"{name}_forward", scores, target, weight, reduction, 2)
    loss, total = ops.get(f"{name}_forward")(scores, target, weight, reduction, 2)
    check(f"{name}_backward", rand(*loss.shape), scores, target, weight, reduction, 2, total)


def test_a_small_variance_beside_a_large_mean_keeps_its_digits():
    x = rand(4, 3, 70) + 1000
    want = torch.nn.functional.layer_norm(x.double(), [70]).float()
    (got, *_), _ = run("native_layer_norm", strided(x), [70], torch.ones(70), torch.zeros(70), 1e-5)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


@st.composite
def layouts(draw):
    """Two tensors that broadcast, each permuted, and perhaps with gaps or expanded."""
    shape = draw(st.lists(st.integers(1, 4), max_size=5))

    def one(seed):
        sizes = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) * seed :]]
        order = draw(st.permutations(range(len(sizes))))
        tensor = rand(*(sizes[dim] for dim in order), seed=seed).permute([order.index(d) for d in range(len(sizes))])
        return draw(st.sampled_from([tensor, strided(tensor), tensor.expand(shape)]))

    return one(0), one(1)


@given(layouts())
@example((strided(rand(1, 2, 1, 1, 1)), rand(4).as_strided((2, 2, 1, 1), (1, 2, 4, 2))))
def test_any_layouts_give_the_cpus_values_and_strides(tensors):
    check("mul.Tensor", *tensors, same_strides=True)
    check("clone", tensors[0], same_strides=True)


def test_an_operand_that_overlaps_the_destination_is_read_first():
    x = torch.arange(3000.0).view(3, -1)
    (got, _), want = run("add_.Tensor", x[:, 1:], x[:, :-1]), x[:, 1:] + x[:, :-1]
    assert torch.equal(got, want)


def test_a_quotient_of_equals_is_one():
    x = rand(100000) * 1e3
    assert (run("div.Tensor", x, x.clone())[0] == 1).all()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (("index_select", rand(50, 8), 0, torch.tensor([0, 50, 1], dtype=torch.int32)), IndexError),
        (("gather", rand(4, 5, 6), 1, ints(5, 3, 7, 6) - 2**40), RuntimeError),
        (("scatter_.value", rand(4, 5), 1, ints(5, 4, 1) + 5, 1), RuntimeError),
        (("index_add_", ints(9, 3, 7, 2), 1, ints(9, 300) - 1, ints(9, 3, 300, 2)), IndexError),
        (("nll_loss_forward", strided(rand(300, 7)), ints(8, 300), None, 1, -100), IndexError),
        (("remainder.Tensor", BIG, BIG[:, None]), RuntimeError),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_bad_data_raises_at_the_next_download_and_only_once(call, error):
    with pytest.raises(error, match=r"(out of range|ZeroDivisionError).*next copy to the host") as raised:
        run(*call)
    assert isinstance(raised.value, AutoshimError)  # Which no route retries.
    check("sin", SPECIAL)


@pytest.mark.parametrize(
    "call",
    [
        ("add.Tensor", rand(3), rand(4)),
        ("add_.Tensor", rand(3), rand(2, 3)),
        ("add_.Tensor", BIG, 0.5),
        ("add_.Tensor", rand(1).expand(3), rand(3)),
        ("sub.Tensor", BIG > 0, BIG > 0),
        ("fill_.Scalar", rand(3, dtype=torch.int8), 300),
        ("cat", [rand(2, 3), rand(2, 4)]),
        ("sum.dim_IntList", rand(2, 3), [0, 0]),
        ("mean.dim", BIG, [0]),
        ("mm", rand(1, 3), rand(4, 2)),
        ("gather", rand(2, 3), 1, ints(3, 4, 3)),
        ("index_select", rand(2, 3), 2, ints(2, 3)),
        ("index.Tensor", rand(2, 3), [ints(2, 3), ints(2, 4)]),
        ("index_copy_", rand(2, 3), 0, ints(2, 1), rand(1, 4)),
        ("scatter_.value", rand(2, 3, dtype=torch.int8), 0, ints(2, 1, 1), 300),
        ("topk", rand(3), 4),
        ("linear", rand(1, 3), rand(2, 4)),
        ("scaled_dot_product_attention", *attending(1, shared=2)),
        ("scaled_dot_product_attention", *attending(1), rand(2, 300)),
        ("nll_loss_forward", rand(2, 3), ints(3, 4), None, 1, -100),
        ("_foreach_add_.List", [rand(2)], [rand(3)]),
        ("_foreach_mul_.ScalarList", [rand(2)], [1, 2]),
        ("native_layer_norm", rand(2, 3), [2], None, None, 1e-5),
    ],
    ids=lambda call: call[0],
)
def test_what_the_cpu_refuses_is_left_to_it(call):
    with pytest.raises((RuntimeError, IndexError)):
        ops.get(call[0])(*call[1:])
    with pytest.raises(Unservable):
        run(*call)


def test_a_growing_cache_compiles_nothing(monkeypatch):
    def step(length):
        check("cat", [rand(2, length, 4), rand(2, 1, 4)], 1)
        check("_softmax", rand(3, length), 1, False)

    step(5)
    monkeypatch.delattr(cl, "Program")
    for length in (6, 7, 300):
        step(length)


def test_a_device_with_small_limits_gives_the_same_results():
    chosen = "mean_long_row or attention_bias or linear_batch or Adam"
    code = "import sys, pytest; failed = pytest.main(sys.argv[1:]); from backends.opencl.buffers import queue"
    arguments = "-q", f"{__file__}::test_a_call_gives_the_cpus_result", "-k", chosen.replace("_", " and ")
    result = python(
        "-c", f"{code}; print(int(failed), queue().group_size)", *arguments, env={"POCL_MAX_WORK_GROUP_SIZE": "12"}
    )
    is_pocl = queue().commands.device.platform.name == "Portable Computing Language"
    assert result.stdout.split()[-2:] == ["0", "8" if is_pocl else str(queue().group_size)], result.stdout


def test_the_loader_lists_the_device_with_its_name_and_memory():
    device = queue().commands.device
    found = next(each for each in loader.devices() if each.name == device.name.strip())
    assert found[1:] == (device.global_mem_size, device.type == cl.device_type.CPU)


@pytest.mark.parametrize("text", ["clCreateBuffer", "clEnqueueNDRangeKernel failed: OUT_OF_RESOURCES"])
def test_the_drivers_words_for_a_full_device_are_known(text):
    assert messages.find(f"RuntimeError: {text}", "dlprim").out_of_memory


def test_a_queue_is_found_through_the_loaders_table_of_a_version_2_driver():
    Finish, calls = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p), []
    finish = Finish(lambda queue: calls.append(queue) or 0)
    own, loaders = (ctypes.c_size_t * 48)(0x4F50454E434C3331), (ctypes.c_size_t * 48)()
    loaders[47] = address = ctypes.cast(finish, ctypes.c_void_p).value
    buffer = (ctypes.c_size_t * 2)(*map(ctypes.addressof, (own, loaders)))
    assert sharing.finished_queues(ctypes.addressof(buffer), lambda: Finish(loaders[47])(1234)) == {1234}
    assert (calls, loaders[47], own[47]) == ([1234], address, 0)


def test_a_buffer_that_is_older_than_a_version_2_loader_is_refused(monkeypatch):
    table = ctypes.addressof(own := ctypes.c_size_t(0x4F50454E434C3331))
    buffer, platform = (ctypes.c_size_t * 2)(table, 0), (ctypes.c_size_t * 2)(table, ctypes.addressof(own))
    monkeypatch.setattr(sharing, "platforms", lambda: [ctypes.addressof(platform)])
    with pytest.raises(Unservable, match="before the first tensor"):
        sharing.command_queue(ctypes.addressof(buffer), lambda: None)


def test_the_queue_that_another_library_waits_for_is_found():
    theirs = cl.CommandQueue(queue().commands.context)
    assert sharing.command_queue(queue().failure.int_ptr, theirs.finish) == theirs != queue().commands
    with pytest.raises(Unservable, match="not found"):
        sharing.command_queue(queue().failure.int_ptr, lambda: None)
