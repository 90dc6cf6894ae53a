"""PyTorch's own layers are traced as one graph, and replayed whole."""

import copy

import pytest
import torch
from support import rand
from torch import nn

from autoshim import compiler

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def assert_replayed_whole(reference, device, replays, *shapes, **masks):
    model = torch.compile(copy.deepcopy(reference).to(device))
    for seed in range(3):
        inputs = [rand(*shape, seed=seed) for shape in shapes]
        got = model(*(x.to(device) for x in inputs), **{name: mask.to(device) for name, mask in masks.items()})
        torch.testing.assert_close(got, reference(*inputs, **masks), check_device=False)
    assert (compiler.current[0].graphs_run, len(replays)) == (3, 1)


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1, **options).eval()


@pytest.mark.directml
def test_pools_that_gather_by_a_table(device, replays):
    pools = nn.Sequential(nn.AvgPool3d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(2), nn.AdaptiveMaxPool3d(2))
    assert_replayed_whole(pools, device, replays, (1, 5, 5, 5))


def test_an_encoder_zeroes_the_padded_positions_as_the_cpu_does(device, replays):
    padding = torch.tensor([[False, False, False], [False, False, True]])
    assert_replayed_whole(encoder(), device, replays, (2, 3, 4), src_key_padding_mask=padding)


def test_a_decoder_with_a_causal_mask_and_no_hint(device, replays):
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), 1).eval()
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert_replayed_whole(decoder, device, replays, (3, 2, 4), (2, 2, 4), tgt_mask=mask)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_an_encoder_on_the_cpu_still_suits_torchscript_and_other_backends():
    model, x = encoder(), rand(2, 3, 4)
    for form in (torch.jit.script(model), torch.compile(model, backend="eager")):
        torch.testing.assert_close(form(x), model(x))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers(kind, device, replays):
    with torch.inference_mode(kind is nn.RNN), torch.no_grad():
        assert_replayed_whole(kind(4, 3, bidirectional=True, batch_first=kind is nn.GRU), device, replays, (2, 3, 4))


def test_a_recurrent_layers_graph_serves_any_length(device):
    reference = nn.LSTM(4, 3, batch_first=True)
    compiled, stats = torch.compile(copy.deepcopy(reference).to(device)), torch._dynamo.utils.counters["stats"]
    before = stats["unique_graphs"]
    for length in (3, 5, 6):
        x = rand(2, length, 4)
        torch.testing.assert_close(compiled(x.to(device)), reference(x), check_device=False)
    assert stats["unique_graphs"] - before == 2


def test_a_recurrent_layer_sees_weights_that_are_swapped_in(device):
    def function(x):
        return layer(x)[0]

    reference, x, weights = nn.RNN(4, 3), rand(2, 1, 4), {"weight_hh_l0": rand(3, 3)}
    layer, compiled = copy.deepcopy(reference).to(device), torch.compile(function)
    for _ in range(3):
        compiled(x.to(device))
    layer._parameters.update({name: nn.Parameter(each.to(device)) for name, each in weights.items()})
    torch.testing.assert_close(compiled(x.to(device)).cpu(), torch.func.functional_call(reference, weights, x)[0])
