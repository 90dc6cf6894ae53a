"""Forward-mode AD and `torch.func` through recurrent layers give the CPU's results."""

import pytest
import torch
from support import assert_same_as_cpu, rand
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

pytestmark = pytest.mark.usefixtures("shimmed")

BATCH_SIZES = torch.tensor([2, 1, 1])
#: Each module's class and options, and how it is called on 4 rows of 3 features.
LAYERS = {
    "GRUCell": (nn.GRUCell, {}, lambda layer, x: layer(x)),
    "LSTMCell without biases": (nn.LSTMCell, {"bias": False}, lambda layer, x: layer(x)[0]),
    "GRU": (nn.GRU, {"bidirectional": True}, lambda layer, x: layer(x)[0]),
    "LSTM": (nn.LSTM, {"num_layers": 2}, lambda layer, x: layer(x)[0]),
    "packed GRU": (nn.GRU, {}, lambda layer, x: layer(PackedSequence(x, BATCH_SIZES))[0].data),
}


def by_dual_tensors(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x.cos(),))


def by_grad(function, x):
    return torch.func.grad(lambda x: function(x).square().sum())(x)


# `torch.func` refuses a packed sequence on the CPU too.
CASES = [(name, each) for name in LAYERS for each in (by_dual_tensors, by_jvp, by_grad)[: 1 if "packed" in name else 3]]


@pytest.mark.parametrize(("name", "transform"), CASES)
def test_a_derivative_of_a_recurrent_layer_is_the_cpus(name, transform, device):
    kind, options, call = LAYERS[name]

    def run(x):
        torch.manual_seed(0)
        layer = kind(3, 4, **options).to(x.device)
        with torch.backends.mkldnn.flags(enabled=False):  # The CPU's fused LSTM has no forward derivative either.
            return transform(lambda x: call(layer, x), x)

    assert_same_as_cpu(device, run, rand(4, 3), rtol=1e-4, atol=1e-5)
