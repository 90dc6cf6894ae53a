"""Rules are judged on calls that the probe did not try, in a worker, since a gap in them would abort."""

import itertools

import pytest
import torch
from support import rand

from autoshim.cli import main
from autoshim.diagnosis.isolation.trial import Target, attempt, trace
from autoshim.diagnosis.learn import learner
from autoshim.diagnosis.learn.fit import Evidence, bits
from autoshim.diagnosis.learn.predicates import Predicate
from autoshim.diagnosis.probe.case import Case
from autoshim.policy import reader

HIGH, NEGATIVE, HALF = (
    Predicate(("min_rank",), 6, 2),
    Predicate(("negative_dim",), True, 2),
    Predicate(("dtype",), "float16", 2),
)


def explain(fails, wanted=lambda call: True):
    """The causes found among ten calls for each combination of the three predicates."""
    predicates = (HIGH, NEGATIVE, HALF)
    calls = [set(itertools.compress(predicates, flags)) for flags in itertools.product((0, 1), repeat=3)] * 10
    failed = bits(fails(call, number) for number, call in enumerate(calls))
    holds = {predicate: bits(predicate in call for call in calls) for predicate in predicates}
    return set(Evidence(holds, failed, bits([True] * len(calls)) & ~failed).explain(bits(map(wanted, calls))))


def test_separate_faults_get_separate_causes():
    assert explain(lambda call, _: HIGH in call or {NEGATIVE, HALF} <= call) == {
        frozenset([HIGH]),
        frozenset([NEGATIVE, HALF]),
    }


def test_a_lucky_pass_does_not_narrow_a_cause():
    assert explain(lambda call, number: HIGH in call and number % 7) == {frozenset([HIGH])}


def test_a_fault_that_was_not_asked_about_gets_no_cause():
    causes = explain(lambda call, _: HIGH in call or {NEGATIVE, HALF} <= call, wanted=lambda call: call == {HIGH})
    assert causes == {frozenset([HIGH])}


@pytest.fixture(scope="module")
def worker():
    with Target().worker() as shared:
        yield shared


@pytest.fixture(scope="module")
def run_probed(worker, tmp_path_factory):
    """Runs a call under nothing but the rules from a probe of three ops, whose samples were all float32."""
    path = tmp_path_factory.mktemp("probe") / "rules.toml"
    arguments = "--no-builtin --ops argmax flip var --columns float32 high-rank --jobs 1 --fail-under 100 --out"
    assert main(["probe", *arguments.split(), str(path)]) == 0
    target = Target(policy=(str(path),), builtin=False, retry=False)
    return lambda function, *args, **kwargs: attempt(worker, target, Case(function, args, kwargs).solved().pack())


SHAPES = [(7,), (3, 11), (2, 3, 2, 7, 2), (3, 2, 2, 3, 2, 7), (2, 3, 1, 2, 7, 2, 2), (2,) * 8, (2, 2, 1, *(2,) * 5, 3)]


def assert_fixed(run_probed, dtype):
    stayed = []
    for shape in SHAPES:
        x, last = rand(*shape, dtype=dtype), len(shape) - 1
        if dtype == torch.int64:
            x += 2**40
        calls = [(torch.flip, {"dims": dims}) for dims in ([-1], [last // 2], list(range(-len(shape), 0, 2)))]
        calls += [(torch.argmax, kwargs) for kwargs in ({}, {"keepdim": True}, {"dim": -1}, {"dim": last // 2})]
        if dtype.is_floating_point:
            options = (
                {},
                {"correction": 9},
                {"dim": -1, "correction": 0.5},
                {"dim": sorted({0, last}), "correction": 3, "keepdim": True},
            )
            calls += [(torch.var, kwargs) for kwargs in options]
        for function, kwargs in calls:
            outcome = run_probed(function, x, **kwargs)
            assert outcome.status == "right", (function, shape, kwargs, outcome)
            stayed.append(outcome.on_device)
    # No reshape can fold every other axis of a high rank. The device computes 64-bit dtypes in fewer bits.
    assert sum(stayed) > 0.9 * len(stayed) or dtype.itemsize == 8


@pytest.mark.directml
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_probed_rules_fix_calls_that_were_not_tried_and_leave_right_ones_alone(run_probed):
    """One test, since each of pytest's workers would run the probe again."""
    for dtype in (torch.float32, torch.float16, torch.float64, torch.int64, torch.uint8):
        assert_fixed(run_probed, dtype)
    assert run_probed(torch.argmax, rand(2, 3, 2, 7, 2), 1).routes == []
    assert run_probed(torch.flip, rand(2, 3, 2, 7, 2), [1, 4]).routes == []


@pytest.mark.directml
def test_one_failure_is_traced_to_its_kernel_and_yields_a_rule_for_its_kind(worker, tmp_path, monkeypatch):
    target = Target(builtin=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fault = trace(worker, target, Case(torch.mul, (rand(3, 4), rand(3, 4) > 0), {}).solved().pack())
    assert not list(tmp_path.glob("*/*.buffer"))
    (rule,) = reader.parse("".join(learner.learn([fault], target)), "learned").rules
    assert (rule.table["op"], rule.route) == ("aten::mul.Tensor", "cast")
    assert rule.table["when"] == {"dtype": "bool", "mixed_dtypes": True}
