"""Layouts that the backend lacks: channels-last tensors, and the nested tensors of the transformer's fast path."""

import pytest
import torch
from support import assert_same_as_cpu, rand, routes
from torch import nn

import autoshim

pytestmark = pytest.mark.usefixtures("patched")
LAST = torch.channels_last

REQUESTS = {
    "to": lambda x: x.to(memory_format=LAST),
    "upload": lambda x: x.cpu().to(x.device, memory_format=LAST),
    "contiguous": lambda x: x.contiguous(memory_format=LAST),
    "clone": lambda x: x.clone(memory_format=LAST),
    "zeros_like": lambda x: torch.zeros_like(x, memory_format=LAST),
    "ones_like": lambda x: torch.ones_like(x, memory_format=LAST),
    "empty": lambda x: torch.empty(x.shape, device=x.device, memory_format=LAST).copy_(x),
    "3d": lambda x: x[None].to(memory_format=torch.channels_last_3d),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_asking_for_channels_last_changes_no_value(device, name):
    assert_same_as_cpu(device, REQUESTS[name], rand(2, 3, 4, 5))


def test_channels_last_still_needs_four_dimensions(device):
    with pytest.raises(RuntimeError, match="required rank 4"):
        rand(2, 3).to(device).to(memory_format=LAST)


def test_a_download_gets_the_layout_that_it_asks_for(device):
    assert rand(2, 3, 4, 5).to(device).to("cpu", memory_format=LAST).is_contiguous(memory_format=LAST)


def encoder():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2, nn.LayerNorm(8))
    nn.init.normal_(model.norm.bias)
    return model.eval()


PADDINGS = {
    "none": None,
    "at the end": torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool(),
    "at the start": torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]]).bool(),
}


@pytest.mark.parametrize("name", PADDINGS)
@pytest.mark.parametrize("with_grad", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_gives_the_answers_of_the_cpu_even_for_padding(device, name, with_grad):
    def encode(x, padding):
        with torch.set_grad_enabled(with_grad):
            return encoder().to(x.device)(x, src_key_padding_mask=padding)

    with autoshim.profile() as profile:
        assert_same_as_cpu(device, encode, rand(2, 4, 8), PADDINGS[name], rtol=1e-4, atol=1e-4)
    assert routes(profile).keys().isdisjoint({"_transformer_encoder_layer_fwd", "_native_multi_head_attention"})


@pytest.mark.filterwarnings("ignore:.*(torch.jit.script|ScriptModule constants)")
def test_an_encoder_can_still_be_scripted():
    with torch.no_grad():
        torch.testing.assert_close(torch.jit.script(encoder())(rand(2, 4, 8)), encoder()(rand(2, 4, 8)))
