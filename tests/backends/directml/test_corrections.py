"""The corrections that need no rule, and other small faults of pointwise kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand

import autoshim
from autoshim import ops, rewrites
from autoshim.backends.directml import DirectML

pytestmark = pytest.mark.directml

SPECIAL = torch.tensor([0, -0.0, 1, -1, 0.4142, 0.4143, 1e-20, 1e20, -3, math.inf, -math.inf, math.nan])
ANGLES = torch.cat([SPECIAL, rand(200)])
BOOLS = torch.tensor([[False, False, True, True], [False, True, False, True]])
BYTES = torch.tensor([0, 1, 200], dtype=torch.uint8)

CASES = {
    "atan": (lambda x: (x.atan(), (x * 9).atan_(), x.half().atan()), ANGLES),
    "atan2": (lambda x: x[:, None].atan2(x), ANGLES[:30]),
    "asin and acos": (lambda x: (x.asin(), x.acos()), ANGLES),
    "sum of bools": (lambda x: [x[0].add(x[1], alpha=n) & x[0] for n in (0, 1, -1, 2)] + [(True + x) & x], BOOLS),
    "index_add of bools": (lambda x: x.index_add(0, x[1, :2].long(), x, alpha=-1), BOOLS),
    "cumsum of bools in place": (lambda x: x[0, 2].cumsum_(0), BOOLS),
    "crossed bounds": (lambda x: (x.clamp(3, -1), x.int().clamp_(3, -1)), rand(5, dtype=torch.int8)),
    "uint8 and a negative number": (lambda x: (x.clamp(min=-1), x % -1, x // -1), BYTES),
    "power of True": (lambda x: True**x, SPECIAL),
    "softshrink of NaN": (lambda x: (F.softshrink(x), F.softshrink(x.half())), SPECIAL[-2:]),
    "norm into out": (lambda x: torch.norm(x, out=x.new_empty(())), rand(2, 2, 2)),
    "a named norm with a dtype": (
        lambda x: (x.norm(dtype=torch.float32), torch.norm(x.float(), "nuc", (0, 1), dtype=torch.float32)),
        rand(2, 3).half() * 1000,
    ),
    "floats reduced as integers": (
        lambda x: (x.sum(dtype=torch.int64), x.prod(0, dtype=torch.int64), x.prod(dtype=torch.half)),
        torch.tensor([1.5, 2.5, 3.7]),
    ),
    "integers reduced as floats": (
        lambda x: (x.prod(dtype=torch.float32), torch.sum(x * 10**17, 0, out=x.new_empty((), dtype=torch.float32))),
        torch.arange(1, 26),
    ),
    "empty gradient": (lambda x: [x.sum().backward() or x.grad for _ in range(2)], rand(0, 3).requires_grad_()),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_gives_the_cpus_answer_cold_and_warm(case, device, enable):
    enable()
    for _ in range(3):
        assert_same_as_cpu(device, *case)


def test_lerp_is_exact_where_the_cpu_is(device, enable):
    enable()
    assert_same_as_cpu(device, lambda x: x.lerp(x[0] * 0 - 1, -0.5), torch.tensor([-1.5, -2, 2]), rtol=0, atol=0)


def test_a_square_is_exact_where_the_cpus_is(device, enable):
    enable()
    assert_same_as_cpu(device, lambda x: [x**2, x**2.0, x.square()], rand(500) * 100, rtol=0, atol=0)
    assert_same_as_cpu(device, lambda x: [x**n for n in (2.0, 3.0, 2.0, 4.0)], rand(5))


def test_a_correction_belongs_to_the_shipped_policy(device, enable):
    def rules(**options):
        enable(**options)
        with autoshim.profile() as profile:
            torch.add(BOOLS.to(device), BOOLS.to(device))
        return [row.rule for row in profile.report.rows]

    assert rules() == ["directml/corrections/integers.py"]
    assert rules(builtin=False) == rules(policy='rule = [{ op = "add", route = "native" }]') == []


def test_every_formula_names_an_op_that_exists():
    pytest.importorskip("torchvision")
    assert [name for name in rewrites.table(DirectML) if not ops.family(ops.family_of(name))] == []


def test_a_leaf_that_is_reshaped_before_backward_gets_a_gradient_of_its_new_shape(device, enable):
    def program(x):
        loss = (x * x.detach().clone()).sum()
        with torch.no_grad():
            x.unsqueeze_(0)
        loss.backward()
        return x.grad

    enable()
    assert_same_as_cpu(device, program, rand(3).requires_grad_())
