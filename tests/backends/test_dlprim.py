"""What pytorch_dlprim needs besides single ops."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, routes, with_gradients
from torch.utils.checkpoint import checkpoint

import autoshim
from autoshim._torch.dispatch import CAN_SAVE_KERNELS

pytestmark = [pytest.mark.dlprim, pytest.mark.usefixtures("shimmed")]


def test_rotary_rates_and_rms_norm_stay_on_the_device(device):
    def parts_of_a_llama(x):
        with autoshim.profile(max_cpu_calls=0):
            rates = 1.0 / 10000.0 ** (torch.arange(0, 8, 2, device=x.device).float() / 8)
            return rates, x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    assert_same_as_cpu(device, parts_of_a_llama, rand(2, 8))


def test_a_training_step_of_a_classifier_stays_on_the_device(device):
    def step(images, weight, labels):
        with autoshim.profile(max_cpu_calls=0):
            features = F.batch_norm(F.conv2d(images, weight), None, None, training=True).relu()
            loss = F.cross_entropy(F.max_pool2d(features, 2).mean((2, 3)), labels)
            return loss, torch.autograd.grad(loss, weight)

    assert_same_as_cpu(device, step, rand(2, 2, 6, 6), rand(3, 2, 3, 3).requires_grad_(), torch.tensor([2, 0]))


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1, "ceil_mode": True}, {"stride": (1, 2), "dilation": 2}])
def test_a_max_pool_gives_the_gradient_to_the_first_of_equals(options, device):
    images = rand(2, 6, 7).round().requires_grad_()
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, with_gradients(lambda x: F.max_pool2d(x, (3, 2), **options)), images)


def test_where_lets_nothing_of_the_other_side_through(device):
    special = torch.tensor([torch.nan, torch.inf, -0.0, 1.5])
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, torch.where, torch.tensor([[True], [False]]), special, rand(4), rtol=0, atol=0)
    assert routes(profile) == {"where": "rewrite"}


def test_checkpointing_replays_the_same_dropout(device):
    x = torch.ones(256, device=device, requires_grad=True)
    kept = checkpoint(F.dropout, x, use_reentrant=True)
    kept.sum().backward()
    assert 0 < kept.count_nonzero() < 256
    assert torch.equal(x.grad, kept)


def test_the_random_state_follows_from_the_seed_and_restores_the_stream(device):
    def draws(seed):
        torch.manual_seed(seed)
        with torch.random.fork_rng(device_type=device.type):
            inside = torch.rand(4, device=device).tolist()
        return inside, torch.rand(4, device=device).tolist()

    inside, after = draws(1)
    assert inside == after == draws(1)[0] != draws(2)[0]


def test_a_generator_for_the_device_is_still_a_generator(device):
    assert isinstance(torch.Generator(device), torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)


@pytest.mark.skipif(not CAN_SAVE_KERNELS, reason="an older torch gives no way to hook `empty`")
def test_the_device_without_an_index_is_the_first(device):
    assert torch.rand(2, device=device.type).device == torch.ones(2).to(device.type).device == device
