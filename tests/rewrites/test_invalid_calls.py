"""A formula hands on a call that it cannot take, so the program gets PyTorch's own error and not one of ours."""

import pytest
import torch
import torch.nn.functional as F
from support import rand

aten = torch.ops.aten
INDEX = torch.tensor([[0, 1], [1, 0]])

CALLS = {
    "resizing to nothing": (lambda x: aten.upsample_bicubic2d(x, [0, 0], True), rand(1, 1, 2, 2)),
    "resizing at the wrong rank": (lambda x: aten.upsample_bilinear2d(x, [3, 3], True), rand(1, 2, 2)),
    "too many indices": (lambda x, i: x.index_put((i, i), x[0]), rand(3), INDEX),
    "values that do not broadcast": (lambda x, i: x.index_put_((i,), x), rand(3), INDEX),
    "a source of another rank": (lambda x, i: x.scatter_add(0, i, x[None]), rand(3, 2), INDEX),
    "a slice along no dim": (lambda x: x.slice_scatter(x, 5), rand(3, 2)),
    "strides past the end": (lambda x: x.as_strided_scatter(x, [2, 2], [200, 200]), rand(2, 2)),
    "uneven groups": (lambda x: F.channel_shuffle(x, 2), rand(1, 3, 2)),
    "a divisor of zero": (lambda x: F.avg_pool3d(x, 2, divisor_override=0), rand(1, 1, 2, 2, 2)),
    "the variance of integers": (torch.var, INDEX),
    "too few class weights": (lambda x, t: F.nll_loss(x, t[0], x[0, :1], ignore_index=-1), rand(2, 3), INDEX),
    "padding that int32 cannot hold": (lambda x: F.pad(x.int(), (1, 1), value=2**40), rand(3)),
}


@pytest.mark.directml
@pytest.mark.usefixtures("shimmed")
@pytest.mark.parametrize("name", CALLS)
def test_an_invalid_call_raises_the_cpus_error(name, device):
    function, *inputs = CALLS[name]
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(*inputs)
    with pytest.raises(expected.type) as raised:
        function(*(each.to(device) for each in inputs))
    assert str(raised.value) == str(expected.value)


@pytest.mark.directml
@pytest.mark.usefixtures("shimmed")
def test_the_nuclear_norm_needs_a_matrix(device):
    with pytest.raises(RuntimeError, match="1D or 2D"):
        torch.norm(rand(2, 3, 4).to(device), "nuc")
