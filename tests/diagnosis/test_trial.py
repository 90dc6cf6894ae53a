import pytest

from autoshim.diagnosis.isolation.trial import Target, attempt
from autoshim.diagnosis.probe.case import Case


@pytest.mark.directml
def test_a_sample_must_be_right_at_its_second_call_too():
    case = Case(next, (iter([1, 2]),), {}, expected=1)
    with Target().worker() as worker:
        outcome = attempt(worker, Target(), case.pack())
    assert (outcome.status, outcome.reason) == ("wrong", "wrong value: 2 where the CPU gives 1, on a second call")
