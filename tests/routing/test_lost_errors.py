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
