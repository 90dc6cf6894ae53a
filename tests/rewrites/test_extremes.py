"""Norms of equal values, and variances and products whose steps would overflow though their results do not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, with_gradients

import autoshim

pytestmark = pytest.mark.usefixtures("shimmed")

INF, NAN = math.inf, math.nan
NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-12),
    "group": lambda x: F.group_norm(x, 2, eps=1e-12),
    "batch": lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    "instance": lambda x: F.instance_norm(x, eps=1e-12),
}


def check(device, function, *inputs, rtol=0):
    """Cold, warm and replayed, and on the device."""
    with autoshim.profile(max_cpu_calls=0):
        for _ in range(6):
            assert_same_as_cpu(device, function, *inputs, rtol=rtol, atol=0)


def equal_rows(length):
    return torch.tensor([123.4, -0.7, 1e6 / 3, 9.1])[:, None].repeat(1, length)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [7, 41, 768, 5001])
def test_a_layer_norm_of_equal_values_is_its_bias(length, dtype, device):
    inputs = equal_rows(length), rand(length), rand(length, seed=1)
    check(device, lambda x, w, b: F.layer_norm(x, [length], w, b, 1e-12), *(each.to(dtype) for each in inputs))


@pytest.mark.parametrize("length", [7, 41, 768, 5001])
@pytest.mark.parametrize("channels", [1, 4])
def test_a_batch_norm_of_equal_values_has_exact_statistics(channels, length, device):
    """The CPU's own result is inexact, since it scales the values before it subtracts their mean."""
    x = equal_rows(length)[:channels].repeat(3, 1, 1)
    check(device, lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-12)[1], x)
    # The gradients are about 1e6.
    gradients = with_gradients(NORMS["batch"]), with_gradients(NORMS["instance"])
    assert_same_as_cpu(device, lambda x: [each(x)[1] for each in gradients], x.requires_grad_(), rtol=1e-5, atol=1)


def test_a_batch_norm_of_infinity_has_an_infinite_mean(device):
    x = torch.tensor([[1, 1], [INF, 2], [2, 3]])
    check(device, lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1], x)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_nearly_equal_values_is_off_by_little_more_than_their_spacing(name, device):
    x = rand(2, 4, 3000) * 2e-3 + 123.4
    spacing = 2**-17 / x.std().item()
    torch.testing.assert_close(
        NORMS[name](x.to(device)).cpu(), NORMS[name](x.double()).float(), rtol=0, atol=2 * spacing
    )


SPREADS = {
    "differences overflow": [-3e38, 1e38, 0, 0],
    "deviations overflow": [3e38, *[-3e38] * 9],
    "the sum overflows": [3e38] * 4,
    "a square overflows": [3e19, *[0] * 7],
    "large and close": [2.0**70, 2.0**70 + 2.0**50, 2.0**70 - 2.0**50],
    "small and close": [2.0**-40, 2.0**-40 + 2.0**-60, 2.0**-40 - 2.0**-60],
    "ordinary": [1, 2, 3.5],
    "infinite": [1, INF, 3],
}


@pytest.mark.parametrize("name", SPREADS)
def test_a_variance_at_the_ends_of_the_range(name, device):
    x = torch.tensor(SPREADS[name])
    rows = torch.stack([x, rand(len(x))])
    check(device, lambda x: (x.std(1), x.var(1), x.var(1, correction=0)), rows, rtol=2e-6)
    if name != "infinite":
        check(device, lambda x: (torch.std_mean(x), torch.var_mean(x)), x, rtol=2e-6)


#: Their running products are exact in float32, unless they are beyond its range.
FACTORS = {
    "zero first": [0, *[10] * 99],
    "zero first, long": [0, *[-10] * 5000],
    "up and down": [2.0**100, 2.0**100, -(2.0**-120), 3 * 2.0**-100, 5],
    "down and up": [2.0**-100, 2.0**-100, 2.0**127, 2.0**100, 7],
    "alternating": [2.0**60, 2.0**-60] * 300,
    "across the range": [2.0**-126, 2.0**127, 2.0**126, 2.0**-126, 2.0**-126],
    "factorials": list(range(1, 14)),
    "too large": [2.0**50] * 9,
    "too small": [2.0**-40] * 9,
    "infinity": [2, -INF, 2.0**-100, 2.0**-100, 3],
    "zero and infinity": [2, 0, 3, INF, 3],
    "NaN": [2, 3, NAN, 0, 1],
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_product_does_not_overflow_on_the_way(name, device):
    x = torch.tensor(FACTORS[name], dtype=torch.float32)
    columns = torch.stack([x, -torch.ones_like(x)], 1)
    check(device, lambda x, columns: (x.cumprod(0), columns.cumprod(0)), x, columns)
    # The CPU's `prod` depends on its order too, unlike its `cumprod`.
    want = columns.cumprod(0)[-1]
    for got, part in (x.to(device).prod(), want[0]), (columns.to(device).prod(0), want):
        torch.testing.assert_close(got.cpu(), part, rtol=0, atol=0, equal_nan=True)


@pytest.mark.directml
@pytest.mark.parametrize("name", ["zero first", "zero first, long", "alternating", "factorials", "down and up"])
def test_a_complex_product_does_not_overflow_on_the_way(name, device):
    x = torch.tensor(FACTORS[name], dtype=torch.complex64) * 1j
    want = x.to(torch.complex128).cumprod(0).to(torch.complex64)
    torch.testing.assert_close(x.to(device).cumprod(0).cpu(), want, rtol=0, atol=0)
    torch.testing.assert_close(x.to(device).prod().cpu(), want[-1], rtol=0, atol=0)


def test_a_long_product_of_mantissas_does_not_overflow(device):
    x = torch.tensor([1.9, 1.9, 1.9, 1.9, 1.9**-4]).repeat(1000)
    want = x.double().cumprod(0).float()
    torch.testing.assert_close(x.to(device).cumprod(0).cpu(), want, rtol=2e-4, atol=0)
    torch.testing.assert_close(x.sort().values.to(device).prod().cpu(), want[-1], rtol=2e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64], ids=str)
def test_a_product_of_another_dtype_does_not_overflow_on_the_way(dtype, device):
    x, result = torch.tensor([0, *[10] * 999], dtype=dtype), dtype if dtype.is_floating_point else torch.float32
    check(device, lambda x: (x.cumprod(0, dtype=result), x[:60].prod(dtype=result)), x)


def test_a_product_is_computed_in_the_dtype_of_out(device):
    x = torch.tensor([300, 300, 0.5]).half()
    assert_same_as_cpu(device, lambda x: torch.prod(x, 0, out=x.new_empty((), dtype=torch.float32)), x, rtol=0, atol=0)
