"""bfloat16 and float8, computed on the device in float32 and rounded after each op."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, device_traffic, rand, routes, with_gradients
from torch import nn

import autoshim
from autoshim.tensor import bits

pytestmark = pytest.mark.usefixtures("stand_ins")

BF16 = torch.bfloat16
EXACT = {"rtol": 0, "atol": 0}
LOOSE = {"rtol": 3e-2, "atol": 3e-2}


def around_every_value(dtype):
    """Each value of the dtype, each tie between two, and the float32 values next to both."""
    bits = torch.arange(2 ** (8 * dtype.itemsize)).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    values = bits.view(dtype).float()
    finite = values[values.isfinite()].unique().double()
    finite = torch.cat([2 * finite[:1] - finite[1:2], finite, 2 * finite[-1:] - finite[-2:-1]])
    points = torch.cat([values, ((finite[1:] + finite[:-1]) / 2).float(), torch.tensor([3.4e38, -torch.inf, 1e20])])
    return torch.cat([points, *(points.nextafter(torch.tensor(end)) for end in (torch.inf, -torch.inf))])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_rounding_on_the_device_is_the_cpus(device, name):
    dtype = getattr(torch, name)
    values = around_every_value(dtype)
    if dtype == BF16:  # A GPU may flush float32's denormals.
        values = values[~((values != 0) & (values.abs() < torch.finfo(BF16).tiny))]
    assert_same_as_cpu(device, lambda x: x.to(dtype).float(), values, **EXACT)


def test_the_smallest_values_survive_arithmetic(device):
    limits = torch.finfo(BF16)
    values = torch.tensor([limits.tiny, 3 * limits.tiny, limits.min, limits.max, -torch.inf, torch.nan], dtype=BF16)
    assert_same_as_cpu(device, lambda x: x * 1, values, **EXACT)


def test_each_op_rounds_its_result(device):
    def compute(x, y):
        total = torch.full_like(x, 256)
        total += 1
        return (x * y + x).float(), (x / 3).float(), total.float(), torch.add(x, y, out=x.new_empty(0)).float()

    assert_same_as_cpu(device, compute, rand(50, dtype=BF16), rand(50, dtype=BF16, seed=1), **EXACT)


def test_a_number_is_rounded_before_it_is_compared_or_stored(device):
    def compute(x):
        x[0] = 0.1
        return x == 0.1, x > 0.1, x.masked_fill(x < 0, 0.3).float(), x.clamp(max=0.3).float(), (x / 0).nan_to_num()

    assert_same_as_cpu(device, compute, rand(6, dtype=BF16), **EXACT)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("other", [torch.bool, torch.int64, torch.float16, torch.float32, torch.complex64], ids=str)
def test_dtypes_are_promoted_as_on_the_cpu(device, other):
    def compute(x, y):
        return x * y, y + x, x * y[0], x[0] * y, torch.cat([x, y]), x.to(other), y.to(BF16)

    assert_same_as_cpu(device, compute, rand(4, dtype=BF16), rand(4, dtype=other, seed=1))


def test_a_product_of_mismatched_dtypes_still_raises(device):
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        rand(2, 2, dtype=BF16).to(device) @ rand(2, 2).to(device)


def test_mixed_devices_still_raise(device):
    with pytest.raises(RuntimeError, match="device"):
        rand(2, dtype=BF16).to(device) + rand(2, dtype=BF16)


def test_a_uniform_draw_stays_below_its_bound(device):
    draws = torch.rand(5000, dtype=BF16, device=device).cpu()
    assert 0.99 < draws.max() < 1


def test_the_bits_can_be_viewed_and_written(device):
    def compute(x, packed):
        bits = x.view(torch.int16)
        bits[0] = 0x3F80
        x[1] = 2
        return bits, x.nextafter(x + 1), packed.view(BF16) * 2

    x = rand(4, dtype=BF16)
    assert_same_as_cpu(device, compute, x, x.view(torch.uint8), **EXACT)


def test_gradients_flow_through_both_dtypes(device):
    def compute(x, weight, gain):
        return (F.gelu(F.linear(x.to(BF16), weight)).float() * gain).softmax(-1)

    inputs = rand(3, 5), rand(4, 5, dtype=BF16, seed=1), rand(4, seed=2)
    assert_same_as_cpu(device, with_gradients(compute), *(x.requires_grad_() for x in inputs), **LOOSE)


def test_batch_norm_can_keep_float32_statistics(device):
    def compute(x, mean, variance):
        return F.batch_norm(x, mean, variance, torch.ones_like(mean), torch.zeros_like(mean), training=True)

    assert_same_as_cpu(device, compute, rand(6, 3, dtype=BF16), torch.zeros(3), torch.ones(3), **LOOSE)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_trains_them(device, foreach):
    def train(weight, x):
        weight = nn.Parameter(weight)
        optimizer = torch.optim.AdamW([weight], lr=0.05, foreach=foreach)
        for _ in range(3):
            optimizer.zero_grad()
            (x @ weight).square().mean().backward()
            nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
        return weight, optimizer.state[weight]["exp_avg"]

    assert_same_as_cpu(device, train, rand(4, 2, dtype=BF16), rand(5, 4, dtype=BF16, seed=1), **LOOSE)


@pytest.mark.directml
def test_a_transformer_layer_trains_without_a_copy_to_the_host(device):
    torch.manual_seed(0)
    reference = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).to(BF16)
    layer, x = copy.deepcopy(reference).to(device), rand(2, 3, 8, dtype=BF16)
    optimizer, on_device = torch.optim.Adam(layer.parameters()), x.to(device)
    torch.testing.assert_close(layer(on_device).cpu(), reference(x), **LOOSE)
    with device_traffic() as traffic:
        F.mse_loss(layer(on_device), on_device).backward()
        optimizer.step()
    assert traffic["device_to_host_copies"] == 0


def test_the_report_shows_the_calls_and_the_extra_memory(device):
    x = rand(1000).to(device).bfloat16()
    with autoshim.profile() as before:
        pass
    with autoshim.profile() as profile:
        for _ in range(3):
            x * x[0]

    def peak(region):
        return next((each.peak_extra_bytes for each in region.report.storage if each.dtype == "bfloat16"), 0)

    assert routes(profile) == {"mul": "cast"}
    assert profile.report.rows[0].calls == 3
    assert peak(profile) - peak(before) == 2000


def test_float64_in_float32_is_a_choice_that_the_report_states(device, enable):
    enable('[[stand_in]]\ndtype = "float64"\nstore = "float32"', strict=True)
    with autoshim.profile() as profile:
        result = torch.ones(2, dtype=torch.float64, device=device) + 2.0**-30
    assert result.dtype == torch.float64
    assert result.tolist() == [1, 1]
    assert all("float32, which loses precision" in row.reason for row in profile.report.rows)
    assert routes(profile)["add"] == "cast"


def test_several_results_can_go_to_out_arguments(device):
    def compute(x):
        return tuple(torch.max(x, 1, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64))))

    assert_same_as_cpu(device, compute, rand(3, 4, dtype=BF16), **EXACT)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_attention_rounds_its_result_and_not_its_scores(device, mode):
    def attend(*inputs):
        with mode():
            return F.scaled_dot_product_attention(*inputs)

    inputs = [rand(1, 2, 6, 8, dtype=BF16, seed=seed) * 9 for seed in range(3)] + [rand(6, 6, dtype=BF16)]
    want = attend(*(x.float() for x in inputs)).to(BF16)
    torch.testing.assert_close(attend(*(x.to(device) for x in inputs)).cpu(), want)


def test_a_histogram_has_the_bins_of_the_narrow_dtype(device):
    assert_same_as_cpu(device, lambda x: x.histc(100, -9, 9), rand(200, dtype=BF16) * 9, **EXACT)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_has_one_value_whoever_reads_it(device, mode):
    def compute(x, weight):
        with mode():
            x = x * 1.7 + 3
            lost, update = torch.zeros_like(weight), torch.full_like(weight, 1e-3)
            for _ in range(12):  # Kahan's sum, which depends on each step being rounded.
                step = update - lost
                total = weight + step
                lost = (total - weight) - step
                weight.copy_(total)
            return x - x.min(), lost, x.float().div(3).bfloat16() * 3

    assert_same_as_cpu(device, compute, rand(16, dtype=BF16), torch.ones(2, dtype=BF16), **EXACT)


def test_the_portable_rounding_is_exact_where_denormals_are_flushed():
    values = around_every_value(BF16)
    values = values[~((values != 0) & (values.abs() < torch.finfo(BF16).tiny))]
    want = values.bfloat16().float()
    torch.set_flush_denormal(True)
    try:
        got = torch.cat([bits.round_to_bfloat16(part) for part in values.split(2**14)])  # Each on this thread.
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(got, want, equal_nan=True, **EXACT)
