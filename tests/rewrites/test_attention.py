"""Attention in slices of queries gives the CPU's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, routes, with_gradients

import autoshim
from autoshim import ops
from autoshim.backends.base import Backend
from autoshim.ops.call import Call
from autoshim.policy import conditions
from autoshim.rewrites import attention

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def sliced(enable, monkeypatch):
    monkeypatch.setattr(attention, "MOST_BYTES", 400)
    enable('rule = [{ op = "scaled_dot_product_attention", route = "rewrite" }]', strict=True)


def leaves(*shapes):
    return [rand(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]


def allowed(*shape):
    return (rand(*shape, seed=7) > -0.5).index_fill(-1, torch.tensor(0), True)


PLAIN = (2, 2, 7, 4), (2, 2, 5, 4), (2, 2, 5, 3)
CASES = {
    "plain": (leaves(*PLAIN), {}),
    "scale": (leaves(*PLAIN), {"scale": 0.3}),
    "causal": (leaves(*PLAIN), {"is_causal": True}),
    "causal, with more keys": (leaves((2, 2, 5, 4), (2, 2, 7, 4), (2, 2, 7, 4)), {"is_causal": True}),
    "bool mask": ([*leaves(*PLAIN), allowed(7, 5)], {}),
    "padding mask": ([*leaves(*PLAIN), allowed(2, 1, 1, 5)], {}),
    "learned bias": (leaves(*PLAIN, (1, 2, 7, 5)), {}),
    "one head of keys": (leaves((2, 3, 7, 4), (2, 1, 5, 4), (2, 1, 5, 4)), {}),
    "no batch": (leaves((30, 4), (9, 4), (9, 2)), {}),
}


@pytest.mark.parametrize(("inputs", "options"), CASES.values(), ids=CASES)
def test_slices_give_the_cpus_values_and_gradients(inputs, options, device):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    assert attention.score_bytes(*inputs[:2]) > attention.MOST_BYTES
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, with_gradients(attend), *inputs, **CLOSE)
        with torch.inference_mode():
            assert_same_as_cpu(device, attend, *(each.detach() for each in inputs), **CLOSE)
    assert routes(profile)["scaled_dot_product_attention"] == "rewrite"


def test_the_backward_pass_drops_what_the_forward_pass_dropped(device):
    """With the identity for values, the result is the weights, and the values' gradient is their sum."""
    query, key = (rand(1, 2, 12, 4, seed=seed).to(device) for seed in range(2))
    value = torch.eye(12).expand(1, 2, 12, 12).contiguous().to(device).requires_grad_()
    weights = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5)
    weights.sum().backward()
    assert 0.3 < (weights == 0).float().mean().item() < 0.7
    torch.testing.assert_close(value.grad[..., 0].cpu(), weights.sum(-2).detach().cpu())


def test_multihead_attention_is_sliced(device):
    def attend(x):
        torch.manual_seed(0)
        return torch.nn.MultiheadAttention(8, 2).to(x.device)(x, x, x, need_weights=False)[0]

    with autoshim.profile() as profile:
        assert_same_as_cpu(device, with_gradients(attend), *leaves((9, 2, 8)), **CLOSE)
    assert routes(profile)["scaled_dot_product_attention"] == "rewrite"


def test_no_slice_has_more_work_than_a_slow_gpu_finishes_in_time(monkeypatch):
    """The VAE of Stable Diffusion at 1024 pixels: one head of 512 channels, whose scores would fit on any large GPU."""
    image = torch.empty(1, 1, 128 * 128, 512, dtype=torch.float16, device="meta")
    roomy = Backend("meta", "meta", "Meta")
    roomy.total_memory = lambda device: 64 << 30
    assert conditions.FLAGS["large_scores"](Call(roomy, ops.get("scaled_dot_product_attention"), [image] * 3, {}))

    def unfused(query, key, *_):
        work.append(query.numel() * key.shape[-2])
        return query, None

    work = []
    monkeypatch.setattr(attention, "MOST_BYTES", 1 << 28)
    monkeypatch.setattr(attention, "_unfused", unfused)
    assert attention.attention(image, image, image, None, 0.0, False).shape == image.shape
    assert work == [2**34] * 8
