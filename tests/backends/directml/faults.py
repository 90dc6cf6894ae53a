"""Calls that go wrong on bare torch-directml: they die, raise, differ from the CPU, or quietly copy to the host."""

import math

import torch
import torch.nn.functional as F
from support import rand, with_gradients

aten = torch.ops.aten
BIG = torch.tensor([2**40 + 1, -(2**35) - 3, 2**24 + 1])
INDEX = torch.tensor([[0, 2, 2], [1, 1, 0]])
RANK_5, RANK_6 = (2, 1, 2, 3, 2), (2, 2, 1, 2, 3, 2)


SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 0.5, -2.0, 3.0])


def leaf(*shape, seed=0):
    return rand(*shape, seed=seed).requires_grad_()


def trained(function, *inputs):
    return with_gradients(function), *inputs


def roi_align(image, boxes):
    from torchvision import ops

    return ops.roi_align(image, boxes, 3, sampling_ratio=2)


def nms(boxes, scores):
    from torchvision import ops

    return ops.nms(*((boxes.float(), scores.float()) if boxes.is_cpu else (boxes, scores)), 0.5)


#: By name, a function and its inputs on the CPU.
FAULTS = {
    "cat with an empty tensor": (lambda x, y: torch.cat([x, y], 1), rand(2, 0), rand(2, 3)),
    "product over an empty axis": (torch.mm, rand(2, 0), rand(0, 3)),
    "an expert that no token picks": trained(
        lambda x, i, w: x.index_add(0, i, F.silu(x[i] @ w)), leaf(3, 2), INDEX[0, :0], leaf(2, 2)
    ),
    "float64 exp": (torch.exp, rand(5, dtype=torch.float64)),
    "flip along a negative dim": (lambda x: x.flip(-1), rand(2, 3)),
    "gather along a negative dim": (lambda x, i: x.gather(-1, i), rand(2, 3), INDEX),
    "sort of a 0-dim tensor": (torch.sort, rand()),
    "sum at rank 6": (lambda x: x.sum((1, 4)), rand(*RANK_6)),
    "broadcast at rank 6": (torch.mul, rand(*RANK_6), rand(2, 1, 2, 1, 1, 2)),
    "kron, which works at rank 14": (torch.kron, rand(1, *RANK_6), rand(1, *RANK_6, seed=1)),
    "mse_loss at rank 6": (F.mse_loss, rand(*RANK_6), rand(*RANK_6, seed=1)),
    "batch_norm at rank 6": trained(lambda x: F.batch_norm(x, None, None, training=True), leaf(*RANK_6)),
    "masked_fill at rank 5": (lambda x, m: x.masked_fill(m, 2.0), rand(*RANK_5), rand(*RANK_5, dtype=torch.bool)),
    "layer_norm at rank 5": trained(lambda x: F.layer_norm(x, [3, 2]), leaf(*RANK_5)),
    "repeat at rank 5": (lambda x: x.repeat(1, 2, 1, 2, 1), rand(*RANK_5)),
    "prelu at rank 4": trained(F.prelu, leaf(2, 3, 2, 2), leaf(3)),
    "scatter with a small index": (lambda x, i: x.scatter(1, i, 1.0), rand(3, 4), INDEX[:, :2]),
    "unbatched avg_pool3d": (lambda x: F.avg_pool3d(x, 2), rand(2, 4, 4, 4)),
    "unbatched nll_loss": trained(F.nll_loss, leaf(4), torch.tensor(2)),
    "batch_norm of one channel": trained(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), leaf(3, 1, 4), leaf(1), leaf(1, seed=1)
    ),
    "norm that keeps every dim": (lambda x: torch.linalg.vector_norm(x, keepdim=True), rand(2, 3)),
    "conv3d": trained(F.conv3d, leaf(1, 2, 3, 3, 3), leaf(2, 2, 2, 2, 2)),
    "hardswish under a transposed gradient": trained(lambda x: F.hardswish(x * 4).t(), leaf(3, 4)),
    "hardsigmoid under a transposed gradient": trained(lambda x: F.hardsigmoid(x * 4).t(), leaf(3, 4)),
    "gradient of a float16 tanh": (aten.tanh_backward, rand(4).half(), rand(4, seed=1).half()),
    "float16 addcmul of large factors": (lambda x: x.addcmul(x, x, value=1e-3), rand(4).half() * 2000),
    "gelu of a transposed input": trained(lambda x: F.gelu(x.t()), leaf(3, 4)),
    "tanh gelu of a transposed input": (lambda x: F.gelu(x.t(), approximate="tanh"), rand(3, 4)),
    "nll_loss with a strided weight": trained(
        lambda x, t, w: F.nll_loss(x, t, w[::2], reduction="none"), leaf(3, 4), INDEX[0], rand(8)
    ),
    "logical_and of floats": (torch.logical_and, rand(4), rand(4).relu()),
    "float times bool": (torch.mul, rand(4), rand(4, dtype=torch.bool, seed=1)),
    "float times True": (lambda x: x * True, rand(4)),
    "float16 and a CPU tensor": (
        lambda x: (x * torch.tensor(70000.0), x - torch.tensor(0.5).half(), x < torch.tensor(0.1)),
        rand(6, dtype=torch.float16) / 2,
    ),
    "where with a CPU tensor": (lambda x: torch.where(x > 0, x, torch.tensor(2.0)), rand(6)),
    "masked_fill with a tensor": (lambda x: x.masked_fill(x > 0, torch.tensor(2.0)), rand(6)),
    "batch_norm under autocast": trained(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        rand(4, 2, dtype=torch.float16).requires_grad_(),
        leaf(2),
        leaf(2, seed=1),
    ),
    "a host scalar first": (lambda x: torch.tensor(2.0) / x, rand(4)),
    "a number minus int64": (lambda x: 1 - x, BIG),
    "log2 of integers": (torch.log2, torch.tensor([1, 2, 5])),
    "float16 floor_divide": (torch.floor_divide, (rand(999) * 100).half(), (rand(999, seed=1) * 3).half()),
    "float16 times bools": (lambda x: x.half() * (x > 0), rand(6)),
    "negative of uint8": (lambda x: (-x, x // 2), rand(6, dtype=torch.uint8)),
    "uint8 that wraps": (lambda x: x * x * x - 200, rand(6, dtype=torch.uint8)),
    "amax of bools": (lambda x: x.amax(0), rand(2, 3, dtype=torch.bool)),
    "sum of uint8": (torch.sum, rand(6, dtype=torch.uint8)),
    "neg of int64": (torch.neg, BIG),
    "floor_divide of int64": (torch.floor_divide, BIG, torch.tensor([3, 7, -1])),
    "int64 across bit 31": (
        lambda x: (x > 0, x <= x[:, None], x.clamp(min=7), x.argmin(), x[:2].max(), x.sort(), x.topk(2)),
        torch.tensor([2**31, 5, 2**32 + 2**31, 2**32 + 1, -1, -(2**31) - 1]),
    ),
    "int64 at its limits": (
        lambda x: (x.amax(1), x.amin(1), x.max()),
        torch.tensor([[-(2**63)] * 2, [2**63 - 1] * 2, [2**31, 5]]),
    ),
    "sort with a NaN": (lambda x: (x.sort(), x.topk(2), x.argmax()), torch.tensor([3.0, math.nan, 1.0, 2.0])),
    "add of int64 with alpha": (lambda x: x.add(x, alpha=3), BIG),
    "int64 plus a number": (lambda x: x + 1, BIG),
    "int64 times a number": (lambda x: x * 3, BIG),
    "bools and a host scalar": (lambda x: (x & True, x | False, x ^ True), rand(6, dtype=torch.bool)),
    "arange past 2**24": (lambda x: torch.arange(2**40, 2**40 + 3, device=x.device), rand(1)),
    "arange near 0": (lambda x: torch.arange(-1e4, 1, 0.1, device=x.device)[-20:], rand(1)),
    "arange to a fraction": (lambda x: torch.arange(3.1, dtype=torch.int64, device=x.device), rand(1)),
    "transposed convolution": trained(
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, groups=2, dilation=2),
        leaf(1, 4, 3, 3),
        leaf(4, 2, 2, 3),
    ),
    "padded convolution to one pixel": trained(
        lambda x, w: F.conv2d(x, w, stride=3, padding=1), leaf(2, 2, 3, 3), leaf(2, 2, 3, 3, seed=1)
    ),
    "bilinear interpolate": trained(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), leaf(1, 1, 3, 4)),
    "uneven adaptive pool": trained(lambda x: F.adaptive_avg_pool2d(x, 3), leaf(1, 2, 5, 7)),
    "avg_pool2d with ceil_mode": trained(lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True), leaf(1, 1, 6, 6)),
    "avg_pool2d with a divisor": trained(lambda x: F.avg_pool2d(x, 2, divisor_override=3), leaf(1, 1, 4, 4)),
    "indices of max_pool2d": (lambda x: F.max_pool2d(x, 2, return_indices=True), rand(2, 2, 4, 4)),
    "roi_align of a thin box": trained(roi_align, leaf(1, 2, 8, 8), torch.tensor([[0, 4, 4, 4.3, 4.4]])),
    "float16 nms": (nms, torch.tensor([[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]).half(), rand(3).half()),
    "reflect padding": trained(lambda x: F.pad(x, (2, 2, 0, 0), "reflect"), leaf(1, 1, 4, 4)),
    "constant padding that crops": (lambda x: F.pad(x, (-1, 2)), rand(2, 4)),
    "replicate padding that crops": (lambda x: F.pad(x, (-1, 2), "replicate"), rand(1, 2, 4)),
    "var": (torch.var, rand(3)),
    "cross_entropy per row": trained(lambda x, t: F.cross_entropy(x, t, reduction="none"), leaf(3, 4), INDEX[0]),
    "mse_loss per element": trained(lambda x, y: F.mse_loss(x, y, reduction="none"), leaf(3, 4), rand(3, 4, seed=1)),
    "nll_loss that ignores -1": trained(lambda x, t: F.nll_loss(x, t, ignore_index=-1), leaf(3, 4), INDEX[0] - 1),
    "nll_loss that ignores all": trained(
        lambda x, t: F.nll_loss(x, t, reduction="sum"), leaf(3, 4), torch.full((3,), -100)
    ),
    "cross_entropy of sequences": trained(lambda x, t: F.cross_entropy(x, t, reduction="none"), leaf(2, 3, 3), INDEX),
    "truncating division in place": (lambda x, y: x.div_(y, rounding_mode="trunc"), rand(6) * 9, rand(6, seed=1)),
    "scatter_add with collisions": (lambda x, i: x.scatter_add(1, i, x), rand(2, 3), INDEX),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, 1, 3), rand(2, 4), rand(2, 2, seed=1)),
    "kaiser_window": (lambda x: torch.kaiser_window(5, device=x.device), rand(1)),
    "fftfreq": (lambda x: torch.fft.fftfreq(4, device=x.device), rand(1)),
    "linspace between tensors": (lambda a, b: torch.linspace(a, b, 5, device=a.device), rand(), rand(seed=1)),
    "istft": (lambda x, w: torch.istft(torch.view_as_complex(x), 8, 2, window=w), rand(5, 6, 2), rand(8).abs() + 1),
    "arange into a longer tensor": (lambda out: torch.arange(3.0, out=out), rand(5)),
    "arange into a column": (lambda out: torch.arange(3.0, out=out), rand(3, 1)),
    "the end of a linspace": (lambda x: torch.linspace(1, 0, 10, device=x.device).sqrt(), rand()),
    "hardtanh with a bound of NaN": (lambda x: F.hardtanh(x, -2, math.nan), rand(3)),
    "linspace into an empty tensor": (lambda out: torch.linspace(0, 1, 5, out=out), rand(0)),
    "triu of infinities": (lambda x: x.triu(1), torch.full((3, 3), -math.inf)),
    "layer_norm over one element": (lambda x, w: F.layer_norm(x, [1], w) * 1e6, rand(1) * 9, rand(1) * 9),
    "layer_norm of equal values": (lambda x: F.layer_norm(x, [7], eps=1e-12), torch.full((2, 7), 123.4)),
    "product of 0 and many tens": (torch.prod, torch.tensor([0.0] + [10] * 99)),
    "whole power of ten": (lambda x: (10**x).long(), torch.arange(7.0)),
    "layer_norm with no weight": trained(lambda x: F.layer_norm(x, [4]), leaf(3, 4)),
    "baddbmm that ignores its addend": (
        lambda a, x: torch.baddbmm(a, x, x, beta=0),
        torch.full((1, 2, 2), math.nan),
        rand(1, 2, 2),
    ),
    "dropout's backward": (lambda g, m: aten.native_dropout_backward(g, m, 2.0), rand(6), rand(6, dtype=torch.bool)),
    "threshold of the largest float16": (lambda x: F.threshold(x, 0.0, 1), torch.tensor([0.0, 65504.0]).half()),
    "masked_select": (torch.masked_select, rand(2, 3), rand(3, dtype=torch.bool)),
    "softplus with a threshold": trained(lambda x: F.softplus(x, threshold=0.2), leaf(6)),
    "norm of order 3": (lambda x: torch.linalg.vector_norm(x, 3), rand(6)),
    "normalize to order 0.5": (lambda x: F.normalize(x, p=0.5), rand(2, 3)),
    "cdist": trained(lambda x, y: torch.cdist(x, y, p=3), leaf(2, 3, 2), leaf(2, 4, 2, seed=1)),
    "max with a NaN": (torch.max, torch.tensor([1.0, math.nan, 2.0])),
    "clamp of special values": (lambda x: x.clamp(min=0), torch.tensor([math.inf, math.nan, -1.0])),
    "zero to a tensor of zeros": (lambda x: x**x, torch.tensor([0.0, 2.0])),
    "zero to the power 0": (lambda x: x**0, torch.tensor([0.0, 2.0])),
    "a number to special powers": (lambda x: (0.0**x, (-1.0) ** x), SPECIAL),
    "infinite and undefined powers": (lambda x: (x**math.inf, x**math.nan, math.inf**x), SPECIAL),
    "remainder by infinity": (lambda x: x % math.inf, SPECIAL),
    "relu of NaN": (F.relu, SPECIAL),
    "log_softmax of NaN": (lambda x: x.log_softmax(0), torch.tensor([1.0, math.nan, 0.0])),
    "cross_entropy with a masked class": trained(
        F.cross_entropy, torch.tensor([[-math.inf, 1, 2], [0, 3, -math.inf]], requires_grad=True), INDEX[1, 1:]
    ),
    "cross_entropy that ignores all": trained(F.cross_entropy, leaf(3, 4), torch.full((3,), -100)),
    "a mask plus a term with alpha": (
        lambda x: x.add(torch.ones_like(x), alpha=0.5),
        torch.tensor([torch.finfo().min]),
    ),
    "remainder of a large float": (lambda x: (x % 7, x // 0.1), torch.tensor([1e8, 1.0])),
    "tanh of a small number": (lambda x: x.tanh() / x, torch.tensor([1e-8])),
    "asin": (torch.asin, rand(99)),
    "float16 sinc": (lambda x: x.sinc() * 1e3, torch.tensor([0.992, -3688]).half()),
    "float16 tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), torch.tensor([-3.8]).half()),
    "gradient of a large softplus": trained(F.softplus, torch.tensor([100.0], requires_grad=True)),
    "gradient of leaky_relu at 0": trained(F.leaky_relu, torch.zeros(2, requires_grad=True)),
    "add with alpha=0": (lambda x, y: x.add(y, alpha=0), rand(3), rand(2, 3)),
    "addmm with alpha=0": (lambda x, y: x.addmm(y, y, alpha=0), rand(2, 2), torch.full((2, 2), math.nan)),
    "addcmul with value=0": (lambda x, y: x.addcmul(y, y, value=0), rand(3), rand(2, 3)),
    "masked_fill of bools with 0.5": (lambda x: x.masked_fill(~x, 0.5), rand(6, dtype=torch.bool)),
    "logical_not of floats": (torch.logical_not, rand(4).relu()),
    "float16 erfc": (lambda x: x.erfc() * 1e4, torch.tensor([0.5, 3.0]).half()),
    "log1p of a small number": (lambda x: x.log1p() / x, torch.tensor([1e-8, -1e-6])),
    "index": (lambda x, i: x[i], rand(3, 2), INDEX),
    "bicubic interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), rand(1, 1, 3, 4)),
    "seeded draws": (
        lambda p: (torch.manual_seed(0) and p.multinomial(2), p.multinomial(5, replacement=True), p.bernoulli()),
        rand(3, 4).abs(),
    ),
    "reciprocal of a float64 scalar": (torch.reciprocal, torch.tensor(3.0, dtype=torch.float64)),
    "float16 layer_norm of large values": (lambda x: F.layer_norm(x, [32]), (rand(3, 32) * 900).half()),
    "float16 batch_norm of large values": (
        lambda x: F.batch_norm(x.float() if x.is_cpu else x, None, None, training=True).half(),
        (rand(32, 2) * 900).half(),
    ),
    "gradient of a float16 layer_norm of large values": trained(
        lambda x: F.layer_norm(x.float() if x.is_cpu else x, [32]).half(), (rand(3, 32) * 900).half().requires_grad_()
    ),
    "float16 nll_loss of many rows": (
        lambda x, t: F.nll_loss(x.float() if x.is_cpu else x, t).half(),
        torch.full((8192, 2), -10.0).half(),
        torch.zeros(8192, dtype=torch.int64),
    ),
    "float16 mse_loss with an outlier": (
        lambda x: F.mse_loss(x.float() if x.is_cpu else x, torch.zeros_like(x)).half(),
        torch.tensor([300.0, 0, 0, 0]).half(),
    ),
    "float16 summed as float32": (lambda x: x.sum(dtype=torch.float32), torch.full((3,), 6e4).half()),
    "a float16 cumsum near the largest": (lambda x: x.cumsum(0), torch.tensor([65504, 6]).half()),
    "a long cumsum": (lambda x: x.cumsum(0), torch.full((20_000,), 0.0055)),
    "LSTM": (
        lambda x, h, w: torch.lstm(x, (h, h), (w, w), False, 1, 0.0, False, False, False),
        rand(4, 2, 3),
        rand(1, 2, 3),
        rand(12, 3),
    ),
    "embedding's backward": trained(F.embedding, INDEX, leaf(3, 2)),
    "unique with counts": (lambda x: x.unique(return_counts=True), INDEX),
}
