"""float16 results are rounded once, so that neither a large term nor one that cancels is lost on the way."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

TURNS = 6  # Enough for a call to take its shortcut, and then to be recorded and replayed.
EVERY_HALF = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16)


@pytest.mark.parametrize("scores", [(2, 2, 4, 8), (2, 2, 1, 8), (2, 1, 3, 7)])
@pytest.mark.parametrize("mask", [(2, 1, 1, -1), (-1,), (1, 1), (2, 1, 1, 1), ()])
def test_a_float16_mask_plus_a_score_stays_finite(scores, mask, device):
    def sums(x, mask):
        in_place = x.clone().add_(mask)
        return x + mask, mask + x, mask - x.abs(), in_place, in_place.mT + x.mT, in_place - 3, in_place + -0.1

    inputs = rand(*scores) * 15, torch.full([scores[-1] if size < 0 else size for size in mask], -65504.0)
    for _ in range(TURNS):
        assert_same_as_cpu(device, sums, *(each.half() for each in inputs), rtol=0, atol=0)


#: Each has a result between 65,504 and 65,520 for some float16.
NEAR_THE_LARGEST = {
    "times a number": lambda x: (x * 41, 1.7 * x, x * torch.tensor(-5.1), x.clone().mul_(41), x[1::2] * 41),
    "a list times a number": lambda x: torch._foreach_mul([x], 41),
    "over a number": lambda x: (x / 0.9999, x.clone().div_(-0.9999)),
    "a number to its power": lambda x: 41 ** x[x == 2.986328125],
    "times one element": lambda x: (
        x * x.new_full([1], 41),
        x.new_full([], 41) * x,
        x.clone().mul_(x.new_full([], 41)),
    ),
    "times an odd count": lambda x: x[1:] * torch.full_like(x[1:], 41),
    "times as many, at another rank": lambda x: x * torch.full_like(x, 41).view(1, 1, -1),
    "transposed, times a row": lambda x: x.view(4, -1).t() * x.new_full([4], 41),
    "a strided slice in place": lambda x: x.clone()[::2].mul_(x.new_full([1], 41)),
    "an outer product": lambda x: torch.outer(x, x.new_full([3], 41)),
    "a running sum": lambda x: torch.stack([x, torch.full_like(x, 6)], 1).cumsum(1),
}


@pytest.mark.parametrize("name", NEAR_THE_LARGEST)
def test_a_result_that_rounds_down_to_the_largest_float16_stays_finite(name, device):
    for _ in range(TURNS):
        assert_same_as_cpu(device, NEAR_THE_LARGEST[name], EVERY_HALF, rtol=0, atol=0)


#: Each computes `x @ weight.T + bias`.
AFFINE = {
    "linear": F.linear,
    "linear of a vector": lambda x, w, b: F.linear(x[0], w, b),
    "linear of one sequence": lambda x, w, b: F.linear(x[None], w, b),
    "linear of a batch": lambda x, w, b: F.linear(x.repeat(2, 1, 1), w, b),
    "linear into out": lambda x, w, b: torch.ops.aten.linear.out(x, w, b, out=x.new_empty(len(x), len(w))),
    "linear with gradients": lambda x, w, b: F.linear(x, w.detach().requires_grad_(), b).detach(),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
    "addmm in place": lambda x, w, b: b.repeat(len(x), 1).addmm_(x, w.t()),
    "addmm with factors": lambda x, w, b: torch.addmm(b / 2, x, w.t() * 4, beta=2, alpha=0.25),
    "addmm with a tiny factor": lambda x, w, b: torch.addmm(b, x, w.t() * 2**15, beta=2**-9, alpha=2**-24),
    "baddbmm of one matrix": lambda x, w, b: torch.baddbmm(b, x[None], w.t()[None]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x.repeat(2, 1, 1), w.t().repeat(2, 1, 1)),
    "conv1d": lambda x, w, b: F.conv1d(x[..., None], w[..., None], b),
}


@pytest.mark.parametrize("rows", [1, 3, 64])
@pytest.mark.parametrize("name", AFFINE)
def test_a_bias_is_added_before_the_product_is_rounded(name, rows, device):
    for *terms, bias in (65504, 0, 6), (40000, 30000, -10000), (1000, 0.25, -1000), (1000, 24, -1024):
        x = F.pad(torch.tensor([terms] * rows), (0, 6)).half()
        inputs = x, torch.ones(4, 8).half(), torch.full([4], bias).half()
        want = AFFINE[name](*(each.double() for each in inputs)).half()
        for _ in range(TURNS):
            torch.testing.assert_close(AFFINE[name](*(each.to(device) for each in inputs)).cpu(), want, rtol=0, atol=0)


@pytest.mark.parametrize("alpha", [2**-3, 2**-30])
@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_a_product_is_scaled_before_it_is_rounded(batch, alpha, device):
    """As in attention code, which passes `torch.empty` with `beta=0`."""

    def scores(ignored, x):
        return (torch.baddbmm if batch else torch.addmm)(ignored, x, x.mT, beta=0, alpha=alpha)

    inputs = torch.full((*batch, 4, 4), torch.nan).half(), torch.full((*batch, 4, 8), 128).half()
    for _ in range(TURNS):
        assert_same_as_cpu(device, scores, *inputs, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [4, 512])
def test_a_layer_norm_adds_its_bias_before_it_is_rounded(rows, device):
    inputs = rand(rows, 320).half(), torch.full([320], 1000).half(), torch.full([320], -500).half()

    def norm(x, weight, bias):
        return F.layer_norm(x, [320], weight, bias)

    for _ in range(TURNS):
        assert_same_as_cpu(device, norm, *inputs, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_wider_bias_never_widens_the_result(dtype, device):
    inputs = torch.ones(2, 4, 3, dtype=dtype), torch.ones(5, 4, dtype=dtype), torch.ones(5)
    for _ in range(TURNS):
        assert_same_as_cpu(device, lambda x, weight, bias: F.linear(x.mT, weight, bias), *inputs)
