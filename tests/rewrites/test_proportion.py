"""At a realistic size, no rewrite holds more than three times its inputs and results, or leaves the device."""

import json

import pytest
from support import python

from benchmarks.cases import CASES

pytestmark = pytest.mark.directml

# Dry mode computes nothing, and has to be chosen before the device is loaded.
SWEEP = """
import json, autoshim
from benchmarks.rewrites import CASES, costs
autoshim.enable(report=False)
print(json.dumps({name: [cost._asdict() for cost in costs(case, 1)] for name, case in CASES.items()}))
"""


@pytest.fixture(scope="module")
def sweep():
    done = python("-c", SWEEP, env={"SOFTDML_DRY": "1", "SOFTDML_MEMORY_MB": "8192"})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_is_in_proportion(name, sweep):
    rewritten = [cost for cost in sweep[name] if cost["routes"]]
    assert rewritten
    for cost in rewritten:
        assert "cpu" not in cost["routes"].values()
        assert cost["memory"] <= (6 if name == "LSTM" else 3)  # Four gates for each step are the op's own need.


def test_the_measure_sees_a_result(sweep):
    assert sweep["channel_shuffle"][0]["memory"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("name", ["index_put_ of a token", "index_copy_ of a token", "nll_loss"])
def test_touching_a_few_elements_makes_no_copy_of_the_rest(name, sweep):
    assert sweep[name][0]["memory"] < 0.01
