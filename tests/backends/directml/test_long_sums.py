"""A long float16 sum in a product or a convolution is rounded once. DirectML alone would round each of its parts."""

import pytest
import torch
import torch.nn.functional as F
from support import device_traffic, rand

import autoshim

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

TURNS = 6  # Enough for a call to take its shortcut, and then to be recorded and replayed.


def cancelling(*shape, dim):
    """Whole numbers whose halves along `dim` nearly cancel. Times `large`, each half's sum overflows float16."""
    signs = torch.ones(shape).movedim(dim, 0)
    signs[len(signs) // 2 :] = -1
    return (signs.movedim(0, dim) * 64 + (rand(*shape) * 1.1).trunc()).contiguous()


def large(*shape):
    return 64 + (rand(*shape, seed=1) * 1.1).trunc()


def assert_rounded_once(device, function, *inputs):
    """The inputs are whole numbers whose sums float32 holds exactly, so their order does not matter."""
    want = function(*(each.double() for each in inputs)).half()
    assert want.isfinite().all()
    moved = [each.half().to(device) for each in inputs]
    with autoshim.profile(max_cpu_calls=0):
        results = [function(*moved) for _ in range(TURNS)]
    for got in results:
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)


def gradient(function, of, grad):
    return torch.autograd.grad(function(of := of.detach().requires_grad_()), of, grad)[0]


#: Each computes `x @ weight.T`.
PRODUCTS = {
    "mm": lambda x, w: x.mm(w.t().contiguous()),
    "mm into out": lambda x, w: torch.mm(x, w.t(), out=x.new_empty(len(x), len(w))),
    "linear": F.linear,
    "linear of a vector": lambda x, w: F.linear(x[0], w),
    "linear of one sequence": lambda x, w: F.linear(x[None], w),
    "linear of a batch": lambda x, w: F.linear(x.repeat(2, 1, 1), w),
    "linear into out": lambda x, w: torch.ops.aten.linear.out(x, w, out=x.new_empty(len(x), len(w))),
    "linear of a batch into out": lambda x, w: torch.ops.aten.linear.out(
        x.repeat(2, 1, 1), w, out=x.new_empty(2, len(x), len(w))
    ),
    "linear's gradient": lambda x, w: gradient(lambda y: F.linear(y, w.t()), x.new_ones(len(x), len(w)), x),
    "addmm that ignores its addend": lambda x, w: torch.addmm(x[0, 0], x, w.t(), beta=0),
    "bmm of one matrix": lambda x, w: x[None].bmm(w.t()[None]),
    "bmm": lambda x, w: x.repeat(2, 1, 1).bmm(w.t().repeat(2, 1, 1)),
    "einsum": lambda x, w: torch.einsum("ik,jk->ij", x, w),
    "conv1d": lambda x, w: F.conv1d(x.t()[None], w[..., None]),
}


@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 256, 1), (1, 1024, 64), (3, 514, 5), (64, 512, 16)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product(name, rows, terms, columns, device):
    assert_rounded_once(device, PRODUCTS[name], cancelling(rows, terms, dim=1), large(columns, terms))


def test_the_scores_of_one_head(device):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, scale=1)

    assert_rounded_once(device, attend, cancelling(1, 2, 512, dim=2), large(1, 1, 512), large(1, 1, 4))


#: The image's shape, the weight's, and the options.
CONVOLUTIONS = {
    "padded": ((2, 128, 4, 4), (16, 128, 3, 3), {"padding": 1}),
    "one image": ((1, 128, 4, 5), (16, 128, 3, 2), {}),
    "pointwise": ((2, 512, 3, 3), (8, 512, 1, 1), {}),
    "uneven": ((2, 128, 7, 6), (16, 128, 3, 2), {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)}),
    "one pixel": ((1, 128, 3, 3), (4, 128, 3, 3), {"stride": 3, "padding": 1}),
    "many pixels": ((1, 64, 12, 12), (2, 64, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name, device):
    image, weight, options = CONVOLUTIONS[name]
    inputs = cancelling(*image, dim=1), large(*weight), large(weight[0])
    assert_rounded_once(device, lambda *each: F.conv2d(*each, **options), *inputs)
    assert_rounded_once(device, lambda x, w, _: F.conv2d(x[..., 1:].mT, w.mT, **options | {"padding": 2}), *inputs)


def test_a_grouped_convolution(device):
    inputs = large(1, 256, 4, 4), cancelling(4, 128, 3, 3, dim=1)
    assert_rounded_once(device, lambda x, w: F.conv2d(x, w, groups=2), *inputs)


def test_a_transposed_convolution(device):
    assert_rounded_once(device, F.conv_transpose2d, cancelling(1, 256, 3, 3, dim=1), large(256, 4, 3, 3))


def test_a_3d_convolution(device):
    assert_rounded_once(device, F.conv3d, cancelling(1, 64, 3, 3, 3, dim=1), large(4, 64, 2, 2, 2))


def test_the_gradients_of_a_convolution(device):
    def of_image(x, w, grad):
        return gradient(lambda x: F.conv2d(x, w), x, grad)

    def of_weight(x, w, grad):
        return gradient(lambda w: F.conv2d(x, w), w, grad)

    assert_rounded_once(device, of_image, large(1, 4, 4, 4), large(256, 4, 3, 3), cancelling(1, 256, 2, 2, dim=1))
    assert_rounded_once(device, of_weight, large(1, 4, 34, 34), large(4, 4, 3, 3), cancelling(1, 4, 32, 32, dim=2))


@pytest.mark.parametrize(
    ("function", "shapes"), [(F.linear, [(1, 1, 1024), (256, 1024)]), (F.conv2d, [(2, 256, 4, 4), (128, 256, 3, 3)])]
)
def test_a_large_weight_is_not_copied(function, shapes, device):
    x, weight = (large(*shape).half().to(device) for shape in shapes)
    for _ in range(TURNS):
        with device_traffic() as spent:
            function(x, weight)
    assert spent["bytes_bound"] < 1.5 * weight.nbytes
