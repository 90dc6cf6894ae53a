"""A call at a realistic size for each rewrite. A scale multiplies the first axis of its tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from autoshim.ops.call import tensors_in


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    below: int = 100  #: For integers. The first axis does not scale it.
    scales: bool = True
    trained: bool = True

    def make(self, scale: float, device: torch.device, filled: bool) -> Tensor:
        shape = (math.ceil(self.shape[0] * scale), *self.shape[1:]) if self.scales else self.shape
        if not filled:
            tensor = torch.empty(shape, dtype=self.dtype, device=device)
        elif self.dtype.is_floating_point:
            tensor = torch.rand(shape, dtype=self.dtype, device=device) * 2 - 1
        else:
            tensor = torch.randint(2 if self.dtype == torch.bool else self.below, shape, device=device).to(self.dtype)
        return tensor.requires_grad_(self.trained and self.dtype.is_floating_point)


Case = tuple[Any, ...]


def passes(
    case: Case, scale: float, device: torch.device, filled: bool
) -> Iterator[tuple[Callable[[], Any], list[Tensor]]]:
    """The forward pass and then the backward one, each with the tensors that it reads."""
    function, *described = case
    inputs = [each.make(scale, device, filled) for each in described]
    yield functools.partial(function, *inputs), inputs
    result = tensors_in([function(*inputs)])[0]
    if result.requires_grad:
        grad, wanted = (
            torch.ones(result.shape, dtype=result.dtype, device=device),
            [x for x in inputs if x.requires_grad],
        )
        yield lambda: torch.autograd.grad(result, wanted, grad, retain_graph=True), [*inputs, grad]


def floats(*shape: int, **options: Any) -> Input:
    return Input(shape, **options)


def data(*shape: int, **options: Any) -> Input:
    return Input(shape, trained=False, **options)


def fixed(*shape: int, **options: Any) -> Input:
    return Input(shape, scales=False, **options)


def ints(*shape: int, below: int = 100, **options: Any) -> Input:
    return Input(shape, torch.int64, below, **options)


def each_of(names: str, *inputs: Input) -> dict[str, Case]:
    return {name: (getattr(F, name, None) or getattr(torch, name), *inputs) for name in names.split()}


def resized(mode: str, factor: float = 2, **options: Any) -> Callable[[Tensor], Tensor]:
    return functools.partial(F.interpolate, scale_factor=factor, mode=mode, **options)


HALF = torch.float16
ROWS, UNTRAINED, INTEGERS, MASK = (
    floats(4096, 2048),
    data(4096, 2048),
    ints(4096, 1024),
    Input((4096, 2048), torch.bool),
)
IMAGES, VOLUMES = floats(8, 64, 128, 128), floats(2, 32, 32, 64, 64)
EDGES, TARGETS, NODES = floats(1_000_000, 64), ints(1_000_000, below=100_000), fixed(100_000, 64)
CACHE, PLACE, TOKEN = data(8, 32, 4096, 128, dtype=HALF), ints(1, scales=False), data(8, 32, 1, 128, dtype=HALF)

#: By name, a function and its inputs.
CASES: dict[str, Case] = {
    "scatter_add": (lambda x, i, y: x.scatter_add(0, i[:, None].expand(y.shape), y), NODES, TARGETS, EDGES),
    "accumulating index_put": (lambda x, i, y: x.index_put((i,), y, accumulate=True), NODES, TARGETS, EDGES),
    "index_put_ of a token": (lambda x, i, y: torch.ops.aten.index_put_(x, [None, None, i], y), CACHE, PLACE, TOKEN),
    "index_copy_ of a token": (lambda x, i, y: x.index_copy_(2, i, y), CACHE, PLACE, TOKEN),
    "nll_loss": (lambda x, i: F.nll_loss(x, i, ignore_index=-1), floats(1024, 50257), ints(1024, below=50257)),
    "grid_sample": (
        lambda x, at: F.grid_sample(x, at, align_corners=False),
        floats(8, 64, 256, 256),
        floats(8, 256, 256, 2),
    ),
    "bicubic": (resized("bicubic"), IMAGES),
    "bilinear": (resized("bilinear"), IMAGES),
    "conv3d": (lambda x, w: F.conv3d(x, w, padding=1), VOLUMES, fixed(32, 32, 3, 3, 3)),
    "conv_transpose3d": (
        lambda x, w: F.conv_transpose3d(x, w, stride=2),
        floats(2, 32, 16, 32, 32),
        fixed(32, 32, 2, 2, 2),
    ),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, stride=2), IMAGES, fixed(64, 32, 4, 4)),
    "grid_sample of a frame": (
        lambda x, at: F.grid_sample(x, at, align_corners=False),
        floats(1, 3, 1080, 1920),
        floats(1, 1080, 1920, 2),
    ),
    "nearest": (resized("nearest", 1.5), IMAGES),
    "trilinear": (resized("trilinear"), floats(2, 8, 32, 64, 64)),
    "antialiased": (resized("bicubic", 0.25, antialias=True), IMAGES),
    "float16 bilinear": (resized("bilinear"), floats(8, 64, 128, 128, dtype=HALF)),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 7), IMAGES),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 7), IMAGES),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True), IMAGES),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "max_pool2d, ceil_mode": (lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), IMAGES),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), VOLUMES),
    "max_unpool2d": (lambda x, i: F.max_unpool2d(x, i, 2), floats(8, 64, 64, 64), ints(8, 64, 64, 64)),
    **{
        f"{mode} pad": (functools.partial(F.pad, pad=(3,) * 4, mode=mode), IMAGES)
        for mode in ("constant", "reflect", "replicate")
    },
    "unfold": (lambda x: F.unfold(x, 3), floats(8, 16, 128, 128)),
    "windows": (lambda x: x.unfold(1, 64, 16) * 2, ROWS),
    "roll": (lambda x: x.roll((3, 3), (2, 3)), IMAGES),
    "repeat": (lambda x: x.repeat(2, 2), ROWS),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 4), data(8, 64, 128, 128)),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, 8, 72), ROWS, floats(4096, 64)),
    "embedding": (F.embedding, ints(64, 512, below=30522), fixed(30522, 768)),
    "embedding_bag": (F.embedding_bag, ints(4096, 32, below=100_000), NODES),
    "index": (lambda x, i: x[i], NODES, TARGETS),
    "gather": (lambda x, i: x.gather(1, i), ROWS, ints(4096, 64)),
    "histogram by index_add": (lambda x, i, y: x.index_add(0, i, y), fixed(256), ints(4_000_000), data(4_000_000)),
    "scatter_reduce": (
        lambda x, i, y: x.scatter_reduce(0, i[:, None].expand(y.shape), y, "amax"),
        NODES._replace(trained=False),
        TARGETS,
        data(1_000_000, 64),
    ),
    "index_fill": (lambda x, i: x.index_fill(1, i, 0), ROWS, ints(64, scales=False)),
    "index_put by a mask": (lambda x, m: x.index_put((m,), x.new_zeros(())), UNTRAINED, MASK),
    "masked_scatter": (torch.masked_scatter, data(800, 2048), Input((800, 2048), torch.bool), data(800, 2048)),
    "take": (torch.take, UNTRAINED, INTEGERS),
    "float16 group_norm": (
        lambda x, w: F.group_norm(x, 32, w, w),
        floats(2, 320, 128, 128, dtype=HALF),
        fixed(320, dtype=HALF),
    ),
    "float16 layer_norm": (
        lambda x, w: F.layer_norm(x, [2048], w, w),
        floats(4096, 2048, dtype=HALF),
        fixed(2048, dtype=HALF),
    ),
    "float16 batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), floats(8, 64, 128, 128, dtype=HALF)),
    "group_norm": (lambda x: F.group_norm(x, 32), IMAGES),
    "weight_norm": (torch._weight_norm, ROWS, floats(4096, 1)),
    "renorm": (lambda x: x.renorm(2, 0, 1), UNTRAINED),
    "norm": (lambda x: x.norm(3, 1), UNTRAINED),
    "cdist": (lambda x, y: torch.cdist(x, y, 1), floats(2048, 64), fixed(2048, 64)),
    "cross": (torch.linalg.cross, *[data(2_000_000, 3)] * 2),
    "addmv": (torch.addmv, data(4096), UNTRAINED, fixed(2048, trained=False)),
    "integer matmul": (torch.matmul, ints(2048, 256), ints(256, 512, scales=False)),
    "searchsorted": (torch.searchsorted, fixed(1000, trained=False), UNTRAINED),
    "isin": (torch.isin, INTEGERS, ints(100, scales=False)),
    "topk": (lambda x: x.topk(50), data(32, 150_000)),
    "sort": (torch.sort, data(32, 150_000)),
    "median": (lambda x: x.median(1), data(32, 150_000)),
    **{
        name: (functools.partial(getattr(torch, name), dim=1), UNTRAINED)
        for name in [
            "cumsum",
            "cumprod",
            "logcumsumexp",
            "max",
            "min",
            "amax",
            "amin",
            "argmax",
            "var",
            "std",
            "nansum",
            "count_nonzero",
        ]
    },
    **each_of("any all", MASK),
    **each_of("relu leaky_relu hardsigmoid relu6 silu elu mish softplus logsigmoid softshrink hardshrink glu", ROWS),
    **each_of("tril triu expm1 log1p asinh logit trunc frac nan_to_num signbit", UNTRAINED),
    **each_of(
        "maximum fmax pow remainder fmod floor_divide hypot xlogy logaddexp copysign heaviside", *[UNTRAINED] * 2
    ),
    **each_of("huber_loss smooth_l1_loss binary_cross_entropy", ROWS, UNTRAINED),
    "prelu": (F.prelu, IMAGES, fixed(64)),
    "clamp": (lambda x: x.clamp(0, 1), UNTRAINED),
    "lerp": (lambda x, y: x.lerp(y, 0.1), UNTRAINED, UNTRAINED),
    **{
        f"int64 {name}": (getattr(torch, name), INTEGERS, INTEGERS)
        for name in ["sub", "lt", "floor_divide", "pow", "bitwise_left_shift", "bitwise_right_shift"]
    },
    "LSTM": (
        lambda x, h, w: torch.lstm(x.transpose(0, 1), [h.transpose(0, 1)] * 2, [w, w], False, 1, 0, True, False, False),
        floats(32, 100, 512),
        floats(32, 1, 512),
        fixed(2048, 512),
    ),
}
