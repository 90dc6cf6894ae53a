"""Learning has an answer where a search has none."""

import pytest
import torch

from autoshim import ops
from autoshim.diagnosis.isolation.spec import CallSpec, TensorSpec
from autoshim.diagnosis.isolation.trial import Fault, Target
from autoshim.diagnosis.learn.learner import Learner
from autoshim.policy import reader


@pytest.mark.parametrize(("status", "routes"), [("aborted", ["cpu"]), ("wrong", ["cpu"]), ("raised", [])])
def test_a_fault_that_outlasts_its_search_goes_to_the_cpu_unless_it_may_be_the_programs_mistake(status, routes):
    call = CallSpec.of(ops.get("tan"), [TensorSpec((2, 3), torch.float16, (3, 1))], {})
    learner = Learner()
    learner.searched.add(str(call))
    entries = learner.entries([Fault(call, status, "Why.")], Target())
    assert [rule.route for rule in reader.parse("".join(entries), "learned").rules] == routes
    assert all('dtype = ["float16"], min_rank = 2, max_rank = 2' in entry for entry in entries)
