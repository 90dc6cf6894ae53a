"""Calls that go wrong on bare torchvulkan: they raise, or differ from the CPU."""

import torch
from support import rand

#: By name, a function and its inputs on the CPU.
FAULTS = {
    "sparse mm": (torch.sparse.mm, rand(2, 3).relu().to_sparse(), rand(3, 2)),
    "LSTM cell": (lambda x, h, w: torch.lstm_cell(x, (h, h), w, w), rand(2, 3), rand(2, 3, seed=1), rand(12, 3)),
}
