"""Each rule of a backend's shipped policy mends a call that goes wrong without it, so a needless rule shows up."""

import pytest
import torch
from backends import cuda, dlprim, vulkan
from support import assert_same_as_cpu, rand, with_gradients
from torch.nn import functional

import autoshim
from autoshim.policy import Policy, load
from autoshim.routing.retry import RETRIED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The bare backends warn of their own fallbacks.

TABLES = {"cuda": cuda.FAULTS, "dlprim": dlprim.FAULTS, "vulkan": vulkan.FAULTS}
FAULTS = [
    pytest.param(fault, id=f"{backend}: {name}", marks=getattr(pytest.mark, backend))
    for backend, table in TABLES.items()
    for name, fault in table.items()
]


def rows_of(device, function, *inputs):
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, function, *inputs)
    return profile.report.rows


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_goes_wrong_on_the_bare_backend(fault, device):
    function, *inputs = fault
    assert_same_as_cpu(torch.device("cpu"), function, *inputs)
    with pytest.raises((AssertionError, RuntimeError)):
        assert_same_as_cpu(device, function, *inputs)


class TestShimmed:
    @pytest.fixture(scope="class", autouse=True)
    def _enabled(self, backend):
        with autoshim.enable(devices=[backend.device_type], report=False):
            yield

    @pytest.mark.parametrize("fault", FAULTS)
    def test_a_fault_is_mended_by_what_the_policy_foresaw(self, fault, device):
        assert [row for row in rows_of(device, *fault) if row.rule == RETRIED] == []

    @pytest.mark.parametrize("name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in TABLES])
    def test_every_rule_has_a_fault_and_evidence(self, name, backend, device, enable):
        rules, used = Policy.merge(load(ambient=False), backend).rules, set()
        calls = TABLES[name] | {"dlprim": dlprim.SLOW, "vulkan": vulkan.FATAL}.get(name, {})
        # autoshim's kernels come before most of the rules, and those for 16-bit floats apply only beside them.
        for policy in ["", dlprim.WITHOUT_KERNELS] if name == "dlprim" else [""]:
            enable(policy)
            used |= {row.rule for fault in calls.values() for row in rows_of(device, *fault)}
        assert [rule.table for rule in rules if rule.source not in used or not rule.evidence] == []

    @pytest.mark.vulkan
    @pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
    def test_float64_losses_that_need_no_exp_are_left_to_torchvulkan(self, device, reduction):
        def losses(x, y, classes):
            squares = functional.mse_loss(x.relu(), y, reduction=reduction)
            return squares.sum() + functional.nll_loss(x, classes, y[0].abs(), reduction=reduction).sum()

        x, y = (rand(4, 3, dtype=torch.float64, seed=seed) / 3 for seed in range(2))
        with autoshim.profile() as profile:
            inputs = x.requires_grad_(), y, torch.tensor([0, 2, -100, 1])
            assert_same_as_cpu(device, with_gradients(losses), *inputs, rtol=1e-13, atol=1e-13)
        assert not profile.report.rows
