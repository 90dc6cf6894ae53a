"""`verify` names the ops that differ from the CPU, and no others."""

import itertools
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
import zoo
from support import rand

import autoshim
from autoshim import ops
from autoshim.diagnosis.verify.reference import Reference
from autoshim.diagnosis.verify.verifier import Verifier
from autoshim.ops.call import Call
from autoshim.session import session


@pytest.fixture
def verify(enable):
    """Returns the verifier, and the list that its mismatches go to."""

    def start(share=1.0, **options):
        enable(**options)
        found = []
        verifier = Verifier(found.append, share, on_lost_write=lambda *lost: found.append(lost))
        session.instrumented(verifier.install)
        return verifier, found

    return start


def chancy(device):
    torch.manual_seed(0)
    x = rand(40, 8).to(device)
    draws = [torch.randn(5, device=device), F.dropout(x, 0.5), torch.rand_like(x), x.clone().normal_()]
    draws += [torch.randperm(9, device=device), torch.bernoulli(x.abs()), torch.randn(3)]
    return [draw.cpu() for draw in draws]


def test_random_ops_raise_no_alarm_and_draw_what_they_would_have(verify, enable, device):
    enable()
    expected, state = chancy(device), random.getstate()
    _, found = verify(share=0.5)
    torch.testing.assert_close(chancy(device), expected, rtol=0, atol=0)
    assert not found and random.getstate() == state


def test_ties_rounding_and_uninitialised_memory_raise_no_alarm(verify, device):
    verifier, found = verify()
    tied = torch.tensor([[1.0, 3, 3, 1], [2, 2, 2, 2]]).to(device)
    tied.argmax(1), tied.max(1), tied.topk(2), tied.sort(1), F.max_pool2d(tied[None], 2, return_indices=True)
    values = rand(5000).to(device) * 1000
    (values - values.mean()).sum(), values.half().softmax(0), (values / 0).sum(), torch.empty_like(values)
    assert not found and verifier.checked >= 12


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "answer", "is_right"),
    [
        ("remainder.Scalar", ([0.3], 0.1), {}, [0.1], True),
        ("remainder.Scalar", ([0.35], 0.1), {}, [0.0], False),
        ("remainder.Scalar", ([6.0], 3), {}, [3.0], False),
        ("round", ([2.5],), {}, [3.0], False),
        ("exp", ([88.72283],), {}, [math.inf], True),
        ("exp", ([80.1],), {}, [math.inf], False),
        ("exp", ([99.1],), {}, [torch.finfo().max], False),
        ("_to_copy", ([math.inf, math.nan, 1e30],), {"dtype": torch.int64}, [1, 2, 3], True),
        ("_to_copy", ([math.inf, 2.5],), {"dtype": torch.int64}, [1, 3], False),
        ("mm", ([[1e6, 1e6]], [[1.0], [-1.0]]), {}, [[0.5]], True),
        ("mm", ([[10.0, 10.0]], [[1.0], [-1.0]]), {}, [[0.5]], False),
    ],
)
def test_only_what_rounding_or_an_undefined_conversion_explains_is_excused(
    backend, name, args, kwargs, answer, is_right
):
    args = [torch.tensor(value) if isinstance(value, list) else value for value in args]
    reference = Reference(Call(backend, ops.get(name), args, kwargs))
    assert (reference.difference(torch.tensor(answer)) is None) == is_right


def test_a_training_step_is_checked_both_ways_with_no_alarm(verify, device):
    verifier, found = verify()
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.LayerNorm(2), torch.nn.LogSigmoid()
    model = torch.nn.Sequential(*layers).to(device)
    loss = F.cross_entropy(model(rand(3, 2, 4, 4).to(device)).flatten(1), torch.tensor([0, 5, 2]).to(device))
    forward = verifier.checked
    loss.backward()
    assert not found and verifier.checked > forward > 0


@pytest.mark.directml
@pytest.mark.parametrize("name", [name for name in zoo.names() if "_core_" in name or "checkpoint_resume" in name])
def test_the_shipped_policy_raises_no_alarm_on_real_programs(verify, device, name):
    verifier, found = verify()
    getattr(zoo, name)(device)
    assert not found and verifier.checked


def test_verifying_adds_nothing_to_the_report(verify, device):
    verify()
    with autoshim.profile() as region:
        torch.ones(3).to(device).neg()
    assert region.report.bytes_to_host == 0


@pytest.mark.parametrize("share", [1.0, 0.001])
def test_a_plan_that_is_right_only_at_its_first_call_is_found(verify, device, share):
    def layer(call, inner):
        calls = itertools.count()
        return lambda *args, **kwargs: inner(*args, **kwargs).add_(next(calls))

    def plant(installation):
        for op in installation.table.own & set(ops.family("exp")):
            installation.hook(op, layer)

    _, found = verify(share)
    session.instrumented(plant)
    x = rand(3).to(device)
    x.exp()
    assert not found
    x.exp()
    assert [mismatch.call.label for mismatch in found] == ["aten::exp"]


@pytest.mark.directml
def test_sampling_checks_few_calls_but_each_new_kind(verify, device):
    verifier, found = verify(share=0.05, builtin=False)
    x = torch.tensor([1.0, 2, 3]).to(device)
    for _ in range(400):
        x + x
    assert 5 < verifier.checked < 60
    x.var()
    assert [mismatch.call.label for mismatch in found] == ["aten::var.correction"]


@pytest.mark.directml
def test_enable_warns_once_at_the_users_line_and_goes_on_with_the_devices_answer(enable, device):
    enable(builtin=False, verify=True)
    x = torch.tensor([1.0, 2, 3]).to(device)
    with pytest.warns(RuntimeWarning, match=r"(?s)aten::var.*0.666667 where the CPU gives 1") as caught:
        answers = [x.var().item() for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert answers == pytest.approx([2 / 3] * 3)


@pytest.mark.directml
def test_a_write_that_does_not_reach_the_base_is_named(enable, device):
    enable(builtin=False, verify=True)
    grid = torch.zeros(2, 3).to(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grid[1] = 2.0
        grid[1, 0] = 2.0  # It changes nothing, so nothing is lost.
        assert not caught
        grid[1, 0] = 5.0
    (warning,) = caught
    assert "lost write" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("share", [-0.1, 2, float("nan"), "yes"])
def test_a_share_out_of_range_is_refused(share):
    with pytest.raises(autoshim.AutoshimError, match="between 0 and 1"):
        autoshim.enable(verify=share)


@pytest.mark.directml
def test_another_librarys_kernel_is_checked_too(verify, device):
    from torchvision.ops import roi_align

    _, found = verify(builtin=False)
    thin_box = torch.tensor([[0, 4, 4, 4.3, 4.4]])
    roi_align(rand(1, 2, 12, 12).to(device), thin_box.to(device), 3, sampling_ratio=2)
    assert [mismatch.call.op for mismatch in found] == ["torchvision::roi_align"]
