"""Calls that go wrong on bare pytorch_dlprim: they raise, or differ from the CPU."""

import math

import torch
import torch.nn.functional as F
from support import rand, with_gradients

aten = torch.ops.aten
WITHOUT_KERNELS = 'patch = [{ name = "dlprim.kernels", enabled = false, reason = "As without pyopencl." }]'
BIG = torch.tensor([2**40 + 1, -(2**35) - 3, 2**24 + 1])
MASK = rand(2, 3, dtype=torch.bool)


def leaf(*shape, seed=0):
    return rand(*shape, seed=seed).requires_grad_()


def trained(function, *inputs):
    return with_gradients(function), *inputs


def fill_the_tail(x):
    x[2:].fill_(1)
    x[1:].mul_(2)
    return x


def transposed(x, weight):
    return F.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=3, dilation=4)


def draw_into_the_head(x):
    x[:2].uniform_().zero_()
    return x


def draws_repeat(x):
    first, second = (x.clone().normal_(generator=torch.Generator().manual_seed(3)) for _ in range(2))
    return first == second


def running_variance(x):
    """Not the normalized values, in which the CPU itself loses digits."""
    F.batch_norm(x, x.new_zeros(1), variance := x.new_ones(1), training=True)
    return variance


def second_derivative(x, weight):
    (slope,) = torch.autograd.grad(F.linear(x, weight).relu().pow(2).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), weight)


#: By name, a function and its inputs on the CPU.
FAULTS = {
    "cat onto an empty cache": (lambda x, y: torch.cat([x, y], -2), rand(0), rand(2, 3, 2)),
    "arange near 0": (lambda x: torch.arange(-1e4, 1, 0.1, device=x.device)[-20:], rand(1)),
    "product over an empty axis": (torch.mm, rand(2, 0), rand(0, 3)),
    "group_norm of no images": (lambda x: F.group_norm(x, 2), rand(0, 6, 3)),
    "logsumexp, which sums into an empty out": (lambda x: x.logsumexp(1), rand(2, 3)),
    "tanh of a 0-dim tensor": (torch.tanh, rand()),
    "unreduced mse_loss of 0-dim tensors": (lambda x, y: F.mse_loss(x, y, reduction="none"), rand(), rand(seed=1)),
    "softmax along dim -2": trained(lambda x: x.softmax(-2), leaf(2, 3, 4)),
    "softmax down a matrix": trained(lambda x: x.softmax(0), leaf(2, 3)),
    "sum at rank 9": (lambda x: x.neg().sum(1), rand(2, 2, 1, 1, 2, 1, 1, 2, 2)),
    "conv2d with a transposed weight": (lambda x, w: F.conv2d(x, w.mT), rand(1, 2, 4, 4), rand(3, 2, 2, 3)),
    "unbatched avg_pool2d": (lambda x: F.avg_pool2d(x, 2), rand(3, 4, 4)),
    "int times 0.5": (lambda x: x * 0.5, torch.arange(4)),
    "integer sum into a float32 out": (lambda x, out: torch.add(x, 1, out=out), torch.arange(3), rand(3)),
    "true division of integers": (torch.div, torch.arange(4), torch.arange(4) + 2),
    "sigmoid of integers": (torch.sigmoid, torch.arange(4)),
    "int64 conv2d": (F.conv2d, rand(1, 2, 4, 4, dtype=torch.int64), rand(3, 2, 2, 2, dtype=torch.int64)),
    "sum of bools": (lambda x: (x + x).int(), MASK),
    "int64 mm": (torch.mm, BIG.view(1, 3), torch.arange(6).view(3, 2)),
    "int64 relu": (torch.relu, torch.arange(-2, 2)),
    "host scalar over a tensor": (lambda x: torch.tensor(2.0) / x, rand(3) + 2),
    "int64 plus a large number": (lambda x: x + (2**24 + 1), BIG),
    "logit": (torch.logit, rand(4) * 0.4 + 0.5),
    "round of halves": (torch.round, torch.tensor([0.5, 1.5, 2.5, -0.5, -2.5, 2.0**23 + 1, 0.7])),
    "amax with a NaN": (lambda x: x.amax(1), torch.tensor([[1, math.nan, 2], [math.nan, 0, 1], [1, 3, 2]])),
    "amax of a masked row": (lambda x: x.amax(1), torch.tensor([[-math.inf, -math.inf], [0, 1]])),
    "argmax of a masked row": (lambda x: x.argmax(1), torch.tensor([[-math.inf, -math.inf], [0, 1]])),
    "relu of NaN": trained(F.relu, torch.tensor([math.nan, -1, 1], requires_grad=True)),
    "layer_norm beside a large mean": (lambda x: F.layer_norm(x, [4]), torch.tensor([[0.0, 1, 2, 5]]) + 8192),
    "batch_norm beside a large mean": (running_variance, torch.tensor([[0.0], [1], [2], [5]]) + 8192),
    "hardswish at its corners": trained(F.hardswish, torch.tensor([-3.0, 3], requires_grad=True)),
    "max_pool2d of NaN": (lambda x: F.max_pool2d(x, (1, 2)), torch.tensor([[[[1, math.nan, -math.inf, -math.inf]]]])),
    "relu6 at its bounds": trained(F.relu6, torch.tensor([0.0, 3, 6], requires_grad=True)),
    "cross_entropy with padding": trained(F.cross_entropy, leaf(3, 4), torch.tensor([1, -100, 3])),
    "dilated conv_transpose2d": trained(transposed, leaf(1, 2, 3, 3), leaf(2, 2, 2, 2, seed=1)),
    "seeded generator": (draws_repeat, rand(8)),
    "weighted BCE": trained(lambda x, y, w: F.binary_cross_entropy(x.sigmoid(), y, w), leaf(4), rand(4).abs(), rand(4)),
    "dropout backward by a bool mask": (lambda x, m: aten.native_dropout_backward(x, m, 2.0), rand(2, 3), MASK),
    "conv3d": trained(F.conv3d, leaf(1, 2, 3, 3, 3), leaf(2, 2, 2, 2, 2, seed=1)),
    "avg_pool2d with ceil_mode": trained(lambda x: F.avg_pool2d(x, 2, ceil_mode=True), leaf(1, 2, 5, 5)),
    "avg_pool2d with a divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=3), rand(1, 2, 4, 4)),
    "uneven adaptive pool": trained(lambda x: F.adaptive_avg_pool2d(x, 3), leaf(1, 2, 5, 5)),
    "broadcast masked_select": (torch.masked_select, rand(2, 3), MASK[0]),
    "inverse STFT": (lambda x, w: torch.istft(x, 8, window=w), rand(5, 9, dtype=torch.complex64), torch.ones(8)),
    "bfloat16 masked_select": (torch.masked_select, rand(2, 3, dtype=torch.bfloat16), MASK[0]),
    "bfloat16 avg_pool2d": (lambda x: F.avg_pool2d(x, 2), rand(1, 2, 4, 4, dtype=torch.bfloat16)),
    # Stand-ins
    "bfloat16 sum of two": (torch.add, rand(4, dtype=torch.bfloat16), rand(4, dtype=torch.bfloat16, seed=1)),
    "float64 mm": (torch.mm, rand(2, 3, dtype=torch.float64), rand(3, 2, dtype=torch.float64)),
    "complex product": (lambda x: x * 1j, rand(3, dtype=torch.complex64)),
    "sparse mm": (torch.sparse.mm, MASK.float().to_sparse(), rand(3, 2)),
    # Patches
    "writes at an offset": (fill_the_tail, rand(4)),
    "a draw into part of a tensor": (draw_into_the_head, rand(8)),
    "conversion to bool": (lambda x: x.bool().float(), torch.tensor([0, 0.5, 256, -2])),
    "second derivative of linear and relu": (second_derivative, leaf(2, 3), leaf(4, 3, seed=1)),
    "dilated max_pool2d": trained(lambda x: F.max_pool2d(x, 2, dilation=2), leaf(1, 2, 5, 5)),
    "instance_norm": trained(F.instance_norm, leaf(2, 3, 5)),
}

#: Calls that are right without their rule. `benchmarks/opencl_rewrites.py` shows what it saves.
SLOW = {"inverse of a small matrix": (torch.linalg.inv, rand(3, 3) + 3 * torch.eye(3))}
