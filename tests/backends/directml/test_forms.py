"""The ops that models call most, by their cheapest formulas: the CPU's values, cold and warm, in few kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, device_traffic, rand, routes, with_gradients

import autoshim
from autoshim.rewrites import attention

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

TURNS = 6  # Enough for a call to take its shortcut, and then to be recorded and replayed.
HELD = torch.bool, torch.int8, torch.int16, torch.int64, torch.float16, torch.float32
ZEROS = torch.zeros(320, dtype=torch.float16)


def floats(*shapes, dtype=torch.float32):
    return [rand(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def halves(*shapes):
    return floats(*shapes, dtype=torch.float16)


#: The most kernels for a warm call, the function, and its inputs.
KERNELS = {
    "sub": (2, torch.sub, *floats([4, 4], [4])),
    "sub_": (2, torch.Tensor.sub_, *floats([4, 4], [4, 4])),
    "float16 sub": (2, torch.sub, *halves([4, 4], [4, 4])),
    "add_ with alpha": (2, lambda x, y: x.add_(y, alpha=-0.1), *floats([8], [8])),
    "float16 plus a mask": (2, torch.add, *halves([2, 4, 4], [4])),
    "the same in place": (2, torch.Tensor.add_, *halves([2, 4, 4], [4])),
    "float16 plus 1": (2, lambda x: x + 1, *halves([8])),
    **{f"zero_ of {dtype}": (1, torch.Tensor.zero_, rand(2, 1, 2, 1, 3, dtype=dtype)) for dtype in HELD},
    "addcmul": (2, torch.addcmul, *floats([4], [2, 4], [2, 1])),
    "addcmul_": (2, torch.Tensor.addcmul_, *floats([8], [8], [8])),
    "lerp_": (4, lambda x, y: x.lerp_(y, 0.1), *floats([8], [8])),
    "_foreach_mul_": (1, lambda x: torch._foreach_mul_([x], 0.9), *floats([8])),
    "a counter": (1, lambda x: x.add_(1), torch.tensor(2**40)),
    "square": (1, lambda x: x**2, *floats([8])),
    "float16 cube": (2, lambda x: x**3, *halves([8])),
    "float16 silu": (2, F.silu, *halves([8])),
    "float16 silu_": (2, lambda x: F.silu(x, inplace=True), *halves([8])),
    "relu": (2, F.relu, *floats([8])),
    "relu_": (3, F.relu_, *floats([8])),
    "relu6": (3, lambda x: F.relu6(x), rand(8) * 9),
    "float16 clamp": (4, lambda x: x.clamp(-0.3, 0.3), *halves([8])),
    "float16 clamp_min": (3, lambda x: x.clamp_min(0.3), *halves([8])),
    "linear with a bias": (2, F.linear, *floats([2, 8, 8], [8, 8], [8])),
    "float16 linear with a bias": (2, F.linear, *halves([1, 8, 8], [8, 8], [8])),
    "float16 times a row": (2, torch.mul, *halves([2, 4, 4], [4])),
    "the same product in place": (2, torch.Tensor.mul_, *halves([2, 4, 4], [4])),
    "float16 times as many": (1, torch.mul, *halves([8], [1, 1, 8])),
    "a scaled product": (1, lambda x, y: torch.baddbmm(x, x, y, beta=0, alpha=0.3), *halves([2, 8, 8], [2, 8, 8])),
    "bmm": (1, torch.bmm, *floats([16, 64, 64], [16, 64, 64])),
    "attention": (5, F.scaled_dot_product_attention, *floats(*[[1, 16, 8, 8]] * 3)),
    "masked attention": (5, F.scaled_dot_product_attention, *floats(*[[1, 16, 8, 8]] * 3, [8, 8])),
    "float16 layer_norm": (15, lambda x, w, b: F.layer_norm(x, [32], w, b), *halves([2, 4, 32], [32], [32])),
    "a large one": (15, lambda x, w, b: F.layer_norm(x, [320], w, b), *halves([2, 128, 320], [320]), ZEROS),
    "float16 group_norm": (11, lambda x, w, b: F.group_norm(x, 2, w, b), *halves([2, 4, 4, 4], [4], [4])),
    "batch_norm in training": (
        21,
        lambda x, *rest: F.batch_norm(x, *rest, training=True),
        *floats([4, 3, 4, 4], [3], [3], [3], [3]),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_warm_call_takes_few_kernels(name, device):
    most, function, *inputs = KERNELS[name]

    def counted(*moved):
        with torch.no_grad(), device_traffic() as spent:
            result = function(*moved)
        counts.append(spent)
        return result

    counts = []
    for _ in range(TURNS):
        assert_same_as_cpu(device, counted, *inputs)
    assert counts[-1]["dispatches"] <= most
    assert counts[-1]["device_to_host_copies"] == counts[-1]["host_to_device_copies"] == 0


EVERY_HALF = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16)


@pytest.mark.parametrize(
    "function", [lambda x: x.clamp(-0.3, 0.7), lambda x: x.clamp_max(0.3), lambda x: x.clamp(0, math.inf), F.relu6]
)
def test_a_bound_is_exact_for_every_float16(function, device):
    assert_same_as_cpu(device, function, EVERY_HALF, rtol=0, atol=0)


def test_a_cube_is_within_one_rounding_for_every_float16(device):
    assert_same_as_cpu(device, lambda x: x**3, EVERY_HALF, rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("write", [torch.Tensor.sub_, lambda x, y: x.addcmul_(y, y), lambda x, y: x.add_(y, alpha=3)])
def test_a_formula_in_place_reaches_every_view(write, device):
    def program(x):
        row = x[1]
        for _ in range(TURNS):
            write(x[1], x[0]), write(x[:, 1], x[:, 2].clone() / 4), write(x.t(), x.t().sin())
            x.clamp_(-1, 1)
        return row

    assert_same_as_cpu(device, program, rand(3, 3) / 8, rtol=1e-4, atol=1e-4)


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.view(-1, 256), [256], w.repeat(32), b.repeat(32)),
    "large layer": lambda x, w, b: F.layer_norm(x.view(-1, 256), [256], w.repeat(32), b.repeat(32)),
    "large layer with a weight": lambda x, w, b: F.layer_norm(x.view(-1, 32, 8), [32, 8], w.expand(32, 8)),
    "layer with a bias, at rank 6": lambda x, w, b: F.layer_norm(x.view(2, 2, 2, 2, -1, 64), [64], None, b.repeat(8)),
    "group": lambda x, w, b: F.group_norm(x.view(2, 8, -1), 2, w, b),
    "group of one channel": lambda x, w, b: F.group_norm(x.view(1, 1, -1), 1, w[:1], b[:1]),
    "group, transposed and plain": lambda x, w, b: F.group_norm(x.view(2, -1, 8).mT, 8),
}


@pytest.mark.parametrize(("spread", "centre"), [(65504, 0), (40000, 25000), (1, 2000), (1e-6, 0), (0, 7)])
@pytest.mark.parametrize("name", NORMS)
def test_a_float16_norm_is_right_at_any_magnitude(name, spread, centre, device):
    inputs = (rand(2**17 if "large" in name else 2048) * spread + centre).half(), *halves([8], [8])
    want = NORMS[name](*(each.double() for each in inputs))
    for _ in range(TURNS):
        got = NORMS[name](*(each.to(device) for each in inputs))
        is_coarse = centre == 2000  # float32 holds such a mean to 1e-4.
        torch.testing.assert_close(got.cpu(), want.half(), rtol=1e-3, atol=1e-3 if is_coarse else 1e-5)


def allowed(*shape):
    return (rand(*shape, seed=7) > -0.5).index_fill(-1, torch.tensor(0), True)


PLAIN = [2, 3, 7, 4], [2, 3, 5, 4], [2, 3, 5, 6]
ATTENTION = {
    "plain": (PLAIN, {}),
    "scale": (PLAIN, {"scale": -0.3}),
    "causal": (PLAIN, {"is_causal": True}),
    "causal, with more keys": ([[1, 1, 5, 4], [1, 1, 7, 4], [1, 1, 7, 4]], {"is_causal": True}),
    "one query": ([[1, 3, 1, 4], [1, 3, 5, 4], [1, 3, 5, 4]], {"attn_mask": allowed(1, 1, 1, 5)}),
    "bool mask": (PLAIN, {"attn_mask": allowed(7, 5)}),
    "padding mask": (PLAIN, {"attn_mask": allowed(2, 1, 1, 5)}),
    "mask of queries": (PLAIN, {"attn_mask": rand(3, 7, 1)}),
    "bias for each head": (PLAIN, {"attn_mask": rand(1, 3, 7, 5)}),
    "one head of keys": ([[2, 3, 7, 4], [2, 1, 5, 4], [1, 1, 5, 4]], {}),
    "no batch": ([[30, 4], [9, 4], [9, 2]], {"attn_mask": allowed(9)}),
    "rank 6": ([[2, 1, 2, 2, 7, 4], [2, 1, 2, 2, 5, 4], [2, 1, 2, 2, 5, 4]], {}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_inference(name, dtype, device):
    shapes, options = ATTENTION[name]
    mask = options.get("attn_mask", torch.tensor(True))
    inputs = *floats(*shapes, dtype=dtype), mask.to(dtype) if mask.is_floating_point() else mask

    def attend(query, key, value, mask):
        if query.is_cpu:
            query, key, value = query.float(), key.float(), value.float()
        given = {"attn_mask": mask.to(query.dtype) if mask.is_floating_point() else mask} if mask.dim() else {}
        return F.scaled_dot_product_attention(query, key.mT.contiguous().mT, value, **options | given).to(dtype)

    rounding = max(torch.finfo(dtype).eps, 1e-6)
    with autoshim.profile(max_cpu_calls=0) as profile:
        for _ in range(TURNS):
            assert_same_as_cpu(device, attend, *inputs, rtol=rounding, atol=rounding)
    assert routes(profile)["scaled_dot_product_attention"] == "rewrite"


def test_long_attention_in_inference_is_sliced(device, monkeypatch):
    monkeypatch.setattr(attention, "MOST_BYTES", 400)
    monkeypatch.setitem(autoshim.policy.conditions.FLAGS, "large_scores", lambda call: True)
    inputs = floats([2, 2, 9, 4], [2, 2, 11, 4], [2, 2, 11, 4])
    assert_same_as_cpu(device, F.scaled_dot_product_attention, *inputs, allowed(2, 1, 9, 11))
    assert_same_as_cpu(device, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *inputs)


@pytest.mark.parametrize(("heads", "length"), [(1, 1), (1, 33), (2, 1), (3, 7), (4, 64)])
def test_float16_attention_keeps_its_range(heads, length, device):
    """The products of the queries and keys overflow unscaled, and a row that `finfo.min` masks stays finite."""
    value = rand(1, heads, length, 64, dtype=torch.float16).to(device)
    large, mask = torch.full_like(value, 80), torch.full((length, length), -65504.0).half().to(device)
    want = value.float().mean(2, keepdim=True).expand(value.shape).cpu().half()
    for got in (
        F.scaled_dot_product_attention(large, large, value),
        F.scaled_dot_product_attention(large / 80, large / -80, value, mask),
    ):
        torch.testing.assert_close(got.cpu(), want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"key": rand(2, 5, 3)},
        {"value": rand(2, 4, 4)},
        {"key": rand(3, 5, 4)},
        {"key": rand(2, 5, 4).half()},
        {"attn_mask": rand(7, 4)},
        {"attn_mask": rand(3, 2, 7, 5)},
        {"attn_mask": rand(7, 5).long()},
        {"attn_mask": rand(7, 5), "is_causal": True},
    ],
)
def test_invalid_attention_raises(change, device):
    arguments = dict(zip(("query", "key", "value"), floats([2, 7, 4], [2, 5, 4], [2, 5, 4]), strict=True)) | change
    with pytest.raises(RuntimeError):
        F.scaled_dot_product_attention(**{name: x if x is True else x.to(device) for name, x in arguments.items()})


@pytest.mark.parametrize("momentum", [0.1, 1.0])
@pytest.mark.parametrize("shape", [(16, 2), (4, 3, 5, 5), (2, 3, 2, 2, 3)])
def test_batch_norm_in_training(shape, momentum, device):
    def normalize(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=momentum)

    x, *others = floats(shape, *[shape[1:2]] * 4)
    inputs = (x * 30 + 100).requires_grad_(), others[0].requires_grad_(), others[1].requires_grad_(), *others[2:]
    for _ in range(TURNS):
        assert_same_as_cpu(device, with_gradients(normalize), *inputs, rtol=1e-4, atol=1e-5)


def test_a_users_rule_on_softmax_applies_within_attention(device, enable):
    enable('rule = [{ op = "_softmax", route = "error", reason = "Forced." }]')
    with pytest.raises(autoshim.AutoshimError, match="Forced"):
        F.scaled_dot_product_attention(*(each.to(device) for each in floats(*PLAIN)))


@pytest.mark.parametrize("stride", [(3, 1), (1, 2), (8, 2), (1, 1)])
def test_float16_is_allocated_with_any_strides_and_no_fill(stride, device):
    with device_traffic() as traffic:
        x = torch.empty_strided((2, 3), stride, dtype=torch.float16, device=device)
    assert (x.stride(), traffic["dispatches"]) == (stride, 0)
    x[1].copy_(torch.arange(3))
    assert x[1].tolist() == [0, 1, 2]
