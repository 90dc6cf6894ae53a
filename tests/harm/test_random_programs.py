"""A seeded few of the random programs. `random_programs.py` runs thousands."""

import pytest
from harm.programs import write
from harm.random_programs import Judge
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.directml


@pytest.fixture(scope="module")
def judge():
    with Judge() as judge:
        yield judge


@settings(max_examples=200, report_multiple_bugs=False, suppress_health_check=list(HealthCheck))
@given(program=st.randoms(note_method_calls=False).map(write))
def test_a_random_program_does_what_it_does_on_the_cpu(judge, program):
    if failure := judge.failure(program):
        pytest.fail(judge.shrink(program, failure)[1].script(), pytrace=False)
