"""The measure, on the real backend. The tests share one pair of workers, which take seconds to start."""

import contextlib
import dataclasses

import pytest

from autoshim.diagnosis.isolation.trial import Outcome, Target
from autoshim.diagnosis.probe import summary
from autoshim.diagnosis.probe.columns import MEASURE
from autoshim.diagnosis.probe.measure import Selection, Suite, WorkerPool
from autoshim.diagnosis.probe.results import Results
from autoshim.errors import AutoshimError


@pytest.fixture(scope="module")
def target(backend):
    return Target(backend.name)


@pytest.fixture(scope="module")
def pool(target):
    with contextlib.closing(WorkerPool(target, 0, 1, 120, lambda items, label, total: items)) as shared:
        yield shared


@pytest.mark.directml
def test_a_seeded_slice_of_the_conformance_measure_is_right(pool, target):
    results = Suite(pool, Selection(columns=list(MEASURE), samples=1, share=0.03)).run(target, Results())
    assert len(results) > 100
    assert {result.column for result in results} == set(MEASURE)
    assert [(result.op, result.column, result.symptom) for result in results if result.failed] == []


def test_a_run_resumes_where_it_stopped_and_retries_failures_on_request(pool, target, tmp_path):
    path = tmp_path / "results.jsonl"
    suite = Suite(pool, Selection(["add"], ["float32"], samples=3))
    first, second, third = suite.run(target, Results(path, backend="any"))
    path.unlink()
    planted = dataclasses.replace(first, outcome=Outcome("wrong", "as if from an earlier run"))
    Results(path, backend="any").add(planted)

    assert suite.run(target, Results(path, backend="any")) == [planted, second, third]
    assert suite.run(target, Results(path, backend="any"), lambda result: result.failed) == [first, second, third]
    assert Results(path, backend="any").get(first.key) == first


def test_an_unknown_op_gets_a_suggestion(pool):
    with pytest.raises(AutoshimError, match=r"'argmx'.*Did you mean argmax"):
        Suite(pool, Selection(["argmx"]))


def test_an_op_may_be_named_as_a_program_or_a_backend_would(pool, target):
    selection = Selection(["torch.nn.functional.ReLU", "aten::neg", "bitwise_n*"], ["int64"], samples=1)
    results = Suite(pool, selection).run(target, Results())
    assert [result.op for result in results] == ["nn.functional.relu", "neg", "bitwise_not"]


@pytest.mark.directml
def test_a_sample_that_goes_to_the_cpu_is_right_but_not_on_the_device(pool, target):
    results = Suite(pool, Selection(["matrix_exp", "add"], ["float32"], samples=1)).run(target, Results())
    assert [(result.failed, result.outcome.on_device) for result in results] == [(False, False), (False, True)]
    assert [list(column.cells)[-1] for column in summary.score(results).columns] == ["all", "2", "100.00%", "50.00%"]
