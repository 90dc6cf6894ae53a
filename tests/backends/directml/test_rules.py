"""Each rule of the shipped policy mends a call that goes wrong without it, so a needless rule shows up."""

import json

import pytest
import torch
from backends.directml.faults import FAULTS
from support import assert_same_as_cpu, device_traffic, python, rand, with_gradients

import autoshim
from autoshim.policy import load

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]


def rows_and_host_bytes(device, function, *inputs):
    def watched(*moved):
        with autoshim.profile() as profile, device_traffic() as traffic:
            result = function(*moved)
        seen.append((profile.report.rows, traffic["device_to_host_bytes"]))
        return result

    seen = []
    assert_same_as_cpu(device, watched, *inputs)
    return seen[-1]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_mended_and_leaves_the_device_only_where_its_rule_says(name, device):
    rows, bytes_to_host = rows_and_host_bytes(device, *FAULTS[name])
    on_the_cpu = {rule.source for rule in shipped_rules() if rule.route == "cpu"}
    assert {row.rule for row in rows if row.route == "cpu"} <= on_the_cpu
    assert bytes_to_host == sum(row.bytes_to_host for row in rows)


#: One rule's fault needs gigabytes: `tests/routing/test_large_work.py`. `test_forms.py` counts the other's kernels.
ATTENTION = "scaled_dot_product_attention"
#: Their fault needs `SOFTDML_COARSE_SINE=1`, under which `make test` runs `tests/rewrites/test_magnitudes.py`.
COARSE = ["cos", "sin", "sinc", "tan"]


def shipped_rules():
    return next(policy.rules for policy in load(ambient=False) if "torch_directml" in policy.backends)


def test_every_rule_has_a_fault(device):
    used = {row.rule for fault in FAULTS.values() for row in rows_and_host_bytes(device, *fault)[0]}
    unused = [rule.table for rule in shipped_rules() if rule.source not in used and rule.route != "native"]
    assert [table for table in unused if table["op"] not in (ATTENTION, COARSE)] == []


def test_every_fault_goes_wrong_on_the_bare_backend():
    done = python("-m", "backends.directml.bare")
    outcomes = json.loads(done.stdout)
    assert outcomes.keys() == FAULTS.keys()
    assert set(outcomes.values()) >= {"dies", "raises", "wrong", "uses the host"}
    assert [name for name, outcome in outcomes.items() if outcome == "right"] == []


def test_every_rule_has_a_reason_and_evidence():
    assert [rule.source for rule in shipped_rules() if not (rule.reason and rule.evidence)] == []


def test_a_cast_does_not_accept_a_product_that_the_cpu_refuses(device):
    x = rand(2, 2).to(device)
    with pytest.raises(RuntimeError, match="same dtype"):
        x @ x.long()


def test_an_empty_batch_keeps_its_gradient_under_a_rule_that_acts_above_autograd(device):
    pool = with_gradients(lambda x: torch.nn.functional.adaptive_avg_pool2d(x, 3))
    assert_same_as_cpu(device, pool, rand(0, 2, 5, 5).requires_grad_())
