"""Results that rounding must not change: orders, whole quotients, remainders, and masks."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, with_gradients

import autoshim

pytestmark = pytest.mark.usefixtures("shimmed")

INF, NAN = math.inf, math.nan
every_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


def check(device, function, *inputs, **tolerances):
    """Cold and warm, on the device, and exactly unless tolerances are given."""
    with autoshim.profile(max_cpu_calls=0):
        for _ in range(3):
            assert_same_as_cpu(device, function, *inputs, **(tolerances or {"rtol": 0, "atol": 0}))


@every_float
@pytest.mark.parametrize("with_nan", [False, True])
def test_neighbours_at_the_ends_of_the_range_keep_their_order(dtype, with_nan, device):
    limits = torch.finfo(dtype)
    sizes = [limits.max * (1 - limits.eps / 2), limits.max, limits.tiny, limits.tiny * (1 + limits.eps), 1, INF]
    line = torch.tensor([0, *sizes, *[-size for size in sizes], *[NAN] * with_nan], dtype=dtype)
    pairs = torch.cartesian_prod(line, line)
    check(device, lambda x: (x.sort(), x.sort(descending=True), x.topk(4), x.topk(3, largest=False)), line)
    check(device, lambda x: (x.argmax(1), x.argmin(1), x.max(1), x.kthvalue(1, 1).values), pairs)


@every_float
def test_an_exact_multiple_gives_its_factor_even_if_the_gpu_divides_by_a_reciprocal(dtype, device):
    divisors = torch.arange(1, 64, dtype=dtype)
    multiples = torch.arange(-31, 32, dtype=dtype)[:, None] * divisors
    check(
        device, lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a // 41.0), multiples, divisors
    )


def test_a_whole_power_is_exact(device):
    exponents = torch.tensor([*range(11), INF, -INF, NAN, 200, -200])
    check(device, lambda x: (10**x, 3**x, 10.0 ** x[:11].long()), exponents)
    check(device, lambda x: (x**4, x**5.0, x[24:31] ** 15), torch.arange(-27.0, 27))
    check(device, lambda x: 10**x, torch.linspace(-37, 38, 301), rtol=2e-5, atol=0)


def test_the_logarithm_of_a_power_of_its_base_is_whole(device):
    tens = (10 ** torch.arange(-37, 39, dtype=torch.float64)).float()
    check(device, lambda x, y: (x.log10(), y.log2()), tens, 2 ** torch.arange(-126.0, 128))
    check(device, lambda x: (x.log10(), x.float().log10()), 10 ** torch.arange(11))
    check(device, torch.log10, torch.tensor([0, -1, INF, NAN]))


def test_quotients_beside_a_step_fall_as_on_the_cpu(device):
    divisors = rand(40) * 10.0 ** (rand(40, seed=1) * 20)
    multiples = (rand(50, 1, seed=2) * 2.0 ** (rand(50, 1, seed=3).abs() * 20)).round() * divisors
    check(device, lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)), multiples, divisors)


@every_float
@pytest.mark.parametrize("divisor", [7, 0.1, 2 * math.pi, -360, 1, 16])
def test_a_remainder_by_a_number_is_exact(divisor, dtype, device):
    x = (rand(200) * min(torch.finfo(dtype).max, 1e30) ** rand(200, seed=1).abs()).to(dtype)
    check(device, lambda x: (x % divisor, x.fmod(divisor), x.clone().remainder_(divisor)), x)


@every_float
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("targets", [[1, 0, -100], [-100] * 3], ids=["some", "all"])
@pytest.mark.parametrize("shape", [(3, 3), (1, 3, 3)], ids=["rows", "sequence"])
def test_a_loss_passes_over_masked_classes_and_ignored_targets(shape, targets, weighted, reduction, dtype, device):
    def loss(scores, targets, weight):
        return F.cross_entropy(scores, targets, weight if weighted else None, reduction=reduction)

    scores = rand(3, 3).fill_diagonal_(-INF).view(shape).to(dtype).requires_grad_()
    inputs = scores, torch.tensor(targets).view(shape[:1] + shape[2:]), rand(3).abs().add(1).to(dtype)
    check(device, with_gradients(loss), *inputs, rtol=0, atol=8 * torch.finfo(dtype).eps)


@every_float
@pytest.mark.parametrize("line", [[1, NAN, 0], [1, INF, 0], [-INF] * 3, [-INF, 1, 2]], ids=str)
def test_a_softmax_spoils_the_line_that_the_cpu_spoils_and_no_other(line, dtype, device):
    x = torch.tensor([line, [0, 1, 2]], dtype=dtype)
    tolerances = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
    check(
        device, lambda x: (x.softmax(1), x.log_softmax(1), x.T.log_softmax(0), x[0, 1].log_softmax(0)), x, **tolerances
    )


@every_float
def test_a_row_of_scores_under_a_full_mask_stays_finite(dtype, device):
    scores, mask = -rand(2, 2, 4, 4).abs().to(dtype), torch.full((2, 1, 4, 4), torch.finfo(dtype).min, dtype=dtype)
    check(
        device,
        lambda x, m: (x + m, m.add(x, alpha=0.5), x.clone().add_(m), m - 1, m[0, 0, 0, :3] + x[0, 0, 0, :3]),
        scores,
        mask,
    )


@pytest.mark.parametrize("affine", [False, True])
def test_a_float16_rms_norm_of_large_values_is_that_of_float32(affine, device):
    def norm(x, weight):
        if x.is_cpu:
            x, weight = x.float(), weight.float()
        return F.rms_norm(x, [8], weight if affine else None, 1e-6).half()

    x, weight = (rand(3, 8) * 5000).half().requires_grad_(), rand(8, seed=1).half().requires_grad_(affine)
    check(device, with_gradients(norm), x, weight, rtol=2e-3, atol=2e-6)
    with torch.inference_mode():
        check(device, norm, x.detach(), weight.detach(), rtol=2e-3, atol=0)
