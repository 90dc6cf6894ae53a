"""Calls that go wrong on bare torchvulkan: they raise, or differ from the CPU."""

import torch
from support import rand

DOUBLES = rand(6, dtype=torch.float64) / 3


def digits(function):
    """The result to 12 decimals, as integers, which are compared exactly."""
    return lambda x: (function(x).cpu() * 1e12).round().long().to(x.device)


#: By name, a function and its inputs on the CPU.
FAULTS = {
    "float64 exp": (digits(torch.exp), DOUBLES),
    "float64 softmax": (digits(lambda x: x.softmax(0)), DOUBLES),
    "complex variance": (torch.var, torch.complex(rand(5), rand(5, seed=1))),
    "lgamma of infinity": (torch.lgamma, torch.tensor([torch.inf]).half()),
    "tanh of a small number": (lambda x: x.tanh() / x, torch.tensor([1e-8])),
    "logaddexp of NaN": (lambda x: x.logaddexp(x.flip(0)), torch.tensor([torch.nan, 1])),
    "float16 sigmoid": (lambda x: x.sigmoid() * 1e4, torch.tensor([-12.0]).half()),
    "float16 addcmul": (lambda x: x.addcmul(x, x, value=0.01), torch.tensor([300.0]).half()),
    "float16 add with alpha": (lambda x: x.add(-x, alpha=2), torch.full([64], 6e4).half()),
    "float16 std": (torch.std, torch.tensor([300.0, -300]).half()),
    "layer_norm of equal values": (lambda x: torch.layer_norm(x, [7], eps=1e-12), torch.full((2, 7), 123.4)),
    "batch_norm's mean of equal values": (
        lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1] - x[0, :, 0],
        torch.full((2, 2, 700), 123.4),
    ),
    "cumprod of 0 and many tens": (lambda x: x.cumprod(0), torch.tensor([0.0] + [10] * 999)),
    "whole power of ten": (lambda x: (10**x).long(), torch.arange(7.0)),
    "grid_sample at NaN": (
        lambda image, grid: torch.nn.functional.grid_sample(image, grid, align_corners=False),
        rand(1, 1, 4, 4),
        torch.full((1, 1, 1, 2), torch.nan),
    ),
    "float16 multiplied into float32": (
        lambda x: torch.prod(x, 0, out=x.new_empty((), dtype=torch.float32)),
        torch.tensor([300.0, 300]).half(),
    ),
    "histc of integers": (lambda x: (x.float() if x.is_cpu else x).histc(3, 0, 2).long(), torch.tensor([0, 2, 2])),
    "bool plus float": (torch.add, rand(4) > 0, rand(4, seed=1)),
    "comparison in place": (lambda x: x.clone().gt_(0), rand(4)),
    "logical_or in place": (lambda x: x.clone().logical_or_(x.flip(0)), rand(4).relu()),
    "sparse mm": (torch.sparse.mm, rand(2, 3).relu().to_sparse(), rand(3, 2)),
    "LSTM cell": (lambda x, h, w: torch.lstm_cell(x, (h, h), w, w), rand(2, 3), rand(2, 3, seed=1), rand(12, 3)),
}
#: These crash or hang the bare backend, so they are only run with the shim.
FATAL = {
    "nll_loss of an empty batch": (torch.nn.functional.nll_loss, rand(0, 3), torch.zeros(0, dtype=torch.int64)),
    "igamma": (lambda x: (x.igamma(x), x.igammac(x)), rand(4).abs()),
}
