"""Learning loses nothing of the user's file, and has an answer where a study has none."""

import pytest
import torch

from autoshim import PolicyError, ops
from autoshim.diagnosis.learn import learning
from autoshim.diagnosis.spec import CallSpec, TensorSpec
from autoshim.diagnosis.trial import Fault, Target
from autoshim.policy import reader

RULE = '[[rule]]\nop = "tan"\nroute = "cpu"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rule_is_added_once_and_the_files_own_text_stays(tmp_path, encoding):
    path, own = tmp_path / "rules.toml", '# Café\n[[rule]]\nop = "sin"\nroute = "cpu"  # No line end.'
    path.write_text(own, encoding=encoding)
    assert learning.add_to_file(path, [RULE, RULE]) == [RULE]
    assert learning.add_to_file(path, [RULE]) == []
    assert path.read_text(encoding="utf-8") == f"{own}\n\n{RULE}"
    assert list(tmp_path.iterdir()) == [path]


def test_a_rule_for_the_cpu_comes_after_the_users_own_and_before_the_learned_one_that_fell_short(tmp_path):
    path = tmp_path / "rules.toml"
    learning.add_to_file(path, [RULE.replace("cpu", "native"), RULE.replace("cpu", "cast") + 'evidence = "learned"\n'])
    learning.add_to_file(path, [RULE])
    assert [rule.route for rule in reader.read(path).rules] == ["native", "cpu", "cast"]


def test_a_file_that_cannot_take_a_rule_is_left_as_it_was(tmp_path):
    path, own = tmp_path / "rules.toml", 'rule = [{ op = "sin", route = "cpu" }]\n'
    path.write_text(own, encoding="utf-8")
    with pytest.raises(PolicyError, match=r'(?s)Add this by hand.*op = "tan"'):
        learning.add_to_file(path, [RULE])
    assert path.read_text(encoding="utf-8") == own


@pytest.mark.parametrize(("status", "routes"), [("aborted", ["cpu"]), ("wrong", ["cpu"]), ("raised", [])])
def test_a_fault_that_outlasts_its_study_goes_to_the_cpu_unless_it_may_be_the_programs_mistake(status, routes):
    call = CallSpec.of(ops.get("tan"), [TensorSpec((2, 3), torch.float16, (3, 1))], {})
    learner = learning.Learner()
    learner.studied.add(str(call))
    entries = learner.entries([Fault(call, status, "Why.")], Target())
    assert [rule.route for rule in reader.parse("".join(entries), "learned").rules] == routes
    assert all('min_rank = 2, max_rank = 2, dtype = ["float16"]' in entry for entry in entries)
