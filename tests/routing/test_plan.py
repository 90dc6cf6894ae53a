"""What is remembered about a call must hold for every call that is taken for its repetition."""

import inspect
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_as_cpu, rand

import autoshim
from autoshim.routing import plan
from autoshim.routing.plan import key_of


def calls(profile):
    return {(row.op.removeprefix("aten::"), row.route): row.calls for row in profile.report.rows}


def test_each_repetition_of_a_rewrite_is_recorded_for_its_own_line(enable, device):
    enable('rule = [{ op = "lerp", route = "rewrite" }]')
    start, end = rand(3).to(device), rand(3, seed=1).to(device)
    with autoshim.profile() as profile:
        first = inspect.currentframe().f_lineno + 2
        for _ in range(3):
            start.lerp_(end, 0.25)
        start.lerp_(end, 0.25)
    (row,) = profile.report.rows
    assert {(site.file, site.line): site.calls for site in row.sites} == {
        (__file__, first): 3,
        (__file__, first + 1): 1,
    }
    assert row.seconds > 0


def test_a_repeated_rewrite_takes_each_calls_own_floats_and_the_defaults_of_the_rest(enable, device):
    enable('rule = [{ op = ["lerp", "elu", "roll"], route = "rewrite" }]')

    def program(x, y):
        results = [x.lerp_(y, weight).clone() for weight in (0.1, 0.9, 0.0, 1.0)]
        results += [torch.ops.aten.elu(y, alpha) for alpha in (0.5, 2.0)]
        return results + [y.roll(shift) for shift in (1, 2, 1)]

    assert_same_as_cpu(device, program, rand(2, 3), rand(2, 3, seed=1))


def test_a_rule_on_a_floats_value_is_asked_at_every_call(enable, device):
    enable('rule = [{ op = "add", route = "cpu", when = { arg.alpha = { above = 2 } } }]')
    x = rand(3).to(device)
    with autoshim.profile() as profile:
        for alpha in (0.5, 0.5, 0.5, 2.5, 0.5, 3.5):
            torch.testing.assert_close(x.add(x, alpha=alpha).cpu(), rand(3) * (1 + alpha))
    assert calls(profile)["add.Tensor", "cpu"] == profile.report.cpu_calls == 2


def test_a_formula_that_fails_on_a_repetition_hands_the_call_on(enable, device):
    enable(
        """
        rule = [
            { op = "lerp", route = "rewrite" },
            { op = "mul", route = "cpu", when = { arg.other = { above = 0.2 } } },
        ]
        """
    )
    with autoshim.profile() as profile:
        assert_same_as_cpu(
            device,
            lambda x, y: [x.lerp_(y, weight).clone() for weight in (0.1, 0.1, 0.3, 0.1)],
            rand(3),
            rand(3, seed=1),
        )
    assert calls(profile) == {("lerp.Scalar", "rewrite"): 3, ("lerp.Scalar", "cpu"): 1}


@pytest.mark.parametrize(
    "mistake",
    [lambda end: end.cpu(), lambda end: end.new_ones(2, 3), lambda end: end.long()],
    ids=["cpu", "shape", "dtype"],
)
def test_a_mistake_still_raises_after_calls_without_one(enable, device, mistake):
    enable('rule = [{ op = "lerp", route = "rewrite" }]')
    start, end = rand(3).to(device), rand(3, seed=1).to(device)
    for _ in range(3):
        start.lerp_(end, 0.25)
    before = start.cpu()
    with pytest.raises(RuntimeError):
        start.lerp_(mistake(end), 0.25)
    assert torch.equal(start.cpu(), before)


def test_the_default_dtype_decides_a_repetitions_result(enable, device):
    enable('rule = [{ op = "sinc", route = "rewrite" }]')
    x = rand(4, dtype=torch.int64).to(device)
    assert [(x.sinc().dtype, (x / x).dtype) for _ in range(3)] == [(torch.float32, torch.float32)] * 3
    torch.set_default_dtype(torch.float16)
    try:
        assert x.sinc().dtype == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_repetition_shows_in_a_profiler_that_starts_later(enable, device):
    enable('rule = [{ op = "lerp", route = "rewrite" }]')
    x = rand(3).to(device)
    x.lerp(x, 0.5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        x.lerp(x, 0.5)
    assert "autoshim::rewrite aten::lerp.Scalar" in {event.name for event in profiler.events()}


_ARGUMENTS = [
    *(None, True, False, 0, 1, 0.5, 1j, "1", "True", torch.float32, [], [1], [1, 1], [[1]], [0.5], [None]),
    *(torch.ones(2, 3), torch.ones(3, 2), torch.ones(3, 2).t(), torch.ones(3).expand(2, 3), torch.ones(2, 3).int()),
    *(torch.ones(()), [torch.ones(())], [torch.ones(1)]),
]
_picks = st.integers(0, len(_ARGUMENTS) - 1)
_calls = st.tuples(st.lists(_picks, max_size=2), st.dictionaries(st.sampled_from(["alpha", "beta"]), _picks))


@given(st.lists(_calls, min_size=30, max_size=30, unique_by=repr))
def test_calls_that_differ_have_different_keys(picked):
    found = {
        key_of(tuple(_ARGUMENTS[i] for i in args), {name: _ARGUMENTS[i] for name, i in kwargs.items()})
        for args, kwargs in picked
    }
    assert len(found) == len(picked)


def plans_made(calls, constants=None):
    made = []
    kernel = plan.PlanCache().kernel(lambda args, kwargs: made.append(args) or (lambda *args: None), lambda: constants)
    for args in calls:
        kernel(*args)
    return len(made)


def test_data_is_no_part_of_the_key():
    assert plans_made([(rand(2, seed=seed),) for seed in range(3)]) == 1


def test_a_float_is_in_the_key_unless_the_op_only_computes_with_it():
    rates = [(0.1 / step,) for step in range(1, 50)]
    assert plans_made(rates) == len(rates)
    assert plans_made(rates, constants=()) == 1
    assert plans_made(rates, constants=[0.05]) == 3
    assert plans_made([(value,) for value in (0.5, -0.5, 0.0, 1.0, 2.0, 2.5, 7e4, math.inf, math.nan)], ()) == 9


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_threads_modes_are_in_the_key(mode):
    outside = key_of((1,), {})
    with mode():
        assert key_of((1,), {}) != outside


def test_a_long_list_of_tensors_is_never_cached():
    assert plans_made([([rand(2)] * 100,)] * 3) == 3


def test_a_full_cache_forgets_its_oldest_plan(monkeypatch):
    monkeypatch.setattr(plan, "MAX_PLANS", 2)
    assert plans_made([(1,), (2,), (1,), (3,), (2,), (1,)]) == 4


def test_a_warm_plan_tells_the_two_zeros_apart(enable, device):
    enable()
    zeros = [0.0] * 6 + [-0.0]
    assert_same_as_cpu(device, lambda x: [(x.copysign(zero), x / zero, x // zero) for zero in zeros], rand(3))
