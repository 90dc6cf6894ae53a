"""Calls of the ops that have rewrites, recorded while PyTorch's OpInfo samples and a few programs run on the CPU."""

import collections
import contextlib
import functools
import itertools
import math

import torch
from support import rand
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from autoshim import ops, rewrites
from autoshim._torch import opinfo
from autoshim.dispatch.implementations import Kind
from autoshim.ops.call import Call

aten = torch.ops.aten

SAMPLES_READ = 200
SAMPLES_KEPT = 20
CALLS_KEPT = 60
MAX_ELEMENTS = 10_000

# OpInfo entries that reach a rewrite of another name.
INDIRECT = """
    __getitem__ index_put bucketize cdist cross fold unfold gelu hardtanh prelu logsigmoid logcumsumexp grid_sample
    interpolate pad embedding embedding_bag group_norm layer_norm nll_loss max_pool2d max_pool3d
    batch_norm fft_fft fft_rfft2 fft_irfft rsub linalg_norm linalg_solve linalg_det linalg_slogdet
""".split()  # noqa: SIM905


def _spread(items, most):
    return items[:: math.ceil(len(items) / most) or 1]


def _size(sample):
    return sum(each.numel() for each in tree_leaves(sample) if isinstance(each, torch.Tensor))


def _entries():
    rewritten = (name for name, found in rewrites.table().items() if any(each.kind != Kind.KERNEL for each in found))
    families = {*map(ops.family_of, rewritten), *INDIRECT}
    for name, function in opinfo.names().items():
        if function.removeprefix("nn.functional.").replace(".", "_") in families:
            yield opinfo.Entry(name)


def _samples(entry):
    for dtype in (torch.float32, torch.int64, torch.complex64):
        samples = entry.samples(dtype, entry.differentiable and dtype != torch.int64, seed=0)
        small = [sample for sample in itertools.islice(samples, SAMPLES_READ) if _size(sample) <= MAX_ELEMENTS]
        for args, kwargs in _spread(small, SAMPLES_KEPT):
            yield functools.partial(entry.function(), *args, **kwargs)


def _leaf(*shape, seed=0):
    return rand(*shape, seed=seed).requires_grad_()


def _convolutions():
    """PyTorch calls these overloads on no device that it knows."""
    for rank, transposed, groups, (stride, padding, dilation) in itertools.product(
        (2, 3), (False, True), (1, 2), ((1, 0, 1), (2, 1, 1), (3, 2, 2))
    ):
        image = rand(2, 4, *(5, 6, 7)[:rank])
        weight = rand(*((4, 6 // groups) if transposed else (6, 4 // groups)), *(3, 2, 3)[:rank], seed=1)
        extra = [(stride - 1) * transposed] * rank
        geometry = [stride] * rank, [padding] * rank, [dilation] * rank, transposed, extra, groups
        grad = rand(*aten.convolution(image, weight, None, *geometry).shape, seed=2)
        yield "convolution_overrideable", (image, weight, rand(6), *geometry), {}
        yield "convolution_backward_overrideable", (grad, image, weight, *geometry, [True] * 3), {}


def _optimizers():
    def state(seed):
        return [rand(3, 2, seed=seed), rand(4, seed=seed)]

    scalings = [{}, *({"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(found)} for found in (0.0, 1.0))]
    for scaling, flag, (overload, lr) in itertools.product(
        scalings, (False, True), (("", 0.1), (".tensor_lr", torch.tensor(0.1)))
    ):
        shared = {"lr": lr, "weight_decay": 0.1 * flag, "maximize": flag, **scaling}
        squares, peaks = ([each.abs() for each in state(seed)] for seed in (3, 4))
        moments = state(0), state(1), state(2), squares, peaks * flag, [torch.tensor(3.0), torch.tensor(1.0)]
        for name in ("_fused_adam_", "_fused_adamw_"):
            yield name + overload, moments, {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": flag, **shared}
        momentum = {"momentum": 0.9, "dampening": 0.1, "nesterov": flag, "is_first_step": not flag}
        yield "_fused_sgd_" + overload, moments[:3], momentum | shared
    for value in (1.0, math.inf, math.nan):
        grads = [rand(3), torch.tensor([2.0, value])]
        yield "_amp_foreach_non_finite_check_and_unscale_", (grads, torch.zeros(1), torch.tensor([0.25])), {}
    for streak, found in itertools.product((0, 2), (0.0, 1.0)):
        counters = torch.tensor([8.0]), torch.tensor([streak], dtype=torch.int32), torch.tensor([found])
        yield "_amp_update_scale_", (*counters, 2.0, 0.5, 3), {}


def _special_values():
    values = torch.tensor([0.0, -0.0, 1e-5, -0.5, 1.5, 2.5, -30.0, 100.0, math.inf, -math.inf, math.nan])
    for name in "relu expm1 log1p asinh trunc round floor signbit nan_to_num amax amin argmax argmin median".split():  # noqa: SIM905
        yield name, (values,), {}
    for name in "maximum minimum fmax fmin hypot logaddexp xlogy.Tensor copysign.Tensor".split():  # noqa: SIM905
        yield name, (values[:, None], values[:-1] if "copysign" in name else values), {}
    large, divisors = torch.tensor([[2**62 + 1], [-(2**53) - 3], [2**24 + 1], [0]]), torch.tensor([3, -7, 2**40 + 1])
    for name in ("floor_divide", "remainder.Tensor", "fmod.Tensor", "sub.Tensor"):
        yield name, (large, divisors), {}
    for dtype, side in itertools.product((torch.uint8, torch.int8, torch.int32, torch.int64), ("left", "right")):
        limits, places = torch.iinfo(dtype), torch.tensor([0, 1, 4, 7, 8, 30, 31, 32, 62, 63, 64, -1]).to(dtype)
        words = torch.tensor([[limits.min], [limits.max], [limits.min + 77], [5]], dtype=dtype)
        yield f"bitwise_{side}_shift.Tensor", (words, places), {}
        yield f"__{side[0]}shift__.Tensor", (words, places), {}
        yield f"__{side[0]}shift__.Scalar", (words, 3), {}
    # Too many to compare every index with every slot, so they are sorted.
    yield "index_add", (rand(300, 8), 0, (rand(500) * 150 + 150).long(), rand(500, 8)), {}


def _unsampled():
    """The overloads that no sample calls."""
    x, mask, edges = rand(3, 4), rand(3, 4, dtype=torch.bool), torch.tensor([-0.5, 0.0, 0.5])
    yield "bmm", (rand(2, 3, 4, dtype=torch.int64), rand(2, 4, 2, dtype=torch.int64)), {}
    for name in ("_cummax_helper", "_cummin_helper"):
        ties = torch.tensor([[1, 0, 1, 2, 0, math.nan, 5, math.nan]])
        yield name, (ties, torch.zeros(1, 8), torch.zeros(1, 8).long(), 1), {}
    yield "nanmedian.dim", (torch.where(mask, x, math.nan), 1), {}
    yield "fft_fftfreq", (7, 0.1), {}
    yield "fft_fftfreq.out", (4,), {"out": x[0].clone()}
    for upper in (False, True):
        yield "_cholesky_solve_helper", (x, rand(3, 3) + 3 * torch.eye(3), upper), {}
    yield "scaled_dot_product_attention", (rand(2, 3, 4), rand(2, 5, 4), rand(2, 5, 2), None, 0.0, True), {}
    for name in ("add.Scalar", "sub.Scalar", "rsub.Scalar"):
        yield name, (x, 1.5, 2), {}
    for name in ("pow.Scalar", "remainder.Scalar_Tensor"):
        yield name, (2.5, x), {}
    yield "add_.Tensor", (x, x.flip(0)), {"alpha": -0.1}
    yield "_log_softmax", (x, 1, False), {}
    yield "rms_norm", (x, [4], x[0], 1e-3), {}
    for name in ("add.Tensor", "sub.Tensor"):
        yield name, (x.half(), 1.5), {}
    for weight in (0.1, 0.9):
        yield "lerp_.Scalar", (x, x.flip(0), weight), {}
    for reduce in ("add", "multiply"):
        yield "scatter.reduce", (x, 1, mask.long(), x), {"reduce": reduce}
        yield "scatter.value_reduce", (x, 1, mask.long(), 1.5), {"reduce": reduce}
    yield "scatter.value", (x, 1, mask.long(), 1.5), {}
    for name in ("lt", "le", "gt", "ge"):
        yield f"{name}.Tensor", (mask.long(), (x * 2).long()), {}
        yield f"{name}.Scalar", (mask.long(), 1), {}
    yield "index_copy_", (x, 1, torch.tensor([2]), rand(3, 1)), {}
    yield "index_copy_", (x, 0, torch.tensor([2, 0]), rand(2, 4, seed=1)), {}
    yield "_index_put_impl_", (x, [None, torch.tensor([-1])], rand(3, 1)), {}
    yield "_index_put_impl_", (x, [torch.tensor([2, 0]), torch.tensor([1, 1])], rand(1)), {}
    yield "reciprocal", (rand(4, dtype=torch.float64),), {}
    yield "cumsum", (rand(2, 1100, 3), 1), {}
    yield "multinomial", (torch.eye(3), 1), {}
    for name, gates, state in (("lstm", 4, [x[None], x[None]]), ("gru", 3, x[None])):
        weights = [rand(gates * 4, 2), rand(gates * 4, 4, seed=1)]
        yield f"{name}.input", (rand(5, 3, 2), state, weights, False, 1, 0.0, False, False, False), {}
    yield "silu_", (x.half(),), {}
    yield "silu", (x.half(),), {}
    yield "sub_.Tensor", (x, x * x), {}
    yield "addcmul_", (x, x * 2, x[0] * x[1]), {}
    yield "add_.Tensor", (torch.tensor([2**40, 3]), 1), {}
    yield "leaky_relu_backward", (x, x.round(), 0.2, False), {}
    yield "clamp_min", (x, 0.2), {}
    yield "clamp_max", (x, 0.2), {}
    yield "clamp", (x, -0.2, 0.2), {}
    yield "eye.out", (3,), {"out": torch.empty(3, 3)}
    yield "eye.m_out", (2, 4), {"out": torch.empty(2, 4)}
    yield "linspace.out", (1, 0, 10), {"out": torch.empty(10)}
    yield "linear", (x.half(), (x * x).half(), x[:, 0].half()), {}
    yield "mul_.Tensor", (x.half(), x[0].half()), {}
    yield "prod.dim_int", (x * 3, 1), {"dtype": torch.int64}
    yield "logspace.out", (-2, 1.5, 4, 3.0), {"out": torch.empty(4)}
    yield "arange.start_out", (2**24, 2**24 + 9, 3), {"out": torch.empty(3, dtype=torch.int64)}
    yield "native_dropout_backward", (x, mask, 2.0), {}
    yield "norm.ScalarOpt_dim", (x, 3, [1]), {}
    yield "norm.ScalarOpt_dim_dtype", (x, 1, [0], True), {"dtype": torch.float32}
    yield "argsort.stable", (x,), {"stable": True, "dim": 1}
    yield "searchsorted.Scalar", (edges, 0.0), {"right": True}
    yield "isin.Tensor_Scalar", (edges, 0.5), {}
    yield "isin.Tensor_Tensor", ((rand(99) * 50).round(), (rand(60, seed=1) * 50).round().sqrt().square()), {}
    yield "isin.Scalar_Tensor", (0.5, edges), {}
    indices, offsets = torch.tensor([2, 0, 2, 1]), torch.tensor([0, 1, 1])
    for mode in (0, 1):
        yield "_embedding_bag_forward_only", (x, indices, offsets, False, mode), {}
        bags = torch.tensor([0, 2, 2, 2]), torch.tensor([1, 0, 3]), torch.zeros(3, dtype=torch.int64)
        yield "_embedding_bag_dense_backward", (x, indices, *bags, 3, False, mode, None), {}
    yield "_logcumsumexp", (x, 1), {}
    yield "adaptive_avg_pool2d", (rand(2, 5, 7), [3, 4]), {}
    yield "adaptive_avg_pool2d", (_leaf(2, 5, 7), [3, 4]), {}
    yield "adaptive_avg_pool3d", (rand(2, 5, 7, 3), [3, 4, 2]), {}
    yield "_index_put_impl", (x, [None, torch.tensor([1, -1, 1])], rand(3, 3), True), {}
    yield "_index_put_impl", (x, [mask], torch.tensor(2.0), False), {}


def _complex():
    """Likewise for complex numbers, and sizes whose squares overflow or underflow."""
    z, places = torch.complex(rand(3, 4), rand(3, 4, seed=1)), torch.tensor([2, 0])
    extremes = torch.tensor([0, -2, 1j, complex(-4, -0.0), 3e30 - 4e30j, 3e-30 + 4e-30j])
    for name in ("abs", "angle", "sgn", "sqrt", "log", "isnan"):
        yield name, (extremes,), {}
    yield "div.Tensor", (extremes[1:], extremes[1:] * (1 + 2j)), {}
    yield "tanh", (torch.tensor([100 + 1j, -100 + 0j]),), {}
    for name in ("_index_put_impl", "_index_put_impl_"):
        yield name, (z, [None, places], z[0, :2], True), {}
    for name in ("zero_", "conj_physical", "nan_to_num"):
        yield name, (z,), {}
    yield "div.Tensor_mode", (z, z[0]), {"rounding_mode": None}
    yield "fill_.Tensor", (z, z[0, 0].clone()), {}
    yield "ne.Scalar", (extremes, 1j), {}
    yield "pow.Scalar", (2 - 1j, z), {}
    yield "norm.ScalarOpt_dim", (z, 3, [1]), {}
    yield "select_scatter", (z, z[0] * 2, 0, 1), {}
    yield "slice_scatter", (z, z[:2] * 2, 0, 1), {}
    yield "istft", (z, 4, 2, 4, torch.hamming_window(4)), {}
    yield "eye.out", (3,), {"out": z[:, :3].clone()}
    yield "eye.m_out", (3, 4), {"out": z}
    yield "linspace.out", (1j, 2, 4), {"out": z[0]}
    yield "logspace.out", (1j, 2, 4, 3.0), {"out": z[0]}


def _programs():
    image = _leaf(1, 2, 7, 9)
    yield lambda: torch._weight_norm(_leaf(3, 4, 2), _leaf(3, 1, 1, seed=1), 0)
    yield lambda: functional.grid_sample(_leaf(2, 2, 3, 4, 5), _leaf(2, 2, 3, 2, 3), align_corners=False)
    for mode, size in itertools.product(("bilinear", "bicubic"), ((3, 4), (9, 11))):
        yield functools.partial(functional.interpolate, image, size, mode=mode, antialias=True)


def _forward_and_backward(program):
    results = [each for each in tree_leaves(program()) if isinstance(each, torch.Tensor) and each.requires_grad]
    if results:
        torch.autograd.backward(results, [rand(*each.shape, dtype=each.dtype, seed=9) for each in results])


@functools.cache
def recorded():
    """`{(overload, whether it is on complex numbers): [(args, kwargs), ...]}`."""
    calls = collections.defaultdict(list)

    def add(name, args, kwargs):
        calls[name, Call(None, ops.get(name), args, kwargs).is_complex].append((args, kwargs))

    def record(overload, args, kwargs):
        if overload.name() in rewrites.table():
            add(overload.name(), *tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs)))
        return overload(*args, **kwargs)

    for program in [*itertools.chain(*map(_samples, _entries())), *_programs()]:
        with opinfo.Watch(record), contextlib.suppress(NotImplementedError):  # Some samples have no derivative.
            _forward_and_backward(program)
    for name, found in calls.items():
        calls[name] = _spread(found, CALLS_KEPT)
    for name, *arguments in (*_convolutions(), *_optimizers(), *_special_values(), *_unsampled(), *_complex()):
        add(f"aten::{name}", *arguments)
    return calls
