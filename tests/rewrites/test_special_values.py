"""Zero factors, infinities, NaN and kinks on DirectML: each kind of fault across the ops that could have it."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, with_gradients

import autoshim

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

INF, NAN = math.inf, math.nan
SPECIAL = [NAN, INF, -INF, 0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 6.0]
every_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def each(**functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


def check(device, function, *inputs, **tolerances):
    """Cold and warm, and on the device."""
    with autoshim.profile(max_cpu_calls=0):
        for _ in range(2):
            assert_same_as_cpu(device, function, *inputs, **tolerances)


@pytest.mark.parametrize("swapped", [False, True])
@each(
    add=lambda x, y, factor: x.add(y, alpha=factor),
    add_=lambda x, y, factor: x.expand(2, 3).clone().add_(y, alpha=factor),
    sub=lambda x, y, factor: x.sub(y, alpha=factor),
    rsub=lambda x, y, factor: torch.rsub(x, y, alpha=factor),
    addcmul=lambda x, y, factor: x.addcmul(y, y, value=factor),
    addcdiv=lambda x, y, factor: x.addcdiv(y, y + 2, value=factor),
    lerp=lambda x, y, factor: x.nan_to_num(0, 0).lerp(y.nan_to_num(0, 0), factor),
    addr=lambda x, y, factor: torch.addr(x, y.flatten()[:2], y.flatten()[:3], alpha=factor),
    addmm_alpha=lambda x, y, factor: torch.addmm(x, y.expand(2, 3), y.new_ones(3, 3), alpha=factor),
    addmm_beta=lambda x, y, factor: torch.addmm(x, y.expand(2, 3), y.new_ones(3, 3), beta=factor),
)
def test_a_zero_factor_keeps_the_shape_and_the_nan_that_the_cpu_keeps(function, swapped, device):
    operands = [rand(3), torch.tensor([[NAN, 1, 2], [3, 4, 5]])][:: -1 if swapped else 1]
    for factor in (0.25, 0.0, 0.25):  # A cached plan for one factor must not serve the other.
        check(device, lambda x, y, factor=factor: function(x, y, factor), *operands)


@each(
    add=lambda x, y: x.add(y, alpha=1e-9),
    sub=lambda x, y: x.sub(y, alpha=1e-9),
    addcmul=lambda x, y: x.addcmul(y, y, value=-1e-9),
    addcdiv=lambda x, y: x.addcdiv(y, y, value=1e-9),
)
def test_a_tiny_factor_counts_as_in_the_first_steps_of_a_warm_up(function, device):
    check(device, function, torch.zeros(3), rand(3), rtol=1e-6, atol=0)


@each(relu=F.relu, relu6=F.relu6, hardsigmoid=F.hardsigmoid, hardswish=F.hardswish)
def test_a_flat_stretch_stops_an_infinite_gradient(function, device):
    x = torch.tensor([-4.0, 1.0], requires_grad=True)
    check(device, lambda x: torch.autograd.grad(function(x), x, torch.full_like(x, INF)), x)


@every_float
@each(
    argmax=lambda x: (x.argmax(1), x.argmin(1)),
    max=lambda x: (*x.max(1), *x.min(1), x.amax(1), x.amin(1), x[0].max()),
    sort=lambda x: (*x.sort(stable=True, dim=1), *x.sort(stable=True, dim=1, descending=True)),
    topk=lambda x: (x.topk(2).values, x.topk(2, largest=False).values),
    median=lambda x: (x.median(1).values, x.kthvalue(3, 1).values),
    ceil_mode=lambda x: F.max_pool2d(x[None, None], (1, 3), (1, 2), ceil_mode=True, return_indices=True),
    adaptive=lambda x: F.adaptive_max_pool2d(x[None, None], (5, 3), return_indices=True),
    max_pool3d=lambda x: F.max_pool3d(x[None, None, None], (1, 1, 2), return_indices=True),
)
def test_nan_is_above_infinity_and_infinity_above_the_largest_float(function, dtype, device):
    top = torch.finfo(dtype).max
    rows = [[top, INF, 1, 0], [INF, NAN, top, 1], [-INF, -top, -INF, -INF], [-INF] * 4, [top, INF, NAN, -INF]]
    check(device, function, torch.tensor(rows, dtype=dtype), rtol=0, atol=0)


@every_float
@pytest.mark.parametrize("training", [False, True])
def test_a_plain_pool_tells_infinity_from_the_largest_float(training, dtype, device):
    top = torch.finfo(dtype).max
    image = torch.tensor([[[[-INF, -INF, -INF, -top, top, INF, top, 1]]]], dtype=dtype, requires_grad=training)
    check(device, lambda x: F.max_pool2d(x, (1, 2), return_indices=True), image, rtol=0, atol=0)


@every_float
@each(
    relu=F.relu,
    relu_=lambda x: F.relu_(x * 1),
    leaky_relu=lambda x: F.leaky_relu(x, 0.25),
    leaky_relu_=lambda x: F.leaky_relu_(x * 1, 0.25),
    hardsigmoid=F.hardsigmoid,
    threshold=lambda x: F.threshold(x, 0.5, 7.0),
    clamp=lambda x: x.clamp(-1, 1),
    clamp_min=lambda x: x.clamp_min(0),
    softplus=F.softplus,
    atan=lambda x: torch.atan(x[:1]) + torch.atan2(x[:1], x[4:5]),
    maximum=lambda x: torch.maximum(x, x.flip(0)),
    max=lambda x: x.view(1, -1).max(1).values,
    max_pool=lambda x: F.max_pool2d(x.view(1, 1, 1, -1), (1, 3), 2, (0, 1)),
    max_pool1d=lambda x: F.max_pool1d(x.view(1, 1, -1), 2),
    # At NaN, the CPU's gradient of these depends on the element's place in the tensor.
    relu6=lambda x: torch.cat([F.relu6(x[:1]).detach(), F.relu6(x[1:])]),
    hardtanh=lambda x: torch.cat([F.hardtanh(x[:1]).detach(), F.hardtanh(x[1:])]),
)
def test_nan_is_kept_and_each_kink_has_the_cpus_slope(function, dtype, device):
    check(device, function, torch.tensor(SPECIAL, dtype=dtype))
    check(device, with_gradients(function), torch.tensor(SPECIAL, dtype=dtype, requires_grad=True))


@every_float
@each(
    pow=torch.pow,
    remainder=torch.remainder,
    fmod=torch.fmod,
    floor_divide=torch.floor_divide,
    floor=lambda x, y: torch.div(x, y, rounding_mode="floor"),
    trunc=lambda x, y: torch.div(x, y, rounding_mode="trunc"),
)
def test_powers_and_quotients_of_special_values(function, dtype, device):
    values = torch.tensor(SPECIAL, dtype=dtype)
    check(device, function, values[:, None], values)
    for number in (0.0, 1.0, -1.0, INF, -INF, NAN):
        check(device, lambda x, number=number: function(x, number), values)
        if function is not torch.fmod:
            check(device, lambda x, number=number: function(number, x), values)


@pytest.mark.parametrize("value", [0.5, 256, -1, NAN, 0.0])
def test_any_nonzero_value_fills_bools_with_true(value, device):
    def filled(x, index):
        return x.masked_fill(~x, value), x.index_fill(0, index, value), F.pad(x, (1, 1), value=value)

    check(device, filled, torch.tensor([True, False, False]), torch.tensor([1]))


@each(logical_and=torch.logical_and, logical_or=torch.logical_or, logical_xor=torch.logical_xor)
def test_a_cpu_scalar_in_front_leaves_the_result_on_the_device(function, device):
    for scalar, x in ((True, rand(4) > 0), (0.5, rand(4).relu()), (0.0, rand())):
        check(device, lambda x, scalar=scalar: function(torch.tensor(scalar), x), x)


def test_the_gradient_of_a_cpu_scalar_to_a_power(device):
    check(device, with_gradients(lambda x: torch.tensor(0.5) ** x), rand(4).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("ends", [(0, 999), (1, 0), (-1, 1), (1, 1e-8)])
def test_evenly_spaced_values_are_the_cpus_to_the_last_bit(ends, dtype, device):
    def spaced(x):
        values = [torch.linspace(*ends, steps, dtype=dtype, device=x.device) for steps in (1, 4, 10, 50)]
        return *values, torch.logspace(0, 3, 4, device=x.device), torch.linspace(*ends, 50, device=x.device).long()

    check(device, spaced, rand(), rtol=0, atol=0)


@each(std=torch.std, var=torch.var, std_mean=torch.std_mean, var_mean=torch.var_mean)
def test_equal_elements_have_no_variance(function, device):
    rows = torch.tensor([[123.4], [0.9], [1000.1], [-1e30]]).repeat(1, 7)
    check(device, lambda x: (function(x, 1), function(x.t(), 0, keepdim=True)), rows, rtol=1e-6, atol=0)


def test_a_deviation_is_right_where_its_square_is_out_of_range(device):
    rows = rand(9) * 10.0 ** torch.arange(-35, 38).view(-1, 1)
    check(device, lambda x: x.std(1), rows, rtol=1e-5, atol=0)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("place", [NAN, INF, -INF])
def test_grid_sample_keeps_a_coordinate_that_has_diverged(place, mode, device):
    def sample(image, grid, padding="zeros"):
        return F.grid_sample(image, grid, mode, padding, align_corners=False)

    image, grid = rand(1, 2, 4, 4), torch.tensor([[[[place, 0.3], [0.1, 0.3]]]])
    check(device, lambda *inputs: (sample(*inputs), sample(*inputs, "border")), image, grid)
    check(device, with_gradients(sample), image, grid.requires_grad_())


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7, 8, 13])
def test_a_search_of_a_sequence_that_ends_in_nan(length, right, device):
    sequence, values = F.pad(torch.arange(length - 1.0), (0, 1), value=NAN), torch.arange(-1, length, 0.5)
    check(device, lambda *inputs: torch.searchsorted(*inputs, right=right), sequence, F.pad(values, (0, 1), value=NAN))


def test_a_distance_of_order_one_keeps_nan_in_its_gradient(device):
    points = torch.tensor([[NAN, 1.0]], requires_grad=True)
    check(device, with_gradients(lambda x, y: torch.cdist(x, y, 1)), points, torch.zeros(1, 2))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("level", [-1e9, torch.finfo().min, 1000])
def test_float16_attention_keeps_a_float32_mask_whole(level, trains, device):
    query, key, value = (rand(1, 2, 4, 8, seed=seed).half() for seed in range(3))
    inputs = query, key, value.requires_grad_(trains), rand(4, 4) + level
    check(device, F.scaled_dot_product_attention, *inputs, rtol=2e-3, atol=1e-3)


@every_float
def test_the_logarithm_of_a_power_of_two_is_whole(dtype, device):
    powers = torch.cat([2.0 ** torch.arange(-126, 128), torch.tensor([0, -1, INF, NAN])]).to(dtype)
    check(device, torch.log2, powers, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(10,), (10, 10), (90, 10), (10, 2, 10)])
@pytest.mark.parametrize("scale", [1.005, 1.05, 2.005, 2.05])
def test_nearest_takes_the_cpus_pixels_at_a_scale_just_past_a_whole_one(scale, shape, device):
    image = rand(1, 2, *shape).requires_grad_()
    check(device, with_gradients(lambda x: F.interpolate(x, scale_factor=scale)), image)


def test_isin_rounds_a_number_to_float16(device):
    check(device, lambda x: torch.isin(x, 0.1), torch.tensor([0.1, 0.2]).half())
