"""Recurrent nets over a whole sequence, and the small steps of generating text and of scaling a loss."""

import copy

import pytest
import torch
from support import assert_same_as_cpu, device_traffic, rand
from torch import nn
from torch.utils._pytree import tree_leaves

import autoshim

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

OPTIONS = [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
NETS = [*((kind, options) for kind in (nn.LSTM, nn.GRU) for options in OPTIONS), (nn.LSTM, {"proj_size": 2})]


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("kind", "options"), NETS)
def test_a_recurrent_net_has_the_cpus_derivatives(kind, options, order, steps, device):
    torch.manual_seed(0)
    original = kind(3, 5, **options)

    def derivatives(x):
        net = copy.deepcopy(original).to(x.device)
        results = tree_leaves(net(x, net(x * 2)[1]))  # From a state that needs a gradient too.
        wanted, found = [x, *net.parameters()], results
        for _ in range(order):
            loss = sum((each * rand(*each.shape, seed=3).to(x.device)).sum() for each in found)
            found = torch.autograd.grad(loss, wanted, create_graph=found is results and order > 1)
        return results, found

    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, derivatives, rand(steps, 2, 3).requires_grad_(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "autocast"])
def test_a_recurrent_net_trains_in_16_bits(kind, dtype, device):
    torch.manual_seed(0)
    net, x = kind(3, 5), rand(4, 2, 3)
    want = torch.autograd.grad(net(x)[0].sum(), net.weight_hh_l0)[0]
    held = torch.float32 if dtype == "autocast" else dtype
    net.to(device, held)
    with torch.autocast(device.type, enabled=dtype == "autocast"):
        output = net(x.to(device, held))[0]
    output.sum().backward()
    torch.testing.assert_close(net.weight_hh_l0.grad.cpu().float(), want, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_net_runs_in_inference_mode_and_on_packed_sequences(kind, device):
    torch.manual_seed(0)
    original = kind(3, 5, 2, dropout=0.5).eval()

    def outputs(x):
        net = copy.deepcopy(original).to(x.device)
        with torch.inference_mode():
            return net(x)[0], net(x[:, 0])[0], net(nn.utils.rnn.pack_padded_sequence(x, [4, 2]))[0].data

    assert_same_as_cpu(device, outputs, rand(4, 2, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_step_of_a_recurrent_layer_takes_at_most_34_dispatches(kind, device):
    net = kind(3, 5).to(device)

    def dispatches(steps):
        x = rand(steps, 2, 3).to(device)
        with device_traffic() as traffic:
            net(x)[0].square().mean().backward()
        return traffic["dispatches"]

    _, short, long = map(dispatches, (4, 4, 14))
    assert long - short <= 10 * 34


def sample(logits):
    logits = logits.masked_fill(logits < logits.topk(50).values[:, -1:], -torch.inf)
    ordered, order = logits.sort()
    unlikely = ordered.softmax(-1).cumsum(-1) <= 0.1
    unlikely[:, -1:] = False
    return logits.masked_fill(unlikely.scatter(1, order, unlikely), -torch.inf).softmax(-1).multinomial(1)


def test_sampling_gives_the_cpus_tokens_and_reads_a_few_bytes(device):
    logits = rand(2, 1000) * 3
    on_device = logits.to(device)
    for seed in range(5):
        torch.manual_seed(seed)
        with device_traffic() as traffic, autoshim.profile(max_cpu_calls=0):
            tokens = sample(on_device)
        torch.manual_seed(seed)
        assert tokens.tolist() == sample(logits).tolist()
        assert traffic["device_to_host_bytes"] <= 8  # A flag for the weights, and one for `scatter`'s indices.


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -0.5], [1.0, torch.nan], [1.0, torch.inf]])
def test_weights_that_are_no_probabilities_are_refused(weights, device):
    with pytest.raises(RuntimeError, match=r"probabilit"):
        torch.tensor([[1.0, 1.0], weights]).to(device).multinomial(1)


def test_a_scaled_step_needs_no_cpu_route(device):
    def train(weight):
        optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler(weight.device.type, init_scale=1000.0)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight

    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, train, rand(4).requires_grad_())


def test_the_reciprocal_of_a_float64_scalar_is_exact(device):
    drawn = torch.randn(40, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    edges = [0.0, -0.0, 1.0, 65536.0, 2 - 2**-52, 1 + 2**-52, 1e300, -1e-300, torch.inf, -torch.inf, torch.nan]
    for value in (*drawn, *torch.tensor(edges, dtype=torch.float64)):
        with autoshim.profile(max_cpu_calls=0):
            assert_same_as_cpu(device, torch.reciprocal, value, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_token_written_to_a_cache_reaches_its_views(layer, dtype, device):
    def write(caches, place, token):
        cache, tail = caches[layer], caches[layer, :, 2:]
        before = tail.clone()
        cache[:, place - 6] = token
        between = tail.clone()
        cache.index_copy_(1, place + 1, token)
        return before, between, tail

    inputs = rand(2, 3, 6, 4, dtype=dtype), torch.tensor([3]), rand(3, 1, 4, dtype=dtype, seed=1)
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, write, *inputs)
