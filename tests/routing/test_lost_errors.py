"""A call that the CPU refuses raises on the device too, and one that CUDA accepts does not."""

import contextlib
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, device_traffic, rand, with_gradients

import autoshim
from autoshim.patches.indices import pending

ERRORS = RuntimeError, IndexError, ValueError
MASK, INDEX = rand(2, 3, dtype=torch.bool), torch.tensor([1, 0])
LOWEST = torch.finfo(torch.float32).min

#: Valid calls, whose arguments are changed one at a time.
CALLS = {
    "masked_fill": (torch.masked_fill, rand(2, 3), MASK, torch.tensor(2.0)),
    "masked_fill_": (torch.Tensor.masked_fill_, rand(2, 3), MASK, 2.0),
    "mm": (torch.mm, rand(2, 3), rand(3, 4)),
    "bmm": (torch.bmm, rand(2, 2, 3), rand(2, 3, 4)),
    "baddbmm": (torch.baddbmm, rand(2, 2, 4), rand(2, 2, 3), rand(2, 3, 4)),
    "addmm of integers": (torch.addmm, INDEX, INDEX.repeat(3, 1), INDEX.repeat(2, 1)),
    "addmv": (torch.addmv, rand(2), rand(2, 3), rand(3)),
    "linear": (F.linear, rand(2, 3), rand(4, 3)),
    "cross": (torch.linalg.cross, rand(2, 3), rand(2, 3)),
    "cdist": (lambda x, y: torch.cdist(x, y, 1), rand(2, 3), rand(4, 3)),
    "conv_transpose1d": (F.conv_transpose1d, rand(2, 2, 3), rand(2, 2, 2), rand(2)),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=True), rand(2, 2, 3, 3), rand(2, 2, 2, 2)),
    "layer_norm": (F.layer_norm, rand(2, 3), [3], rand(3), rand(3)),
    "group_norm": (F.group_norm, rand(2, 4, 3), 2, rand(4), rand(4)),
    "flip": (torch.flip, rand(2, 3), [0, 1]),
    "x[i]": (lambda x, i: x[i], rand(2, 3), INDEX),
    "index_put": (lambda x, i, y: x.index_put((i,), y), rand(2, 3), INDEX, rand(3)),
    "index_add": (torch.index_add, rand(2, 3), 0, INDEX, rand(2, 3)),
    "index_fill": (torch.index_fill, rand(2, 3), 0, INDEX, 2.0),
    "nll_loss": (F.nll_loss, rand(2, 3), INDEX, rand(3)),
    "nll_loss of images": (F.nll_loss, rand(2, 3, 2, 2), INDEX.repeat(2, 2, 1)),
    "binary_cross_entropy": (F.binary_cross_entropy, rand(2, 3).abs(), MASK.float(), rand(3)),
}
aten, SCALAR, ROW = torch.ops.aten, torch.tensor(1.0), rand(3)
#: Calls that the CPU and CUDA both refuse.
REFUSED = {
    "addr of a larger addend": (lambda x, y: x.addr(y, y, beta=0), rand(2, 3, 3), ROW),
    "addr_ of a smaller addend": (lambda x: x.addr_(x, x), ROW),
    "addr of integers by a float": (lambda x: x.addr(x, x, beta=0.5), INDEX),
    "addmv_ with no rows": (lambda x, y: x.addmv_(y, x), rand(1).bfloat16(), rand(0, 1).bfloat16()),
    "addmv by too large a number": (lambda x: x.addmv(x.diag(), x, alpha=1e9), ROW.half()),
    "addmm by too large a number": (lambda x: x.addmm(x, x, alpha=300), MASK[:, :2].byte()),
    "too large an exponent": (lambda x: x**LOWEST, ROW.bfloat16()),
    "too large an end": (lambda x: torch.linspace(0, LOWEST, 3, dtype=torch.bfloat16, device=x.device), ROW),
    "batch norm with narrower weights": (lambda x, w: F.batch_norm(x, None, None, w, w, True), rand(2, 3), ROW.half()),
    "batch norm that updates integers": (lambda x, s: F.batch_norm(x, s, s + 1, training=True), rand(3, 2), INDEX),
    "a bias unlike the weight": (lambda x, b: F.layer_norm(x, [3], x, b), ROW.bfloat16(), ROW),
    "softmax's gradient of two dtypes": (lambda x: aten._softmax_backward_data(x, x.bfloat16(), 0, x.dtype), ROW),
    "dropout of integers": (lambda x: aten.native_dropout(x, 0.5, True)[0], INDEX),
    "huber_loss of integers": (lambda x: F.huber_loss(x, x.float()), INDEX),
    "relu6 of bools": (F.relu6, MASK),
    "cumsum_ in another dtype": (lambda x: x.cumsum_(0, dtype=torch.bfloat16), ROW),
    "gather into another dtype": (lambda x, i: torch.gather(x, 0, i, out=i.half()), ROW, INDEX),
    "multinomial into floats": (lambda x: torch.multinomial(x, 3, out=x.clone()), ROW.abs()),
    "an out that is a smaller operand": (lambda x, y: torch.mul(x, y, out=x), ROW, rand(2, 3)),
    "ldexp_ of a smaller operand": (torch.Tensor.ldexp_, ROW, rand(2, 3)),
    "index_fill by int32": (torch.index_fill, ROW, 0, INDEX.int(), 2.0),
    "index_add of a vector to a scalar": (torch.index_add, SCALAR, 0, INDEX[1:], rand(1)),
    "index_select by a matrix": (torch.index_select, SCALAR, 0, INDEX[1:, None]),
    "index_put of a higher rank": (lambda x, i, y: x.index_put((i,), y), ROW, INDEX, rand(1, 2)),
    "sort along no dim": (lambda x: x.sort(1).values, SCALAR),
    "as_strided_scatter into nothing": (torch.as_strided_scatter, rand(0), rand(1), [1], [1]),
}
WRITING_A_NUMBER = {
    "fill_": lambda x, i, number: x.fill_(number),
    "masked_fill": lambda x, i, number: x.masked_fill(i == 0, number),
    "index_fill": lambda x, i, number: x.index_fill(0, i, number),
    "index_add": lambda x, i, number: x.index_add(0, i, x, alpha=number),
    "scatter": lambda x, i, number: x.scatter(0, i, number),
    "pad": lambda x, i, number: F.pad(x, (1, 1), value=number),
    "threshold": lambda x, i, number: F.threshold(x, 1, number),
}
DIVISIONS = {
    "//": lambda x, y: x // y,
    "%": lambda x, y: x % y,
    "number %": lambda x, y: 7 % y,
    "%=": lambda x, y: x.clone().remainder_(y),
    "fmod": torch.fmod,
    "floor": lambda x, y: x.div(y, rounding_mode="floor"),
    "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc", out=torch.empty_like(x)),
}

pytestmark = pytest.mark.usefixtures("shimmed")


def mutations(value):
    if isinstance(value, torch.Tensor):
        yield from (value.to(dtype) for dtype in (torch.float32, torch.float16, torch.int64))
        yield torch.stack([value, value])
        for dim in range(value.dim()):
            yield from (value.select(dim, 0), value.narrow(dim, 0, 1), torch.cat([value, value], dim))
    elif isinstance(value, list):
        yield from ([*value, value[0]], [*value[:-1], 7], value[:-1])
    elif isinstance(value, int):
        yield from (-7, 7)


def run(function, arguments, place):
    return function(*(x.clone().to(place) if isinstance(x, torch.Tensor) else x for x in arguments)).cpu()


@pytest.mark.directml
@pytest.mark.parametrize("name", CALLS)
def test_a_changed_argument_raises_if_it_does_on_the_cpu(name, device):
    function, *valid = CALLS[name]
    with autoshim.profile(max_cpu_calls=0):
        run(function, valid, device)
    lost = []
    for position, value in enumerate(valid):
        for changed in mutations(value):
            arguments = [*valid[:position], changed, *valid[position + 1 :]]
            try:
                run(function, arguments, "cpu")
            except ERRORS as error:
                if "not implemented for" not in str(error):
                    with contextlib.suppress(*ERRORS):
                        lost.append((error, run(function, arguments, device)))
    assert not lost


@pytest.mark.directml
@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_the_cpu_and_cuda_refuse_raises(name, device):
    function, *arguments = REFUSED[name]
    for place in ("cpu", device):
        with pytest.raises(ERRORS):
            run(function, arguments, place)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("columns", [3, 5])
def test_pivots_that_would_crash_the_cpu_raise(dtype, columns, device):
    with pytest.raises(RuntimeError, match="do not match"):
        run(torch.lu_unpack, (torch.ones(3, columns, dtype=dtype), torch.ones(3, 3, dtype=torch.int32)), device)


@pytest.mark.directml
def test_segments_for_too_few_rows_raise(device):
    with pytest.raises(RuntimeError, match="do not match"):
        run(lambda x, at: torch.segment_reduce(x, "sum", offsets=at, axis=1), (rand(3, 1), 1 - INDEX[None]), device)


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_batch_norm_updates_statistics_of_another_dtype_as_cuda_does(dtype, device):
    x, weight, expected = rand(4, 3).to(dtype), rand(3), [torch.zeros(3), torch.ones(3)]
    statistics = [each.half().to(device) for each in expected]
    for _ in range(6):
        F.batch_norm(x.float(), *expected, weight, weight, training=True)
        with autoshim.profile(max_cpu_calls=0):
            F.batch_norm(x.to(device), *statistics, weight.to(device), weight.to(device), training=True)
    torch.testing.assert_close([each.cpu().float() for each in statistics], expected, rtol=1e-2, atol=1e-3)


@pytest.mark.directml
def test_a_warm_plan_still_raises(device):
    x = rand(2, 2).to(device)
    for _ in range(6):
        with pytest.raises(RuntimeError, match="same dtype"):
            x @ x.half()


@pytest.mark.directml
def test_a_users_rule_keeps_the_lax_kernel(device, enable):
    enable('[[rule]]\nop = "mm"\nroute = "native"\nreason = "The program mixes dtypes."')
    x = torch.ones(2, 2).to(device)
    assert (x @ x.half()).tolist() == [[2, 2], [2, 2]]


@pytest.mark.directml
@pytest.mark.parametrize("use", WRITING_A_NUMBER.values(), ids=WRITING_A_NUMBER)
@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large"),
    [(torch.float16, -inf, -1e9), (torch.bfloat16, -1e38, LOWEST), (torch.uint8, 255, 300)],
    ids=str,
)
def test_a_number_must_fit_the_dtype(use, dtype, fitting, too_large, device):
    x = torch.ones(2, dtype=dtype)
    assert_same_as_cpu(device, use, x, INDEX, fitting)
    for place in ("cpu", device):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(use, (x, INDEX, too_large), place)


@pytest.mark.directml
def test_what_cuda_accepts_stays_on_the_device(device):
    x, weight = rand(2, 3).to(device), rand(3).to(device)
    with autoshim.profile(max_cpu_calls=0):
        F.layer_norm(x.half(), [3], weight, weight)
        x.bfloat16().clamp(min=LOWEST)
        torch.addmm(x.half(), x[:, :2].half(), x.half(), alpha=1e5)
        torch.addr(weight, weight, weight, beta=0.5)
        torch.mul(weight, x, out=weight.clone())
        x.masked_fill(x > 0, torch.tensor(2.0))
        with torch.autocast(device.type, torch.float16):
            F.layer_norm(x @ weight.half(), [2], weight[:2].half())


@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_integer_division_by_zero_raises_once_by_the_next_read(divide, dtype, device):
    x, y = torch.tensor([7, 9], dtype=dtype), torch.tensor([-2, 3]).to(dtype)
    for _ in range(6):
        assert_same_as_cpu(device, divide, x, y)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(divide, (x, INDEX.to(dtype)), device)
    x.to(device).cpu()


def test_other_zeros_are_no_error(device):
    for _ in range(6):
        assert_same_as_cpu(device, lambda x: x.remainder_(x), INDEX + 1)
        assert_same_as_cpu(device, lambda x: torch.fmod(x * 2, x, out=x.view(-1)), INDEX + 1)
    assert_same_as_cpu(device, lambda x: (x / x, x.float() // x, x[:0, None] // x), INDEX)


@pytest.mark.parametrize("size", [2, pending._MAX_COPIED + 1])
def test_one_bad_value_among_many_raises(size, device):
    good = torch.ones(size).to(device)
    for value in (255, 1.001, -0.001, nan):
        bad = good.clone()
        bad[-1] = value
        for operands in ((good, bad), (bad, good)):
            with pytest.raises(RuntimeError, match="between 0 and 1"):
                F.binary_cross_entropy(*operands).item()
    divisor = good.long().neg()
    assert (divisor // divisor).sum().item() == size
    divisor[-1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (divisor // divisor).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_probabilities_are_checked_as_they_were_at_the_call(dtype, device):
    target = torch.tensor([0, 1], dtype=dtype).to(device)
    for _ in range(6):
        p = target.clone()
        loss = F.binary_cross_entropy(p, target)
        p += 5
        assert loss.item() == 0
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(target, target * 255).item()


@pytest.mark.directml
def test_nothing_waits_for_a_check(device):
    p, x = rand(4).abs().to(device), (INDEX + 1).to(device)
    calls = [lambda: with_gradients(F.binary_cross_entropy)(p.clone().requires_grad_(), p), lambda: x // x]
    for call in calls:
        call()
        with device_traffic() as traffic:
            call()
        assert traffic["device_to_host_copies"] == 0
