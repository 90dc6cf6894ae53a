"""Every pointwise op and loss, at every magnitude and at NaN and the infinities, by relative error.

One vector holds all the magnitudes, so an op costs a few calls. `AUTOSHIM_TEST_SEED` draws other mantissas.
"""

import math
import operator
import os

import pytest
import torch
import torch.nn.functional as F
from support import rand

pytestmark = pytest.mark.usefixtures("shimmed")

SEED = int(os.environ.get("AUTOSHIM_TEST_SEED", "0"))
#: float32's allows for exp(88) by way of exp2, whose argument is rounded. float16's is four roundings.
RTOL = {torch.float32: 2e-5, torch.float16: 2e-3}


def magnitudes(dtype, count, marks):
    """`count` sizes over the dtype's range and as many from 0.01 to 100, with both signs, its limits and NaN."""
    limits = torch.finfo(dtype)
    places = (torch.arange(count) + rand(count, dtype=torch.float64, seed=SEED).abs()) / count
    least = 16 * limits.tiny  # Its products with small factors are not denormal yet.
    greatest = limits.max
    sizes = [least * (greatest / least) ** places, 0.01 * 1e4**places]
    sizes = torch.cat([*sizes, torch.tensor([*marks, greatest, math.inf])])
    return torch.cat([sizes, -sizes, torch.tensor([0, math.nan])]).to(dtype)


def singles(dtype):
    step = torch.finfo(dtype).eps
    return (magnitudes(dtype, 100, [0.5, 1 - step, 0.999, 1, 1 + step, 1.001, 2, 2.5, 4, 9, 18, 88.5, 89.2]),)


def pairs(dtype):
    values = magnitudes(dtype, 10, [0.5, 1, 1.5, 2, 7, 41])
    return torch.cartesian_prod(values, values).T.contiguous().unbind()


def probabilities(dtype):
    values = singles(dtype)[0]
    values = values[(values >= 0) & (values <= 1)]
    return torch.cartesian_prod(torch.cat([values, 1 - values]), values.new_tensor([0, 0.3, 1])).T.contiguous().unbind()


def named(namespace, names):
    return {name: getattr(namespace, name) for name in names.split()}


def unreduced(loss, **options):
    return lambda *inputs: loss(*inputs, reduction="none", **options)


def of_rows(function):
    """A function of scores, each row of which holds one pair and a zero."""
    return lambda x, y: function(torch.stack([x, y, torch.zeros_like(x)], 1))


def labels(scores):
    return (torch.arange(len(scores)) % 3).to(scores.device)


def signs(x):
    return (torch.arange(len(x)) % 2 * 2 - 1).to(x.dtype).to(x.device)


UNARY = {
    **named(
        torch,
        """abs acos acosh angle asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 floor
        frac i0 isfinite isinf isnan isneginf isposinf lgamma log log10 log1p log2 logical_not logit nan_to_num neg
        rad2deg reciprocal round rsqrt sgn sigmoid sign sin sinc sinh sqrt square tan tanh trunc""",
    ),
    **named(torch.special, "entr erfcx log_ndtr ndtr ndtri"),
    **named(
        F,
        """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu silu
        softplus softshrink softsign tanhshrink""",
    ),
    "relu_": lambda x: F.relu(x.clone(), inplace=True),
    "hardsigmoid_": lambda x: F.hardsigmoid(x.clone(), inplace=True),
    "tanh_": lambda x: x.clone().tanh_(),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with beta": lambda x: F.softplus(x, 2, 10),
    "threshold": lambda x: F.threshold(x, 0.25, 7),
    "prelu": lambda x: F.prelu(x, x.new_full((1,), 0.25)),
    "clamp": lambda x: x.clamp(-0.25, 3.5),
    "clamp_min": lambda x: x.clamp_min(0.25),
    "clamp_max": lambda x: x.clamp_max(0.25),
    "logit with eps": lambda x: x.logit(2**-10),
    "round to decimals": lambda x: x.round(decimals=1),
    **{f"x ** {n}": lambda x, n=n: x**n for n in (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 3, 4)},
    **{f"{n} ** x": lambda x, n=n: n**x for n in (-2, 0.5, 2, 10)},
    **{
        f"{function.__name__} {n}": lambda x, function=function, n=n: function(x, n)
        for function in (operator.sub, operator.mul, operator.truediv, operator.mod, operator.floordiv, torch.fmod)
        for n in (7, -0.375, 2)
    },
    "3 - x": lambda x: 3 - x,
    "3 / x": lambda x: 3 / x,
    "3 % x": lambda x: 3 % x.detach(),
}
BINARY = {
    **named(
        torch,
        """add atan2 div eq floor_divide fmax fmin fmod ge gt heaviside hypot le logaddexp logaddexp2 logical_and lt
        maximum minimum mul ne pow remainder sub xlogy""",
    ),
    "xlog1py": torch.special.xlog1py,
    "copysign": lambda x, y: x.copysign(y.nan_to_num(1)),
    "truncating div": lambda x, y: x.div(y, rounding_mode="trunc"),
    "where": lambda x, y: torch.where(x > y, x, y),
    "clamp by a tensor": lambda x, y: x.clamp(max=y),
    "glu": lambda x, y: F.glu(torch.stack([x, y]), 0),
    **{f"add with alpha {n}": lambda x, y, n=n: x.add(y, alpha=n) for n in (0.5, -(2**-20))},
    "add with a large alpha": lambda x, y: x.add(y / 1024, alpha=1024),
    "add_ with alpha": lambda x, y: x.clone().add_(y, alpha=0.5),
    "sub with alpha": lambda x, y: x.sub(y, alpha=0.5),
    "addcmul": lambda x, y: x.addcmul(y, torch.full_like(y, 0.5), value=2**-10),
    "addcdiv": lambda x, y: x.addcdiv(y, torch.full_like(y, 2), value=-(2**-10)),
    "lerp": lambda x, y: x.lerp(y, 0.25),
    "lerp_": lambda x, y: x.clone().lerp_(y, 0.25),
    "lerp by a tensor": lambda x, y: x.lerp(y, torch.full_like(y, 0.75)),
    **{name: unreduced(loss) for name, loss in named(F, "huber_loss l1_loss mse_loss smooth_l1_loss").items()},
    "poisson_nll_loss": unreduced(F.poisson_nll_loss),
    "gaussian_nll_loss": lambda x, y: F.gaussian_nll_loss(x, y, torch.full_like(x, 2).detach(), reduction="none"),
    "margin_ranking_loss": lambda x, y: F.margin_ranking_loss(x, y, signs(x), reduction="none"),
    "softmax": of_rows(lambda x: x.softmax(1)),
    "log_softmax": of_rows(lambda x: x.log_softmax(1)),
    "logsumexp": of_rows(lambda x: x.logsumexp(1)),
    "nll_loss": of_rows(lambda x: F.nll_loss(x, labels(x), reduction="none")),
    "cross_entropy": of_rows(lambda x: F.cross_entropy(x, labels(x), reduction="none")),
    "smoothed cross_entropy": of_rows(lambda x: F.cross_entropy(x, labels(x), reduction="none", label_smoothing=0.25)),
    "multi_margin_loss": of_rows(lambda x: F.multi_margin_loss(x.clamp(-2, 2), labels(x), reduction="none")),
    "max_pool1d": of_rows(lambda x: F.max_pool1d(x[None], 2, 1)),
    "max_pool2d": of_rows(lambda x: F.max_pool2d(x[None, None], (1, 2), 1)),
    "adaptive_max_pool1d": of_rows(lambda x: F.adaptive_max_pool1d(x[None], 2)),
    "amax": of_rows(lambda x: x.amax(1)),
}
LOSSES = {
    **{
        f"binary_cross_entropy_with_logits of {p}": lambda x, p=p: F.binary_cross_entropy_with_logits(
            x, torch.full_like(x, p), reduction="none"
        )
        for p in (0, 0.25, 1)
    },
    # Beyond that, the CPU's own formula overflows.
    "soft_margin_loss": lambda x: F.soft_margin_loss(x.clamp(-80, 80), signs(x), reduction="none"),
    "hinge_embedding_loss": lambda x: F.hinge_embedding_loss(x, signs(x), reduction="none"),
}
CASES = {
    **{name: (function, singles) for name, function in (UNARY | LOSSES).items()},
    **{name: (function, pairs) for name, function in BINARY.items()},
    "binary_cross_entropy": (lambda p, y: F.binary_cross_entropy(p, y.detach(), reduction="none"), probabilities),
    "kl_div": (lambda p, y: F.kl_div(p.log(), y, reduction="none"), probabilities),
}


#: PyTorch's own formula subtracts numbers near 1, so a small result is no more exact than they are.
CANCELS = """
    celu elu selu gelu ndtr tanhshrink sinc logaddexp logaddexp2 kl_div poisson_nll_loss log_softmax cross_entropy
    logsumexp multi_margin_loss
""".split()  # noqa: SIM905
CANCELS_IN_BACKWARD = (
    *CANCELS,
    *"""
        expm1 tanh tanh_ sigmoid silu mish softsign hardswish glu softmax binary_cross_entropy_with_logits
    """.split(),  # noqa: SIM905
)
#: PyTorch has no gradient for these, or a formula for it that is wrong on the CPU too at large inputs.
WITHOUT_GRADIENT = ("floor_divide", "floordiv", "heaviside", "erfcx", "log_ndtr", "sinc", "multi_margin_loss")
WITHOUT_FLOAT16 = ("erfcx", "i0", "log_ndtr", "ndtri", "multi_margin_loss")
#: On the CPU, the gradient at NaN depends on the element's place in the tensor, or goes to the last of several.
WITHOUT_GRADIENT_AT_NAN = (
    "hardshrink",
    "hardtanh",
    "relu6",
    "softshrink",
    "max_pool1d",
    "max_pool2d",
    "adaptive_max_pool1d",
)


def evaluate(function, inputs, device, dtype, training, strided=False):
    """The result, and in training the gradient of each input, each with a row for each input value."""
    inputs = [x.to(dtype).to(device).clone().requires_grad_(training) for x in inputs]
    results = [function(*inputs)]
    if results[0].requires_grad:
        cotangent = (rand(*results[0].shape, seed=1) / 4 + 1).half().to(dtype).to(device)
        if strided:
            cotangent = torch.stack([cotangent, cotangent], -1)[..., 0]
        results += torch.autograd.grad(results[0], inputs, cotangent, allow_unused=True)
    return [x.detach().cpu().reshape(len(inputs[0]), -1) for x in results if x is not None]


def right_answers(function, inputs, dtype, training):
    """The CPU's results in the same dtype, then in float64, and then in float32 with denormals flushed as on a GPU.

    At NaN, some gradients differ between the CPU's vectorized and scalar loops, and the width of its vectors decides
    which one an element meets. The last answer has a strided cotangent, so that it is the scalar loop's on any CPU.
    """
    try:
        yield evaluate(function, inputs, "cpu", dtype, training)
    except RuntimeError:  # The CPU lacks some kernels for float16.
        yield [x.to(dtype) for x in evaluate(function, inputs, "cpu", torch.float32, training)]
    yield evaluate(function, inputs, "cpu", torch.float64, training)
    torch.set_flush_denormal(True)
    try:
        flushed = evaluate(function, inputs, "cpu", torch.float32, training, strided=True)
    finally:
        torch.set_flush_denormal(False)
    yield flushed


def is_close(got, want, dtype, cancels):
    limits, got, want = torch.finfo(dtype), got.double(), want.to(got.dtype).double()
    # A step on the way may be denormal: float32's are flushed, and float16's have few digits.
    floor = 8 * limits.eps if cancels else limits.tiny * (128 if dtype == torch.float32 else 1 / 32)
    return torch.isclose(got, want, rtol=RTOL[dtype], atol=floor, equal_nan=True)


def problems(name, dtype, device):
    """A line for each result or gradient that is wrong somewhere, with some examples."""
    function, make = CASES[name]
    inputs, words = make(dtype), set(name.split())
    for training in (False, True) if words.isdisjoint(WITHOUT_GRADIENT) else (False,):
        answers = zip(*right_answers(function, inputs, dtype, training), strict=True)
        results = evaluate(function, inputs, device, dtype, training)
        for at, (got, wanted) in enumerate(zip(results, answers, strict=True)):
            assert (got.dtype, got.shape) == (wanted[0].dtype, wanted[0].shape)
            cancels = not words.isdisjoint(CANCELS_IN_BACKWARD if at else CANCELS)
            is_right = torch.stack([is_close(got, want, dtype, cancels) for want in wanted]).any(0).all(1)
            if at and name in WITHOUT_GRADIENT_AT_NAN:
                is_right |= torch.stack(inputs).isnan().all(0)
            if places := (~is_right).nonzero()[:, 0].tolist():
                examples = (
                    f"{[x[i].item() for x in inputs]} gives {got[i].tolist()} for {wanted[0][i].tolist()}"
                    for i in places[:: math.ceil(len(places) / 3)]
                )
                yield f"{f'gradient {at}' if at else 'result'} in {len(places)} places: {'; '.join(examples)}"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in CASES for dtype in RTOL if dtype == torch.float32 or name not in WITHOUT_FLOAT16],
    ids=str,
)
def test_it_is_right_at_every_magnitude(name, dtype, device):
    assert list(problems(name, dtype, device)) == []
